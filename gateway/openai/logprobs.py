"""Tokens and their logprobs, as OpenAI spells them."""

from functools import lru_cache

from msgspec import Struct

from asyncspec.models.tokenizer import Tokenizer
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


def token_logprobs(tokenizer: Tokenizer, logprobs: list[Logprob]) -> list[TokenLogprob]:
    def entry(token: int, logprob: float) -> tuple[str, float, tuple[int, ...]]:
        text, numbers = _spellings(tokenizer.pieces[token])
        return text, finite(logprob), numbers

    return [
        TokenLogprob(*entry(own.token, own.logprob), [TopLogprob(*entry(*top)) for top in own.top]) for own in logprobs
    ]
