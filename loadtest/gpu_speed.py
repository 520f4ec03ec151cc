"""Times a random model with the shape of Llama 3 8B under several loads, and holds the figures against the targets.

It needs a GPU with 48 GB and 16 GB of room in the temporary folder, and downloads nothing.
"""

import asyncio
import math
import random
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import torch
from msgspec import Struct
from msgspec.structs import replace

from asyncspec.engine.driver import Engine
from asyncspec.engine.profiling import try_step
from asyncspec.models.files import open_checkpoint
from asyncspec.runners.load import load_runner
from asyncspec.types.config import EngineConfig
from asyncspec.types.constraint import Constraint
from asyncspec.types.plan import PAGE_SIZE, Row, Run, Sampling, pages_for
from asyncspec.types.request import Request, SamplingParams
from asyncspec.types.runner import RunnerInfo
from loadtest.random_model import LLAMA_8B, save_random_llama
from loadtest.table import number, table
from loadtest.torch_speed import Timing, time_engine, time_generate

_ITEM = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 24}, "count": {"type": "integer", "maximum": 999}},
    "required": ["name", "count"],
    "additionalProperties": False,
}
_KINDS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.1},
    "guided": {
        "temperature": 1,
        "structured_outputs": Constraint(json={"type": "array", "items": _ITEM, "minItems": 99}),
    },
}
_BUSY_SECONDS = 1.0  # the longest period that the driver averages its figure over


class Load(Struct, frozen=True):
    kind: str
    sequences: int
    prompt: int = 128  # tokens


LOADS = [
    *(Load(kind, sequences) for kind in _KINDS for sequences in (1, 8, 64, 256)),
    *(Load("greedy", sequences, 7680) for sequences in (1, 8)),
]
OUTPUT_TOKENS = 384


class _Result(Struct, frozen=True):
    rate: float  # tokens a second
    busy: float  # share of the time


def compare(shape: dict[str, int], device: Any, bandwidth: float, busy: Callable[[], float]) -> str:
    """`bandwidth` is in bytes a second. `busy` gives the share of the latest moments in which the device worked."""
    with tempfile.TemporaryDirectory() as folder:
        weight_bytes, peer_rate = _save_and_time_peer(folder, shape, device)
        torch.cuda.empty_cache()
        sequences = max(load.sequences for load in LOADS)
        config = EngineConfig(model=folder, runner="torch", device=device, max_num_seqs=sequences)
        runner, one_row, eight_rows = _time_steps(config, shape["vocab_size"])
        plain, drafted = (
            asyncio.run(_time_loads(Engine(each), busy)) for each in (replace(config, speculation="off"), config)
        )

    def share_of_limit(load: Load) -> float:
        context_bytes = runner.page_bytes / PAGE_SIZE * (load.prompt + OUTPUT_TOKENS / 2)
        return plain[load].rate / load.sequences * (weight_bytes + load.sequences * context_bytes) / bandwidth

    gains = {load: drafted[load].rate / plain[load].rate for load in LOADS}
    rows = [["Load", "Sequences", "Prompt", "Plain tokens/s", "Of the bandwidth limit", "Busy", "Speculation", "Busy"]]
    for load in LOADS:
        figures = plain[load].rate, share_of_limit(load), plain[load].busy, gains[load], drafted[load].busy
        rows.append([load.kind, str(load.sequences), str(load.prompt), *map(number, figures)])

    crowded = [plain[load].busy for load in LOADS if load.sequences >= 64]
    targets = [["Target on an H100", "Figure", "Met"]]
    for name, figure, low, high in [
        ("One sequence decodes at 0.7 of the bandwidth limit", share_of_limit(LOADS[0]), 0.7, math.inf),
        ("Eight rows take at most 1.15 times as long as one", eight_rows / one_row, 0, 1.15),
        ("The GPU is busy for 0.9 of the time, from 64 sequences on", _worst(crowded), 0.9, math.inf),
        ("Speculation gives 0.97 of the plain rate at every load", _worst(list(gains.values())), 0.97, math.inf),
    ]:
        targets.append([name, number(figure), "yes" if low <= figure <= high else "no"])
    heading = f"{runner.hardware}, {runner.precision}, {bandwidth / 1e9:,.0f} GB/s"
    return f"{heading}\ngenerate, one sequence: {number(peer_rate)} tokens/s\n\n{table(rows)}\n\n{table(targets)}"


