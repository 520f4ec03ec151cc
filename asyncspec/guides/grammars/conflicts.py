"""Finds where llguidance's lexer would lose a parse.

The lexer runs all the lexemes that the parser expects at once, goes on while any of them can, and never goes back. So a
lexeme cannot end before a byte with which it, or another that started with it, can go on. That is a conflict. A grammar
without any is matched exactly. The search may report a conflict that no text reaches, and misses none.
"""

import string
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, reduce
from operator import or_
from typing import NamedTuple

from asyncspec.guides.grammars.nodes import Chain, Choice, Lexeme, Node, Reference, Repeat, children, lexemes_in
from asyncspec.guides.grammars.patterns import (
    ALL_BYTES,
    END,
    Bytes,
    is_character,
    is_run,
    opening,
    overlap,
    runs_past,
    takes_in,
)

Lexemes = int  # a set, with one bit for each lexeme
Gaps = dict[Node, Node]  # the parts of rules that may be blank or empty, and the blank part of each

_NO_TEXT = 1  # a node's first lexemes include this if it can match the empty text
_LETTERS = sum(1 << byte for byte in string.ascii_letters.encode())
_MANY_LETTERS = 10
_MAX_KINDS_OF_LETTER = 2  # with more, a mask over 49,000 tokens can pass the limit on parser items
_JSON_NESTS = sum(1 << byte for byte in b'{["')


class Conflict(NamedTuple):
    long: Lexeme  # goes on
    short: Lexeme  # should be able to end
    following: Bytes


