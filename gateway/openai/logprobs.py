"""Tokens and their logprobs, as OpenAI spells them."""

from functools import lru_cache

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from asyncspec.models.tokenizer import Tokenizer
from asyncspec.outputs import logprob_table
from asyncspec.types.events import Logprob

_LOWEST_LOGPROB = -9999.0  # OpenAI's; JSON has no minus infinity


class TopLogprob(Struct, gc=False):
    token: str
    logprob: float
    bytes: tuple[int, ...]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


def finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)


def token_text(piece: bytes) -> str:
    """Part of a character is spelled `\\xf0`, as OpenAI does, so that different tokens keep different names."""
    return piece.decode(errors="backslashreplace")


@lru_cache(1 << 14)
def _spellings(piece: bytes) -> tuple[str, tuple[int, ...]]:
    """Shared, since a long reply names the same tokens thousands of times."""
    return token_text(piece), tuple(piece)


def token_name(tokenizer: Tokenizer, token: int, *, as_id: bool) -> str:
    return f"token_id:{token}" if as_id else _spellings(tokenizer.pieces[token])[0]


def token_logprobs(tokenizer: Tokenizer, logprobs: list[Logprob], *, as_ids: bool = False) -> list[TokenLogprob]:
    def entry(token: int, logprob: float) -> tuple[str, float, tuple[int, ...]]:
        text, numbers = _spellings(tokenizer.pieces[token])
        return token_name(tokenizer, token, as_id=True) if as_ids else text, finite(logprob), numbers

    return [
        TokenLogprob(*entry(own.token, own.logprob), [TopLogprob(*entry(*top)) for top in own.top]) for own in logprobs
    ]


def prompt_logprobs(tokenizer: Tokenizer, logprobs: list[Logprob], alternatives: int) -> msgspec.Raw:
    """In vLLM's shape: a table by token id for each position, and none for the first. Each is encoded on its own."""

    def table(own: Logprob) -> bytes:
        entries = logprob_table(replace(own, top=own.top[:alternatives]), tokenizer)
        return msgspec.json.encode({token: replace(it, logprob=finite(it.logprob)) for token, it in entries.items()})

    return msgspec.Raw(b"[%b]" % b",".join([b"null", *map(table, logprobs)]))
