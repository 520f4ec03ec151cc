"""One streamed reply and its timing, built from a server's events. No I/O, so that every client shares it."""

import time

import msgspec
from msgspec import Struct, field


class ReplyError(Exception):
    """The request failed: it was refused, its connection broke, or its stream ended badly."""


class Call(Struct):
    name: str = ""
    arguments: str = ""


class Reply(Struct):
    """Build it just before sending the request. It follows the first choice. Times are seconds since then."""

    text: str = ""
    calls: dict[int, Call] = {}
    finish_reason: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt
    tokens: int = 0
    first_tokens: int = 0  # in the first chunk, where speculation can put several
    ttft: float = 0.0
    latency: float = 0.0
    sent: float = field(default_factory=time.perf_counter)

    @property
    def decode_tokens(self) -> int:
        return self.tokens - self.first_tokens

    @property
    def decode_time(self) -> float:
        return self.latency - self.ttft if self.decode_tokens else 0.0

    @property
    def tpot(self) -> float | None:
        return self.decode_time / self.decode_tokens if self.decode_tokens else None

    def note_output(self, tokens_so_far: int) -> None:
        """`tokens_so_far` is 0 if the server does not say; its first chunk then counts as one token."""
        if not self.first_tokens:
            self.ttft = time.perf_counter() - self.sent
            self.first_tokens = tokens_so_far or 1

    def note_finish(self, reason: str, tokens_so_far: int) -> None:
        self.note_output(tokens_so_far)
        self.latency = time.perf_counter() - self.sent
        self.finish_reason = reason

    def read_line(self, line: bytes) -> None:
        """Takes one line of a chat completion's server-sent events."""
        if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
            return
        try:
            chunk = _CHUNK.decode(line[5:])
        except msgspec.DecodeError as error:
            raise ReplyError(f"The stream holds something that is not a chat chunk: {error}.") from None
        if chunk.error:
            raise ReplyError(f"The stream ended with an error: {chunk.error}")
        if usage := chunk.usage:
            self.prompt_tokens, self.tokens = usage.prompt_tokens, usage.completion_tokens
            self.cached_tokens = (usage.prompt_tokens_details or _PromptDetails()).cached_tokens or 0
        for choice in chunk.choices or []:
            if choice.index == 0:
                self._read_choice(choice, chunk.timings.predicted_n if chunk.timings else self.tokens)

    def check_complete(self) -> None:
        if self.finish_reason is None:
            raise ReplyError("The stream ended without a finish reason.")
        if not self.prompt_tokens:
            raise ReplyError("The stream ended without usage, so its tokens cannot be counted.")
        self.first_tokens = min(self.first_tokens, self.tokens)

    def _read_choice(self, choice: "_Choice", tokens_so_far: int) -> None:
        delta = choice.delta or _Delta()
        if delta.content or delta.reasoning_content or delta.tool_calls:
            self.note_output(tokens_so_far)
        self.text += delta.content or ""
        for part in delta.tool_calls or []:
            call = self.calls.setdefault(part.index, Call())
            call.name += part.function.name or ""
            call.arguments += part.function.arguments or ""
        if choice.finish_reason:
            self.note_finish(choice.finish_reason, tokens_so_far)


class _Function(Struct, frozen=True):
    name: str | None = None
    arguments: str | None = None


class _CallDelta(Struct):
    index: int = 0
    function: _Function = _Function()


class _Delta(Struct):
    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_CallDelta] | None = None


class _Choice(Struct):
    index: int = 0
    delta: _Delta | None = None
    finish_reason: str | None = None


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _PromptDetails | None = None


class _Timings(Struct):
    """llama.cpp's running count, which it sends with `timings_per_token`."""

    predicted_n: int = 0


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    timings: _Timings | None = None
    error: object = None


_CHUNK = msgspec.json.Decoder(_Chunk)