class Neighbours:
    """Which lexemes can follow each lexeme. With `gaps`, in those texts that have a blank in each gap."""

    def __init__(self, rules: dict[str, Node], gaps: Gaps | None = None) -> None:
        self._rules = rules
        self._gaps = gaps or {}
        self.lexemes = lexemes_in(*rules.values())
        self.optional: set[Node] = set()  # those that a parse can do without, wherever it has one
        self.repeated: set[Node] = set()  # those that may come again any number of times
        self.merged: set[Node] = set()  # those that follow themselves, which `following` leaves out
        self._bits = {lexeme: 2 << number for number, lexeme in enumerate(self.lexemes)}
        self._firsts = dict.fromkeys(rules, 0)
        self._after: dict[Node, Lexemes] = defaultdict(int, dict.fromkeys(rules.values(), 0))
        self.following: dict[Lexeme, Lexemes] = defaultdict(int)

        known = None
        while known != self._firsts:
            known = dict(self._firsts)
            for name, node in reversed(rules.items()):
                self._firsts[name] = self._first(node)
        walked: dict[Node, Lexemes] = {}
        while walked != self._after:
            for node in list(self._after):
                if walked.get(node) != self._after[node]:
                    walked[node] = self._after[node]
                    self._walk(node, walked[node])

    def bytes_after(self, lexeme: Lexeme) -> Bytes:
        """Those with which the next lexeme can start."""
        lexemes = self.following[lexeme] | self._bits[lexeme] * (lexeme in self.merged)
        return _union(opening(one.pattern) for one in self._each(lexemes)) & ALL_BYTES

    def text_beside_json(self) -> Iterator[Conflict]:
        """Text that can start where one of our own JSON values can, which the reader of that value would misread."""
        for value, rivals in self._rivals().items():
            if value.schema[:1] not in ("", "%"):
                yield from (Conflict(text, value, 0) for text in self._each(rivals) if not text.schema)

    def conflicts(self, gaps: Gaps) -> Iterator[Conflict]:
        """Two lexemes with a gap between them may need a blank there, as `a from` does in any language."""
        following = Neighbours(self._rules, gaps).following if gaps else self.following
        first_bytes = cache(lambda lexemes: _union(opening(one.pattern) for one in self._each(lexemes)) & ALL_BYTES)
        for short, rivals in self._rivals().items():
            # A lazy lexeme ends every other as soon as it matches.
            if short.lazy or short.is_comment or not self.following[short]:
                continue
            needed = None
            for long in self._each(rivals):
                # Inside a %json, llguidance follows no lexemes but its own.
                if long.schema and not short.schema and opening(long.pattern) & opening(short.pattern) & _JSON_NESTS:
                    yield Conflict(long, short, ALL_BYTES)
                elif following[short] and runs_past(long.pattern, short.pattern, first_bytes(following[short])):
                    if needed is None:
                        apart = (one for one in self._each(following[short]) if not self._can_merge(short, one))
                        needed = first_bytes(_union(self._bits[one] for one in apart))
                    if needed and runs_past(long.pattern, short.pattern, needed):
                        yield Conflict(long, short, needed)

    def _can_merge(self, first: Lexeme, second: Lexeme) -> bool:
        """Whether one of the two can match the text of both, as in `SPACE? TEXT`. Then the first need not end."""
        if first.schema or second.schema:
            return False
        both = Chain((first.pattern, second.pattern))
        takes_first = first in self.optional and not opening(first.pattern) & ~opening(second.pattern) & ALL_BYTES
        return (takes_first and takes_in(second.pattern, both)) or (
            second in self.optional and takes_in(first.pattern, both)
        )

    def is_costly(self, lexeme: Lexeme) -> bool:
        """Whether it repeats over words among lexemes that tell many letters apart.

        A mask tries every token, and the parser works anew at each letter that ends a different set of lexemes.
        """
        repeats = lexeme in self.repeated or self.following[lexeme] & self._bits[lexeme]
        if not repeats or (opening(lexeme.pattern) & _LETTERS).bit_count() < _MANY_LETTERS:
            return False
        kinds = {opening(one.pattern) & _LETTERS for one in self._each(self.following[lexeme])} - {0}
        return len(kinds) + is_character(lexeme.pattern) > _MAX_KINDS_OF_LETTER

    def _first(self, node: Node) -> Lexemes:
        return self._first_of(self._gaps[node]) & ~_NO_TEXT if node in self._gaps else self._first_of(node)

    def _first_of(self, node: Node) -> Lexemes:
        match node:
            case Lexeme(pattern, pieces=None):
                return self._bits[node] | _NO_TEXT * bool(opening(pattern) & END)
            case Reference(name):
                return self._firsts[name]
            case Repeat(body, 0):
                return self._first(body) | _NO_TEXT
            case Chain(parts):
                first = _NO_TEXT
                for part in parts:
                    first = _then(first, self._first(part)) if first & _NO_TEXT else first
                return first
        return _union(map(self._first, children(node)))

    def _walk(self, node: Node, after: Lexemes) -> None:
        if isinstance(node, Repeat) and node.least <= 1:
            options = self._options(node.body, None)
            self.optional.update(options if node.least == 0 else ())
            self.repeated.update(options if node.most is None else ())
        match node:
            case Lexeme(pattern, pieces=None):
                self.optional.update([node] if opening(pattern) & END else ())
                self.following[node] |= after
            case Reference(name):
                self._after[self._rules[name]] |= after
            case Chain(parts):
                for part in reversed(parts):
                    self._walk(part, after)
                    after = _then(self._first(part), after)
            case Repeat(body, least, most) if most != 1:
                again = self._first(body) & ~_NO_TEXT
                for option in self._options(body, set()):
                    # In (TEXT | tag)*, two texts in a row can be read as one, so the first need not end.
                    merges = least <= 1 and isinstance(option, Lexeme) and is_run(option.pattern)
                    self.merged.update([option] if merges else ())
                    self._after[option] |= after | (again & ~self._first(option) if merges else again)
            case _:
                for child in children(node):
                    self._walk(child, after)

    def _options(self, node: Node, seen: set[str] | None) -> list[Node]:
        """Without `seen` no rule is entered, since a rule may have other uses."""
        if isinstance(node, Reference) and not node.argument and seen is not None and node.name not in seen:
            seen.add(node.name)
            return self._options(self._rules[node.name], seen)
        if isinstance(node, Choice | Lexeme) and children(node):
            return [option for child in children(node) for option in self._options(child, seen)]
        return [node]

    def _rivals(self) -> dict[Lexeme, Lexemes]:
        """For each lexeme, those that can start at the same place and with the same byte."""
        by_opening: dict[Bytes, Lexemes] = defaultdict(int)
        for lexeme, bit in self._bits.items():
            by_opening[opening(lexeme.pattern) & ALL_BYTES] |= bit
        alike = {one: _union(bits for other, bits in by_opening.items() if one & other) for one in by_opening}
        rivals: dict[Lexeme, Lexemes] = defaultdict(int)
        first = next(iter(self._firsts.values()))
        work, seen = [(first, first)], set()
        while work:
            some, together = work.pop()
            for lexeme in self._each(some):
                if new := together & alike[opening(lexeme.pattern) & ALL_BYTES] & ~rivals[lexeme]:
                    rivals[lexeme] |= new
                    # Where two lexemes match the same text, the parser expects what follows either.
                    same = (other for other in self._each(new) if overlap(lexeme.pattern, other.pattern))
                    step = self.following[lexeme], _union(self.following[other] for other in same)
                    if step not in seen:
                        seen.add(step)
                        work.append(step)
        return rivals

    def _each(self, lexemes: Lexemes) -> Iterator[Lexeme]:
        lexemes >>= 1
        while lexemes:
            number = lexemes.bit_length() - 1
            lexemes ^= 1 << number
            yield self.lexemes[number]


def _then(first: Lexemes, second: Lexemes) -> Lexemes:
    return first & ~_NO_TEXT | second if first & _NO_TEXT else first


def _union(sets: Iterable[int]) -> int:
    return reduce(or_, sets, 0)
