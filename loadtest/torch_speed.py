"""Times the torch runner beside transformers' `generate`, on the CPU in float32, one greedy request at a time."""

import argparse
import asyncio
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, Literal

import msgspec
import torch
from transformers import AutoModelForCausalLM

from asyncspec.chat.prompt import Chat
from asyncspec.engine.driver import Engine
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import RequestError, StartupError
from asyncspec.types.request import Request
from gateway.commands.spelling import positive
from gateway.settings import DEFAULT_MODEL
from loadtest.direct import chat_prompt
from loadtest.table import number, table
from loadtest.workload import SAMPLE, Body, WorkloadError, read_workload


class Timing:
    """When each token of one call arrived. It is also a streamer for `generate`, which first puts the prompt."""

    def __init__(self) -> None:
        self.started = time.perf_counter()
        self.arrivals: list[float] = []
        self._awaiting_prompt = True

    def add(self, tokens: int) -> None:
        self.arrivals += [time.perf_counter()] * tokens

    def put(self, tokens: torch.Tensor) -> None:
        if not self._awaiting_prompt:
            self.add(tokens.numel())
        self._awaiting_prompt = False

    def end(self) -> None:
        pass


def decode_rate(timings: list[Timing]) -> float:
    """Tokens a second, after the step that read the prompt."""
    tokens = sum(arrival > timing.arrivals[0] for timing in timings for arrival in timing.arrivals)
    return tokens / (sum(timing.arrivals[-1] - timing.arrivals[0] for timing in timings) or float("nan"))


def overall_rate(timings: list[Timing]) -> float:
    seconds = sum(timing.arrivals[-1] - timing.started for timing in timings)
    return sum(len(timing.arrivals) for timing in timings) / seconds


def time_generate(model: Any, prompts: list[list[int]], **options: Any) -> Timing:
    tokens = torch.tensor(prompts, device=model.device)
    timing = Timing()
    model.generate(tokens, attention_mask=torch.ones_like(tokens), do_sample=False, streamer=timing, **options)
    return timing


async def time_engine(engine: Engine, request: Request) -> Timing:
    timing = Timing()
    stream = await engine.submit(request)
    try:
        async for event in stream:
            timing.add(len(event.tokens))
    finally:
        stream.close()
    return timing


async def compare(model: str, bodies: list[Body], threads: int | None) -> str:
    """The contenders take turns on each request, so that a busy spell of the machine falls on them all."""
    engine = Engine(EngineConfig(model=model, runner="torch", device="cpu", dtype="float32", threads=threads))
    try:
        peer = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        time_generate(peer, [[0]], max_new_tokens=2)  # the engine has warmed up too
        chat, timings = Chat(engine.files), defaultdict(list)
        for body in bodies:
            plain, drafted = (_request(chat, body, speculation) for speculation in ("off", "auto"))
            timings["generate"].append(time_generate(peer, [plain.prompt], max_new_tokens=plain.params.max_tokens))
            timings["speculation off"].append(await time_engine(engine, plain))
            timings["speculation on"].append(await time_engine(engine, drafted))
    finally:
        await engine.close()

    rows = [["", "Tokens", "Decode tokens/s", "Against generate", "With the prompt", "Against generate"]]
    for name, own in timings.items():
        rows.append([name, str(sum(len(timing.arrivals) for timing in own))])
        for rate in decode_rate, overall_rate:
            rows[-1] += [number(rate(own)), f"{rate(own) / rate(timings['generate']):.2f}x"]
    return table(rows)


def _request(chat: Chat, body: Body, speculation: Literal["auto", "off"]) -> Request:
    """Each mode has its own salt, or the second would find the prompt cached and the answer in the suffix index."""
    own = {"temperature": 0, "speculation": speculation, "cache_salt": speculation}
    return chat_prompt({"max_tokens": 256} | body | own, chat).request


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.torch_speed", description=__doc__)
    parser.add_argument("workload", type=Path, nargs="?", default=SAMPLE)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--requests", type=positive, default=8, help="how many lines to use, from the first")
    parser.add_argument("--threads", type=positive)
    arguments = parser.parse_args()
    try:
        bodies = read_workload(arguments.workload)[: arguments.requests]
        print(asyncio.run(compare(arguments.model, bodies, arguments.threads)))
    except (WorkloadError, StartupError, RequestError, msgspec.ValidationError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
