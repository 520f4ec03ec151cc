"""The reply around the choices, whole or as a stream of chunks."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Any, Generic, Literal, Protocol, TypeVar

from msgspec import Struct

from asyncspec.types.events import REPETITION, Event, Finish
from asyncspec.types.guide import GuideReport
from gateway.completions.gathering import Gathered, PackedLogprobs
from gateway.completions.request import CompletionFields, StreamOptions
from gateway.http.job import Job
from gateway.http.long_json import ITEMS, LongJson
from gateway.http.sse import DONE, frame
from gateway.openai.logprobs import prompt_logprobs
from gateway.openai.usage import Metrics, Usage, final_usage, metrics_of, running_usage

WireChoice = TypeVar("WireChoice")
Reason = TypeVar("Reason", bound=str)


class Reply(Struct, Generic[WireChoice], omit_defaults=True):
    id: str
    object: str
    created: int
    model: str
    choices: list[WireChoice]
    usage: Usage | None = None
    metrics: Metrics | None = None
    seed: int | None = None
    guide: GuideReport | None = None
    # A chat has one prompt, so these stand beside its choices. A stream has them in its first chunk.
    prompt_token_ids: list[int] | None = None
    prompt_text: str | None = None
    prompt_logprobs: Any = None


def finish_reason(reason: Reason, finish: Finish) -> Reason | Literal["repetition"]:
    """Only a client that asked for repetition_detection meets the reason that vLLM has for it."""
    return "repetition" if (finish.reason, finish.stop_reason) == ("length", REPETITION) else reason


class ChoiceRenderer(Protocol):
    """Renders one choice's events."""

    def opening(self) -> list[object]:
        """The parts to stream before the first event."""

    def step(self, event: Event) -> list[object]:
        """The parts to stream for an event."""

    def whole(self, event: Event) -> object:
        """The choice of a reply that is not streamed, given all its events as one."""


class ReplyRenderer(Struct, frozen=True):
    job: Job
    id: str
    model: str
    whole_kind: str
    chunk_kind: str
    prompt_token_ids: list[int] | None = None
    prompt_text: str | None = None
    prompt_logprobs: int | None = None  # alternatives, if the reply is to have them beside its choices

    async def render(
        self, body: CompletionFields, renderers: Sequence[ChoiceRenderer]
    ) -> Reply[object] | LongJson | AsyncIterator[bytes]:
        if body.stream:
            forced = self.job.service.config.enable_force_include_usage
            options = StreamOptions(True, True) if forced else body.stream_options or StreamOptions()
            return self._chunks(renderers, options)
        gathered: dict[int, Gathered] = {}
        prompts: dict[int, PackedLogprobs] = {}
        has_logprobs = False
        async for choice, event in self.job.events():
            if choice not in gathered:
                if event.prompt_logprobs is not None and choice // body.n not in prompts:
                    prompts[choice // body.n] = await asyncio.to_thread(PackedLogprobs, event.prompt_logprobs)
                gathered[choice] = Gathered(event, prompts.get(choice // body.n))
                has_logprobs = event.logprobs is not None or bool(prompts)
            gathered[choice].add(event)

        def whole(choice: int) -> object:
            return renderers[choice].whole(gathered.pop(choice).joined())

        choices = range(len(renderers))
        reply = self._wrap(self.whole_kind, [ITEMS] if has_logprobs else list(map(whole, choices)))
        self._add_prompt(reply)
        self._sum_up(reply, with_usage=True)
        if (wanted := self.prompt_logprobs) is not None:
            tokenizer = self.job.service.tokenizer
            reply.prompt_logprobs = await asyncio.to_thread(
                lambda: prompt_logprobs(tokenizer, prompts[0].unpacked(), wanted)
            )
        return LongJson(reply, (partial(whole, choice) for choice in choices)) if has_logprobs else reply

    async def _chunks(self, renderers: Sequence[ChoiceRenderer], options: StreamOptions) -> AsyncIterator[bytes]:
        """One write for each event. The last chunk has the seed and the metrics, with or without the usage."""
        job = self.job

        def chunks_of(parts: list[object]) -> list[Reply[object]]:
            usage = running_usage(job) if options.continuous_usage_stats else None
            return [self._wrap(self.chunk_kind, [part], usage) for part in parts]

        if opening := chunks_of([part for renderer in renderers for part in renderer.opening()]):
            self._add_prompt(opening[0])
            yield b"".join(map(frame, opening))
        async for choice, event in job.events():
            chunks = chunks_of(renderers[choice].step(event))
            if event.finish and not job.cut_short:
                if options.include_usage:
                    chunks.append(self._wrap(self.chunk_kind, []))
                self._sum_up(chunks[-1], with_usage=bool(options.include_usage))
            if chunks:
                yield b"".join(map(frame, chunks))
        yield DONE

    def _wrap(self, kind: str, choices: list[object], usage: Usage | None = None) -> Reply[object]:
        return Reply(self.id, kind, self.job.created, self.model, choices, usage)

    def _add_prompt(self, reply: Reply[object]) -> None:
        reply.prompt_token_ids, reply.prompt_text = self.prompt_token_ids, self.prompt_text

    def _sum_up(self, reply: Reply[object], *, with_usage: bool) -> None:
        reply.metrics, reply.seed, reply.guide = metrics_of(self.job), self.job.seed, self.job.guide
        if with_usage:
            reply.usage = final_usage(self.job)