def _save_and_time_peer(folder: str, shape: dict[str, int], device: str) -> tuple[int, float]:
    """Also returns the bytes of the weights that every step reads: all but the embeddings."""
    model, prompts = save_random_llama(folder, shape, device), _prompts(LOADS[0], shape["vocab_size"])
    model.generation_config.eos_token_id = None
    time_generate(model, prompts, max_new_tokens=8)
    rate = _steady([time_generate(model, prompts, max_new_tokens=OUTPUT_TOKENS)], {}).rate
    return sum(weight.nbytes for weight in model.parameters()) - model.get_input_embeddings().weight.nbytes, rate


def _time_steps(config: EngineConfig, vocab_size: int) -> tuple[RunnerInfo, float, float]:
    """The median seconds of a step of one row, and of one that verifies eight, on the runner alone."""
    with closing(load_runner(open_checkpoint(config.model), config, vocab_size)) as runner:
        [prompt] = _prompts(LOADS[0], vocab_size)
        runner.allocate(pages_for(len(prompt) + 8))

        def step(start: int, count: int, rows: int) -> Callable[[], None]:
            pages = list(range(pages_for(start + count)))
            return partial(try_step, runner, Run(prompt[:count], start, pages, [Row(0)] * rows, Sampling()))

        step(0, len(prompt), 1)()
        one, eight = (timeit.repeat(step(len(prompt), rows, rows), number=1, repeat=51) for rows in (1, 8))
        return runner.info, statistics.median(one), statistics.median(eight)


async def _time_loads(engine: Engine, busy: Callable[[], float]) -> dict[Load, _Result]:
    results = {}
    try:
        for load in LOADS:
            params = SamplingParams(max_tokens=OUTPUT_TOKENS, ignore_eos=True, **_KINDS[load.kind])
            prompts = enumerate(_prompts(load, engine.tokenizer.vocab_size))
            # With a salt for each, no drafter learns one reply from another.
            requests = [Request(each, replace(params, seed=seed), [], f"{load} {seed}") for seed, each in prompts]
            timings, samples = asyncio.gather(*(time_engine(engine, request) for request in requests)), {}
            while not timings.done():
                samples[time.perf_counter()] = busy()
                await asyncio.wait([timings], timeout=0.1)
            results[load] = _steady(timings.result(), samples)
    finally:
        await engine.close()
    return results


def _prompts(load: Load, vocab_size: int) -> list[list[int]]:
    chance = random.Random(repr(load))
    return [chance.choices(range(vocab_size - 1), k=load.prompt) for _ in range(load.sequences)]


def _steady(timings: list[Timing], busy: dict[float, float]) -> _Result:
    """While every sequence is decoding: from when all have started until one finishes. NaN if that never is."""
    start, end = max(timing.arrivals[0] for timing in timings), min(timing.arrivals[-1] for timing in timings)
    tokens = sum(start < arrival <= end for timing in timings for arrival in timing.arrivals)
    shares = [share for moment, share in busy.items() if start + _BUSY_SECONDS <= moment <= end]
    return _Result(tokens / (end - start) if tokens else math.nan, statistics.fmean(shares or [math.nan]))


def _worst(figures: list[float]) -> float:
    """A load without a figure meets no target."""
    return math.nan if any(map(math.isnan, figures)) else min(figures, default=math.nan)


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("torch finds no NVIDIA GPU.")
    gpu = torch.cuda.get_device_properties(0)
    transfers = 2 * gpu.memory_clock_rate * 1000  # a second: the clock is in kHz, and both of its edges carry data
    print(compare(LLAMA_8B, "cuda", transfers * gpu.memory_bus_width / 8, lambda: torch.cuda.utilization() / 100))


if __name__ == "__main__":
    main()
