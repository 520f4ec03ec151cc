"""Plays each round on engines in this process, which take turns every few steps.

A shared machine's speed wanders by a tenth within seconds, which hides a difference of 3% between whole rounds. Here
each engine has a clock that runs only during its own steps, and the one that is behind goes next, so a slow period
affects them all alike. The gateway, tokenizing and compiling guides are not timed: speculation does not change them.
"""

import math
import secrets
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack

import msgspec
from tqdm import tqdm

from asyncspec.chat.parser import ReplyParser
from asyncspec.chat.prompt import Chat
from asyncspec.decoding.choice import Choice, make_choices
from asyncspec.engine.loading import load_core
from asyncspec.guides.compiler.cache import GuideCompiler
from asyncspec.models.files import ModelFiles
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import RequestError, StartupError
from asyncspec.types.events import Event
from loadtest.benchmark.plan import Case
from loadtest.direct import chat_prompt
from loadtest.reply import Call, Reply, ReplyError
from loadtest.workload import Body

_TURN_SECONDS = 0.05


class Engines:
    def __init__(self, settings: dict[str, Body], cleanup: ExitStack) -> None:
        """`settings` holds the fields of each engine's EngineConfig, by its name."""
        self._engines: list[_Engine] = []
        for name, fields in settings.items():
            try:
                if unknown := fields.keys() - EngineConfig.__struct_fields__:
                    raise StartupError(f"There is no setting {min(unknown)}.")
                self._engines.append(_Engine(name, msgspec.convert(fields, EngineConfig), cleanup))
            except (StartupError, msgspec.ValidationError) as error:
                raise ReplyError(f"{name} did not start. {error}") from None

    async def play(self, case: Case, number: int, rate: float | None) -> dict[str, list[Reply]]:
        round_ = case.rounds[number]
        clients = len(round_.requests) if rate else int(case.load.value)
        arrivals = [arrival / rate if rate else 0.0 for arrival in round_.arrivals]
        salt = {"cache_salt": secrets.token_hex()}
        requests = {engine: [await engine.prepare(body | salt) for body in round_.requests] for engine in self._engines}
        steps = {engine: engine.serve(own, arrivals, clients) for engine, own in requests.items()}
        clocks = dict.fromkeys(steps, 0.0)
        with tqdm(desc=case.title(number), unit="turn", leave=None, mininterval=1) as progress:
            while (start := min(clocks.values())) < math.inf:
                engine = min(clocks, key=clocks.__getitem__)
                clocks[engine] = next((clock for clock in steps[engine] if clock > start + _TURN_SECONDS), math.inf)
                progress.update()
        return {engine.name: [request.reply() for request in own] for engine, own in requests.items()}


class _PendingRequest:
    """Its events are stored while the clock runs, and parsed afterwards."""

    def __init__(self, choice: Choice, parser: ReplyParser) -> None:
        self.choice = choice
        self.sent = 0.0
        self.events: list[tuple[float, Event]] = []
        self._parser = parser

    def reply(self) -> Reply:
        (began, first), (ended, last) = self.events[0], self.events[-1]
        assert last.finish
        parser = self._parser
        parser.feed("".join(event.text for _, event in self.events), final=True)
        return Reply(
            text=parser.content,
            calls=dict(enumerate(Call(call.function.name, str(call.function.arguments)) for call in parser.calls)),
            finish_reason=parser.finish_reason(last.finish),
            prompt_tokens=self.choice.prompt_length,
            cached_tokens=last.finish.cached_tokens,
            tokens=last.finish.completion_tokens,
            first_tokens=len(first.tokens),
            ttft=began - self.sent,
            latency=ended - self.sent,
            sent=self.sent,
        )


class _Engine:
    def __init__(self, name: str, config: EngineConfig, cleanup: ExitStack) -> None:
        self.name = name
        files = ModelFiles.of(config)
        self._chat = Chat(files)
        self._guides = GuideCompiler(files.tokenizer, config.guided_decoding_backend)
        cleanup.callback(self._guides.close)
        self._core, self._info = load_core(config, files, cleanup)

    async def prepare(self, body: Body) -> _PendingRequest:
        try:
            prompt = chat_prompt(body, self._chat)
            constraint = prompt.request.params.structured_outputs
            guide = await self._guides.compile(constraint) if constraint else None
            choices = make_choices(prompt.request, guide, self._chat.tokenizer, self._info.max_model_len)
            return _PendingRequest(choices[0], prompt.parser())
        except (RequestError, msgspec.ValidationError) as error:
            raise ReplyError(f"A request to {self.name} failed. {error}") from None

    def serve(self, requests: list[_PendingRequest], arrivals: list[float], clients: int) -> Iterator[float]:
        """Yields the clock after each step. Idle time is skipped, and counted."""
        clock, coming = 0.0, deque(zip(arrivals, requests, strict=True))
        live: dict[Choice, _PendingRequest] = {}
        while coming or live:
            if not live:
                clock = max(clock, coming[0][0])
            while coming and coming[0][0] <= clock and len(live) < clients:
                arrival, request = coming.popleft()
                request.sent = arrival or clock  # an arrival may have waited for a step to end
                live[request.choice] = request
                self._core.add(request.choice)
            started = time.perf_counter()
            outcomes = self._core.step()
            clock += time.perf_counter() - started
            for choice, event in outcomes.items():
                if isinstance(event, Exception):
                    raise ReplyError(f"A request to {self.name} failed. {event}")
                live[choice].events.append((clock, event))
                if event.finish:
                    del live[choice]
            yield clock
