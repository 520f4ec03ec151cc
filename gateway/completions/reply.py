"""The envelope around the choices, whole or as a stream of chunks."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Generic, Protocol, TypeVar

from msgspec import Struct

from asyncspec.types.events import Event, Logprob
from asyncspec.types.guide import GuideReport
from gateway.completions.request import CompletionFields, StreamOptions
from gateway.http.job import Job
from gateway.http.sse import DONE, frame
from gateway.openai.usage import Metrics, Usage

Choice = TypeVar("Choice")


class Reply(Struct, Generic[Choice], omit_defaults=True):
    id: str
    object: str
    created: int
    model: str
    choices: list[Choice]
    usage: Usage | None = None
    metrics: Metrics | None = None
    seed: int | None = None
    guide: GuideReport | None = None


class Writer(Protocol):
    """Renders one choice's events."""

    def opening(self) -> list[object]:
        """The parts to stream before the first event."""

    def step(self, event: Event) -> list[object]:
        """The parts to stream for an event."""

    def whole(self, event: Event) -> object:
        """The choice of a reply that is not streamed, given all its events as one."""


class Envelope(Struct, frozen=True):
    job: Job
    id: str
    model: str
    whole_kind: str
    chunk_kind: str

    async def reply(self, body: CompletionFields, writers: Sequence[Writer]) -> Reply[object] | AsyncIterator[bytes]:
        if body.stream:
            return self._chunks(writers, body.stream_options or StreamOptions())
        events: list[list[Event]] = [[] for _ in writers]
        async for choice, event in self.job.events():
            events[choice].append(event)

        def render() -> list[object]:
            return [writer.whole(_joined(own)) for writer, own in zip(writers, events, strict=True)]

        # A long reply's logprobs are millions of objects.
        choices = render() if events[0][0].logprobs is None else await asyncio.to_thread(render)
        return self._summed_up(self._wrap(self.whole_kind, choices), with_usage=True)

    async def _chunks(self, writers: Sequence[Writer], options: StreamOptions) -> AsyncIterator[bytes]:
        """One write for each event. The last chunk carries the figures, whether or not it is a usage chunk."""
        job = self.job

        def chunks_of(parts: list[object]) -> list[Reply[object]]:
            usage = job.running_usage() if options.continuous_usage_stats else None
            return [self._wrap(self.chunk_kind, [part], usage) for part in parts]

        if opening := chunks_of([part for writer in writers for part in writer.opening()]):
            yield b"".join(map(frame, opening))
        async for choice, event in job.events():
            chunks = chunks_of(writers[choice].step(event))
            if event.finish and not job.cut_short:
                if options.include_usage:
                    chunks.append(self._wrap(self.chunk_kind, []))
                self._summed_up(chunks[-1], with_usage=bool(options.include_usage))
            if chunks:
                yield b"".join(map(frame, chunks))
        yield DONE

    def _wrap(self, kind: str, choices: list[object], usage: Usage | None = None) -> Reply[object]:
        return Reply(self.id, kind, self.job.created, self.model, choices, usage)

    def _summed_up(self, reply: Reply[object], *, with_usage: bool) -> Reply[object]:
        reply.metrics, reply.seed, reply.guide = self.job.metrics(), self.job.seed, self.job.guide
        if with_usage:
            reply.usage = self.job.usage()
        return reply


def _joined(events: list[Event]) -> Event:
    logprobs: list[Logprob] = [logprob for event in events for logprob in event.logprobs or ()]
    return Event(
        index=events[0].index,
        tokens=[token for event in events for token in event.tokens],
        text="".join(event.text for event in events),
        sources=[source for event in events for source in event.sources],
        rejected=sum(event.rejected for event in events),
        logprobs=logprobs,
        prompt_logprobs=events[0].prompt_logprobs,
        finish=events[-1].finish,
    )
