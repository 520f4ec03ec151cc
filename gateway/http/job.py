"""One admitted request, from its text to its last event."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from asyncspec.chat.messages import Message, text_of
from asyncspec.chat.prompt import ChatPrompt
from asyncspec.types.events import Event, Finish, Speculation
from asyncspec.types.guide import GuideReport
from asyncspec.types.request import Request, SamplingParams
from gateway.http.errors import ApiError, as_api_error
from gateway.openai.fields import GenerationFields
from gateway.openai.usage import Metrics, PromptDetails, Usage, metrics_of, prediction_details, total_speculation

if TYPE_CHECKING:
    from asyncspec.engine.stream import Stream
    from gateway.http.service import Service


class Job:
    """Made by `Service.admit`, which also closes it."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.id = secrets.token_hex(12)
        self.created = int(time.time())
        self.started = time.monotonic()
        self.first_token_at: float | None = None
        self.error: ApiError | None = None
        self.prompt_tokens = 0
        self.completion_tokens = 0
        self.finishes: dict[int, Finish] = {}  # by choice
        self.hides_output = False  # for a client that wants only its prompt's logprobs
        self._streams: list[Stream] = []
        self._n = 1

    async def prepare_chat(self, messages: list[Message], params: SamplingParams, **options: Any) -> ChatPrompt:
        """`Chat.prepare`, off the loop."""
        calls = [message.tool_calls for message in messages if message.tool_calls]
        characters = sum(len(text_of(message.content)) for message in messages)
        self.service.check_length(characters + len(msgspec.json.encode([calls, options.get("tools")])), len(messages))
        return await self.service.offload(lambda: self.service.chat.prepare(messages, params, **options))

    async def tokenize(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        self.service.check_length(len(text))
        tokenizer = self.service.engine.tokenizer
        return await self.service.offload(lambda: tokenizer.encode(text, add_special_tokens=add_special_tokens))

    async def submit(self, body: GenerationFields, prompts: list[list[int]], params: SamplingParams) -> None:
        """Raises whatever is wrong with the request, so call it before sending anything."""
        prediction = await self.tokenize(body.prediction.text) if body.prediction else []
        if params.structured_outputs:
            params.structured_outputs = body.with_guide_options(params.structured_outputs)
        self._n = params.n
        for prompt in prompts:
            stream = await self.service.engine.submit(Request(prompt, params, prediction, body.cache_salt))
            stream.patience = self.service.config.stall_seconds
            self._streams.append(stream)
            self.prompt_tokens += len(prompt)
            params = replace(params, seed=stream.seed)  # so that one seed replays a whole batch

    async def events(self) -> AsyncIterator[tuple[int, Event]]:
        """Each event with its choice's number, counted over all prompts. Raises ApiError."""
        source = _numbered(self._streams[0], 0) if len(self._streams) == 1 else _merged(self._streams, self._n)
        try:
            async for choice, event in source:
                self.first_token_at = self.first_token_at or time.monotonic()
                if self.hides_output:
                    event = _without_output(event)
                self.completion_tokens += len(event.tokens)
                if event.finish:
                    self.finishes[choice] = event.finish
                yield choice, event
        except Exception as error:
            self.error = as_api_error(error)
            raise self.error from None

    @property
    def seed(self) -> int:
        return self._streams[0].seed

    @property
    def guide(self) -> GuideReport | None:
        return self._streams[0].guide

    @property
    def cut_short(self) -> bool:
        return len(self.finishes) < len(self._streams) * self._n

    @property
    def cached_tokens(self) -> int:
        """Of each prompt's first choice: the others share its pages."""
        return sum(finish.cached_tokens for choice, finish in self.finishes.items() if choice % self._n == 0)

    def speculation(self) -> Speculation:
        return total_speculation(self.finishes.values())

    def metrics(self) -> Metrics:
        return metrics_of(self.speculation())

    def running_usage(self) -> Usage:
        return Usage(self.prompt_tokens, self.completion_tokens, self.prompt_tokens + self.completion_tokens)

    def usage(self) -> Usage:
        usage = self.running_usage()
        usage.prompt_tokens_details = PromptDetails(self.cached_tokens)
        usage.completion_tokens_details = prediction_details(self.speculation())
        return usage

    def close(self) -> None:
        for stream in self._streams:
            stream.close()


def _without_output(event: Event) -> Event:
    finish = event.finish and replace(event.finish, reason="length", stop_reason=None, completion_tokens=0)
    return replace(event, tokens=[], text="", sources=[], logprobs=[], finish=finish)


async def _numbered(stream: Stream, first: int) -> AsyncIterator[tuple[int, Event]]:
    async for event in stream:
        yield first + event.index, event


async def _merged(streams: list[Stream], n: int) -> AsyncIterator[tuple[int, Event]]:
    """Reads one event ahead in each stream and no more, so that a slow client still pauses them all."""

    def read(number: int) -> asyncio.Future[Event | None]:
        return asyncio.ensure_future(anext(streams[number], None))

    reads = {read(number): number for number in range(len(streams))}
    try:
        while reads:
            done, _ = await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED)
            for future in done:
                number = reads.pop(future)
                if event := future.result():
                    reads[read(number)] = number
                    yield number * n + event.index, event
    finally:
        for future in reads:
            if not future.cancel():
                future.exception()  # or asyncio would log it as never retrieved
