"""Finds where llguidance's lexer would lose a parse.

The lexer runs all the lexemes that the parser expects at once, goes on while any of them can, and never goes back. So a
lexeme cannot end before a byte with which it, or another that started with it, can go on. That is a conflict. A grammar
without any is matched exactly. The search may report a conflict that no text reaches, and misses none.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, reduce
from operator import or_
from typing import NamedTuple

from asyncspec.guides.grammars.nodes import Chain, Choice, Lexeme, Node, Reference, Repeat, children, leaves
from asyncspec.guides.grammars.patterns import ALL_BYTES, END, Bytes, is_keyword, is_run, opening, overlap, runs_past

Lexemes = int  # a set, with one bit for each lexeme

_NO_TEXT = 1  # a node's first lexemes include this if it can match the empty text
_JSON_NESTS = sum(1 << byte for byte in b'{["')


class Conflict(NamedTuple):
    long: Lexeme  # goes on
    short: Lexeme  # should be able to end
    following: Bytes


class Neighbours:
    """Which lexemes can follow each lexeme, and which can start together with it."""

    def __init__(self, rules: dict[str, Node]) -> None:
        self._rules = rules
        self.lexemes = [leaf for leaf in leaves(*rules.values()) if isinstance(leaf, Lexeme)]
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
        self._rivals = self._find_rivals()

    def conflicts(self, separators: Bytes = 0) -> Iterator[Conflict]:
        """With `separators`, only those that remain when one of these bytes follows each lexeme that has an %ignore."""
        first_bytes = cache(lambda lexemes: _union(opening(one.pattern) for one in self._each(lexemes)) & ALL_BYTES)
        for short in self.lexemes:
            if short.lazy or not self.following[short]:  # a lazy lexeme ends every other as soon as it matches
                continue
            is_separated = separators and short.ignored is not None
            following = separators if is_separated else first_bytes(self.following[short])
            for long in self._each(self._rivals[short]):
                # "GROUP BY" keeps a name from being GROUP, as any keyword does.
                if is_separated and is_keyword(long.pattern) and not is_keyword(short.pattern):
                    continue
                # Inside a %json, llguidance follows no lexemes but its own.
                nests = long.schema and not short.schema and opening(long.pattern) & opening(short.pattern) & _JSON_NESTS
                if nests or runs_past(long.pattern, short.pattern, following):
                    yield Conflict(long, short, following)

    def _first(self, node: Node) -> Lexemes:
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
        match node:
            case Lexeme(pieces=None):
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
                    self._after[option] |= after | (again & ~self._first(option) if merges else again)
            case _:
                for child in children(node):
                    self._walk(child, after)

    def _options(self, node: Node, seen: set[str]) -> list[Node]:
        if isinstance(node, Reference) and not node.argument and node.name not in seen:
            seen.add(node.name)
            return self._options(self._rules[node.name], seen)
        if isinstance(node, Choice | Lexeme) and children(node):
            return [option for child in children(node) for option in self._options(child, seen)]
        return [node]

    def _find_rivals(self) -> dict[Lexeme, Lexemes]:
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
