"""A position in a JSON grammar, together with a reader of the same text.

Its mask is the grammar's. It refuses a token in that mask only when asked to move by it, because finding every such
token for every mask would be slow.
"""

import heapq
import string
from collections.abc import Iterator
from itertools import count

from asyncspec.guides.positions.base import Position
from asyncspec.guides.positions.matcher import MatcherPosition
from asyncspec.guides.positions.vocabulary import Vocabulary
from asyncspec.guides.signals import Signal
from asyncspec.guides.values.reader import Reader
from asyncspec.types.guide import Cause, Steering
from asyncspec.types.mask import Mask

_MAX_SEARCH = 5000  # prefixes that are extended in search of a distinct item
_IN_SYNTAX = b']},:"123456789{[0tfn-.eE+ruals'
_IN_STRING = bytes(dict.fromkeys([*b'"', *string.ascii_letters.encode(), *string.digits.encode(), *range(0x20, 0xF5)]))


class _Written:
    """What has been written after a grammar's position, as tokens of one byte and signals."""

    def __init__(self, vocabulary: Vocabulary, grammar: MatcherPosition, before: list[int], data: bytes) -> None:
        self._vocabulary = vocabulary
        self._grammar = grammar
        self._data = data
        self._tokens = before  # up to the byte at `_end`
        self._end = 0
        self.at = 0  # the byte that is being read
        self.has_signals = False

    def tokens(self, *more: Signal | bytes) -> list[int]:
        vocabulary, tokens = self._vocabulary, list(self._tokens)
        for part in self._data[self._end : self.at], *more:
            tokens += vocabulary.tokenize_by_byte(part) if isinstance(part, bytes) else [vocabulary.size + part]
        return tokens

    def takes(self, *more: Signal | bytes) -> bool:
        return self._grammar.admits(self.tokens(*more))

    def write(self, last_byte: bytes, signal: Signal) -> bool:
        if self.takes(last_byte, signal):
            self._tokens, self._end, self.has_signals = self.tokens(last_byte, signal), self.at + len(last_byte), True
            return True
        return False

    def read_by(self, reader: Reader) -> Reader | None:
        """The reader after all of it, or None if it has a repeat."""
        reader = reader.copy()
        for at, byte in enumerate(self._data):
            self.at = at
            if not reader.read(byte, self):
                return None
        self.at = len(self._data)
        return reader


class JsonPosition(Position):
    def __init__(self, vocabulary: Vocabulary, grammar: MatcherPosition, reader: Reader) -> None:
        self._vocabulary = vocabulary
        self.grammar = grammar
        self.reader = reader

    @property
    def can_end(self) -> bool:
        return self.grammar.can_end

    @property
    def steered(self) -> tuple[Steering, ...]:
        return self.reader.steered

    def steering(self, cause: Cause) -> Steering:
        return self.reader.steering(cause)

    def forced(self) -> int | None:
        return self.grammar.forced()

    def allows(self, token: int) -> bool:
        return self.grammar.allows(token)

    def mask(self) -> Mask:
        mask = self.grammar.mask()
        return mask & self._vocabulary.full_mask if self._vocabulary.size % 32 else mask  # without the signals

    def can_end_after(self, data: bytes) -> bool:
        may_repeat = Signal.DISTINCT in self.reader.signals and (self.reader.may_repeat or b"," in data)
        return self.grammar.can_end_after(data) and not (may_repeat and self.read(data) is None)

    def after(self, token: int) -> "JsonPosition | None":
        return self._moved(self._vocabulary.tokens[token], self.grammar.after(token))

    def read(self, data: bytes) -> "JsonPosition | None":
        grammar = self.grammar.read(data)
        return None if grammar is None else self._moved(data, grammar)

    def way_out(self) -> bytes | None:
        """Text after which the current item or key cannot be a repeat, whatever follows. None if there is none.

        The search goes deep first, but puts off escapes and digits, with which one value has very many spellings.
        """
        order = count()
        queue: list[tuple[int, int, bytes, list[int], Reader]] = [(0, 0, b"", [], self.reader)]
        for _ in range(_MAX_SEARCH):
            if not queue:
                break
            cost, _, text, tokens, reader = heapq.heappop(queue)
            found = []
            for byte, moved_tokens, moved in self._next_bytes(tokens, reader):
                if not moved.may_repeat:
                    return text + byte
                is_dear = byte == b"\\" or (moved.scalar and not moved.in_string)
                found.append((cost + bool(is_dear), text + byte, moved_tokens, moved))
            for cost, text, tokens, reader in reversed(found):
                heapq.heappush(queue, (cost, -next(order), text, tokens, reader))
        return None

    def _next_bytes(self, tokens: list[int], reader: Reader) -> Iterator[tuple[bytes, list[int], Reader]]:
        vocabulary, grammar = self._vocabulary, self.grammar
        for token in vocabulary.tokenize_by_byte(_IN_STRING if reader.in_string else _IN_SYNTAX):
            if grammar.admits([*tokens, token]):
                written = _Written(vocabulary, grammar, tokens, vocabulary.tokens[token])
                if moved := written.read_by(reader):
                    yield vocabulary.tokens[token], written.tokens(), moved

    def _moved(self, data: bytes, grammar: MatcherPosition) -> "JsonPosition | None":
        """`grammar` is the position after the data, unless a signal has to be written within it."""
        reader: Reader | None = self.reader
        if not self.reader.in_string or self.reader.escape or b'"' in data or b"\\" in data:
            written = _Written(self._vocabulary, self.grammar, [], data)
            reader = written.read_by(self.reader)
            if reader and written.has_signals:
                if not written.takes():
                    return None
                grammar = self.grammar.moved(written.tokens())
        elif self.reader.needs_text:
            reader = self.reader.copy()
            reader.extend(data)
        if reader is None:
            return None
        position = JsonPosition(self._vocabulary, grammar, reader)
        return None if reader.may_repeat and position.way_out() is None else position
