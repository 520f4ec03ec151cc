"""What the Python API returns: the engine's events, added up in vLLM's shapes."""

from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from asyncspec.chat.messages import Message
from asyncspec.models.tokenizer import Tokenizer
from asyncspec.types import events
from asyncspec.types.guide import GuideReport


class Logprob(Struct, frozen=True):
    logprob: float
    rank: int | None  # from 1; None for a token outside the likeliest ones asked for
    decoded_token: str


class CompletionOutput(Struct, frozen=True):
    """One choice, so far."""

    index: int
    text: str = ""
    delta: str = ""  # what `text` has gained since the request's previous output
    token_ids: list[int] = []
    logprobs: list[dict[int, Logprob]] | None = None
    cumulative_logprob: float | None = None
    finish_reason: Literal["stop", "length"] | None = None
    stop_reason: str | int | None = None
    speculation: events.Speculation = field(default_factory=events.Speculation)  # once finished
    message: Message | None = None  # of a finished chat reply: `text`, split into reasoning, content and tool calls

    def finished(self) -> bool:
        return self.finish_reason is not None


class RequestOutput(Struct, frozen=True):
    request_id: str
    prompt: str | None  # None if it was given as tokens
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    seed: int
    guide: GuideReport | None
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None  # the first token has none
    num_cached_tokens: int = 0

    @property
    def finished(self) -> bool:
        return all(choice.finished() for choice in self.outputs)


def advance(output: RequestOutput, event: events.Event, tokenizer: Tokenizer) -> RequestOutput:
    """The output after one more event. Earlier outputs stay as they were, so a caller may keep them."""
    choices = [replace(choice, delta="") if choice.delta else choice for choice in output.outputs]
    choices[event.index] = _advance_choice(choices[event.index], event, tokenizer)
    output = replace(output, outputs=choices)
    if event.prompt_logprobs is not None:
        output = replace(output, prompt_logprobs=[None, *_tables(event.prompt_logprobs, tokenizer)])
    if event.steered and output.guide:
        output = replace(output, guide=output.guide.adding(event.steered))
    if event.finish and event.index == 0:
        output = replace(output, num_cached_tokens=event.finish.cached_tokens)
    return output


def _advance_choice(choice: CompletionOutput, event: events.Event, tokenizer: Tokenizer) -> CompletionOutput:
    choice = replace(choice, text=choice.text + event.text, delta=event.text, token_ids=choice.token_ids + event.tokens)
    if event.logprobs is not None:
        logprobs = (choice.logprobs or []) + _tables(event.logprobs, tokenizer)
        total = sum((entry.logprob for entry in event.logprobs), choice.cumulative_logprob or 0.0)
        choice = replace(choice, logprobs=logprobs, cumulative_logprob=total)
    if end := event.finish:
        choice = replace(choice, finish_reason=end.reason, stop_reason=end.stop_reason, speculation=end.speculation)
    return choice


def logprob_table(entry: events.Logprob, tokenizer: Tokenizer) -> dict[int, Logprob]:
    """The token that stands at a position, and then the alternatives."""
    table = {entry.token: Logprob(entry.logprob, None, tokenizer.decode([entry.token]))}
    for rank, (token, logprob) in enumerate(entry.top, 1):
        table[token] = Logprob(logprob, rank if entry.ranked else None, tokenizer.decode([token]))
    return table


def _tables(entries: list[events.Logprob], tokenizer: Tokenizer) -> list[dict[int, Logprob]]:
    return [logprob_table(entry, tokenizer) for entry in entries]
