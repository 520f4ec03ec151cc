"""A position in a JSON grammar, together with a reader of the same text.

Its mask is the grammar's. It refuses a token in that mask only when asked to move by it, because finding every such
token for every mask would be slow. Calls whose arguments are not JSON reach the reader through their translation.
"""

import heapq
import string
from collections.abc import Iterator
from itertools import count

from asyncspec.guides.calls.reader import CallReader
from asyncspec.guides.positions.base import Position
from asyncspec.guides.positions.matcher import MatcherPosition
from asyncspec.guides.positions.vocabulary import Vocabulary
from asyncspec.guides.signals import Signal
from asyncspec.guides.values.reader import Reader
from asyncspec.types.guide import Cause, Steering
from asyncspec.types.mask import Mask

_MAX_SEARCH = 5000  # prefixes that are extended in search of a distinct item
_IN_SYNTAX = b']},:"123456789{[0tfn-.eE+ruals'
_IN_OTHER_SYNTAX = bytes(dict.fromkeys([*_IN_SYNTAX, *range(0x21, 0x7F)]))
_IN_STRING = bytes(dict.fromkeys([*b'"', *string.ascii_letters.encode(), *string.digits.encode(), *range(0x20, 0xF5)]))


class _Move:
    """Bytes that a reader is going through, after a position of the grammar. Implements the reader's Grammar."""

    def __init__(self, vocabulary: Vocabulary, grammar: MatcherPosition, data: bytes, translated: bool = False) -> None:
        self._vocabulary = vocabulary
        self._translated = translated  # then the reader gets nothing but arguments
        self.grammar = grammar
        self.rest = data  # what follows `grammar`, which moves on when a signal is written
        self.read = 0  # how much of it the reader has finished

    def signals_before(self, signal: Signal) -> bool:
        return (self._translated and signal == Signal.START) or self.grammar.admits(self._tokens(signal, self._byte))

    def takes_after(self, more: Signal | bytes) -> bool:
        return self.grammar.admits(self._tokens(self._byte, more))

    def write(self, signal: Signal, *, after_byte: bool) -> bool:
        tokens = self._tokens(self._byte * after_byte, signal)
        if not self.grammar.admits(tokens):
            return False
        self.grammar = self.grammar.moved(tokens)
        self.rest, self.read = self.rest[self.read + after_byte :], -after_byte
        return True

    @property
    def _byte(self) -> bytes:
        return self.rest[self.read : self.read + 1]

    def _tokens(self, *more: Signal | bytes) -> list[int]:
        vocabulary, tokens = self._vocabulary, []
        for part in self.rest[: self.read], *more:
            tokens += vocabulary.tokenize_by_byte(part) if isinstance(part, bytes) else [vocabulary.size + part]
        return tokens


class JsonPosition(Position):
    def __init__(
        self,
        vocabulary: Vocabulary,
        grammar: MatcherPosition,
        reader: Reader,
        calls: CallReader | None = None,
        open_ended: bool = False,
    ) -> None:
        self._vocabulary = vocabulary
        self.grammar = grammar
        self.reader = reader
        self._calls = calls
        self._open_ended = open_ended
        self._before_key: tuple[MatcherPosition, bytes] | None = None  # a position, and the text up to a key's quote

    @property
    def can_end(self) -> bool:
        return self.grammar.can_end

    @property
    def steered(self) -> tuple[Steering, ...]:
        return self.reader.steered

    @property
    def in_string(self) -> bool:
        return self.reader.in_string

    @property
    def ends_unless_continued(self) -> bool:
        return self._open_ended and self.reader.container is None and self.forced() is None and self.can_end

    def steering(self, cause: Cause) -> Steering:
        return self.reader.steering(cause)

    def forced(self) -> int | None:
        return self.grammar.forced()

    def expected(self) -> int | None:
        if self._before_key is None:
            return None
        move = _Move(self._vocabulary, *self._before_key)
        move.read = len(move.rest)
        quoted = move.write(Signal.REQUIRED, after_byte=False) and move.grammar.read(b'"')
        return quoted.forced() if quoted else None

    def allows(self, token: int) -> bool:
        return self.grammar.allows(token)

    def mask(self) -> Mask:
        mask = self.grammar.mask()
        return mask & self._vocabulary.full_mask if self._vocabulary.size % 32 else mask  # without the signals

    def can_end_after(self, data: bytes) -> bool:
        may_repeat = Signal.DISTINCT in self.reader.signals and (self.reader.may_repeat or b"," in data)
        return self.grammar.can_end_after(data) and not (may_repeat and self.read(data) is None)

    def after(self, token: int) -> "JsonPosition | None":
        return _unless_stuck(self._moved(self._vocabulary.tokens[token], self.grammar.after(token)))

    def read(self, data: bytes) -> "JsonPosition | None":
        grammar = self.grammar.read(data)
        return None if grammar is None else _unless_stuck(self._moved(data, grammar))

    def way_out(self) -> bytes | None:
        """Text after which the current item or key is not a repeat. None if there is none.

        The search goes deep first, but puts off escapes, zeros and long numbers, which spell one value in many ways.
        """
        order = count()
        queue = [(0, 0, b"", self)]
        for _ in range(_MAX_SEARCH):
            if not queue:
                break
            cost, _, text, position = heapq.heappop(queue)
            found = []
            for byte, moved in position._next_bytes():
                if not moved.reader.may_repeat:
                    return text + byte
                if moved.reader.ended_number:
                    return text
                is_digit = byte.isdigit() and not moved.in_string
                is_dear = byte == b"\\" or (is_digit and (byte == b"0" or len(moved.reader.scalar) > 3))
                found.append((cost + is_dear, text + byte, moved))
            for cost, text, moved in reversed(found):
                heapq.heappush(queue, (cost, -next(order), text, moved))
        return None

    def _next_bytes(self) -> Iterator[tuple[bytes, "JsonPosition"]]:
        vocabulary, grammar = self._vocabulary, self.grammar
        forced = grammar.forced_bytes()[:1]
        syntax = _IN_OTHER_SYNTAX if self._calls else _IN_SYNTAX
        for token in vocabulary.tokenize_by_byte(forced or (_IN_STRING if self.reader.in_string else syntax)):
            if forced or grammar.in_bitmask(token):
                byte = vocabulary.tokens[token]
                if moved := self._moved(byte, grammar.moved([token])):
                    yield byte, moved

    def _moved(self, data: bytes, grammar: MatcherPosition) -> "JsonPosition | None":
        """None at a repeat. `grammar` is the position after the data, unless a signal has to be written within it."""
        reader, calls = self.reader.copy(), self._calls and self._calls.copy()
        if reader.in_string and not (calls or reader.escape) and b'"' not in data and b"\\" not in data:
            reader.extend(data)
            return JsonPosition(self._vocabulary, grammar, reader, None, self._open_ended)
        move = _Move(self._vocabulary, self.grammar, data, bool(calls))
        for byte in data:
            for in_json in calls.read(bytes([byte])) if calls else (byte,):
                if not reader.read(in_json, move):
                    return None
            move.read += 1
        moved = grammar if move.grammar is self.grammar else move.grammar.read(move.rest)
        if moved is None:
            return None
        position = JsonPosition(self._vocabulary, moved, reader, calls, self._open_ended)
        if Signal.REQUIRED in reader.signals and reader.at_start_of_key and not calls:
            position._before_key = self.grammar, data[:-1]
        return position


def _unless_stuck(position: JsonPosition | None) -> JsonPosition | None:
    return None if position is None or (position.reader.may_repeat and position.way_out() is None) else position
