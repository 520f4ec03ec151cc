"""A table of the target's likeliest next tokens, and their mean probabilities, after the last one to three tokens.

It is one block of bytes with a fixed place for each context, so it is bounded, and can be stored as it is.
"""

import struct
from collections.abc import Iterable
from operator import itemgetter

from asyncspec.types.plan import LIKELIEST, Likeliest

Contexts = tuple[int, ...]  # a number for the last token, one for the last two, and one for the last three

_RECORD = struct.Struct(f"<QH{LIKELIEST}I{LIKELIEST}e")  # a context, how often it was seen, tokens, probabilities
_MEMORY = 32  # rows that a mean is taken over, so that a new token can still get in
_SPREAD, _BITS = 0x9E3779B97F4A7C15, 2**64 - 1
_NOTHING = [(0, 0.0)] * LIKELIEST


def contexts_after(contexts: Contexts, token: int) -> Contexts:
    return tuple([(context + token + 2) * _SPREAD & _BITS for context in (0, *contexts[:2])])


REPLY_START = contexts_after((), -1)  # stands before a reply's first token, so that no context reaches into a prompt


def contexts_of(reply: list[int]) -> Contexts:
    contexts = REPLY_START
    for token in reply[-3:]:
        contexts = contexts_after(contexts, token)
    return contexts


class LikeliestTable:
    def __init__(self, places: int, data: bytearray | None = None) -> None:
        self.places = places
        self.data = bytearray(self.size(places)) if data is None else data

    @staticmethod
    def size(places: int) -> int:
        return places * _RECORD.size

    def get(self, context: int) -> tuple[int, Iterable[tuple[int, float]]]:
        """How often the context was seen, and its tokens."""
        record = _RECORD.unpack_from(self.data, self._offset(context))
        return (
            (record[1], zip(record[2:-LIKELIEST], record[-LIKELIEST:], strict=True))
            if record[0] == context
            else (0, ())
        )

    def add(self, context: int, row: Likeliest) -> None:
        """Another context in its place is worn down by one, so that frequent ones stay."""
        offset = self._offset(context)
        held, seen, *rest = _RECORD.unpack_from(self.data, offset)
        if held != context and seen > 1:
            _RECORD.pack_into(self.data, offset, held, seen - 1, *rest)
            return
        seen = min(seen + 1, _MEMORY) if held == context else 1
        if seen > 1:
            old = zip(rest[:LIKELIEST], rest[LIKELIEST:], strict=True)
            means = {token: mean - mean / seen for token, mean in old if mean}
            for token, probability in row:
                means[token] = means.get(token, 0.0) + probability / seen
            row = sorted(means.items(), key=itemgetter(1), reverse=True)
        tokens, probabilities = zip(*(row + _NOTHING)[:LIKELIEST], strict=True)
        _RECORD.pack_into(self.data, offset, context, seen, *tokens, *probabilities)

    def _offset(self, context: int) -> int:
        return (context * self.places >> 64) * _RECORD.size
