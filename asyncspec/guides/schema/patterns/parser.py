"""Reads ECMA-262 expressions, and the few Python and Rust spellings that schemas borrow."""

import re
from functools import lru_cache

import regex

from asyncspec.guides.schema.patterns.tree import (
    END,
    LAST,
    START,
    WORD,
    Assertion,
    Chars,
    Lookahead,
    Node,
    Repeat,
    TooComplexError,
    chain,
    chars,
    choice,
    one_of,
    unanchor,
)

_LINE_ENDS = "\n\r\u2028\u2029"
_SPACE = chars([*one_of(_LINE_ENDS + "\t\v\f \xa0\u1680\u202f\u205f\u3000\ufeff").ranges, (0x2000, 0x200A)])
_CLASSES = {"d": chars([(48, 57)]), "w": WORD, "s": _SPACE}
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "b": "\b", "0": "\0"}
_ASSERTIONS = {"^": START, "$": END, r"\A": START, r"\Z": END, r"\z": END, r"\b": Assertion("b"), r"\B": Assertion("B")}
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}

_ASSERTION = re.compile(r"[$^]|\\[AZzbB]")
_COUNT = re.compile(r"(?:([*+?])|\{([0-9]+)(,?)([0-9]*)\})\??")
_GROUP = re.compile(r"\((?:\?(?:[:=!]|P?<\w+>)|(?!\?))")
_IRREGULAR = re.compile(r"\(\?|\\[1-9k]")  # lookbehind, flags, backreferences
_SURROGATE_PAIR = re.compile(r"u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})", re.IGNORECASE)
_CODE = re.compile(r"x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|[ux]\{(10[0-9a-fA-F]{4}|0?[0-9a-fA-F]{1,5})\}")
_CONTROL = re.compile(r"c([a-zA-Z])")
_PROPERTY = re.compile(r"[pP]\{[\w=]+\}")
_DASH = re.compile(r"-(?!\])")


def parse(source: str) -> Node:
    """Raises ValueError for bad syntax, and TooComplexError for what no tree can say."""
    parser = _Parser(source)
    node = parser.options()
    if parser.at < len(source):
        raise ValueError("a parenthesis is not opened")
    return node


class _Parser:
    def __init__(self, source: str) -> None:
        self.source = source
        self.at = 0
        self.ignore_case = self.skip("(?i)")

    def options(self) -> Node:
        options = [self.sequence()]
        while self.skip("|"):
            options.append(self.sequence())
        return choice(*options)

    def sequence(self) -> Node:
        parts = []
        while self.source[self.at : self.at + 1] not in ("", "|", ")"):
            parts.append(self.counted(self.atom()))
        return chain(*parts)

    def counted(self, body: Node) -> Node:
        count = self.take(_COUNT)
        if count is None:
            return body
        sign, least, comma, most = count.groups()
        if sign:
            return Repeat(body, *_COUNTS[sign])
        if most and int(most) < int(least):
            raise ValueError("a count is out of order")
        return Repeat(body, int(least), None if comma and not most else int(most or least))

    def atom(self) -> Node:
        if assertion := self.take(_ASSERTION):
            return _ASSERTIONS[assertion[0]]
        if group := self.take(_GROUP):
            body = self.options()
            if not self.skip(")"):
                raise ValueError("a parenthesis is not closed")
            return Lookahead(frozenset([(unanchor(body, -1),)]), group[0] == "(?=") if group[0][-1] in "=!" else body
        if self.take(_IRREGULAR):
            raise TooComplexError
        if self.take(_COUNT):
            raise ValueError("there is nothing to repeat")
        if self.skip("."):
            return one_of(_LINE_ENDS).inverse()
        return self.bracket() if self.skip("[") else self.fold(self.char())

    def bracket(self) -> Chars:
        inverted = self.skip("^")
        ranges: list[tuple[int, int]] = []
        while not self.skip("]"):
            first = self.char()
            ranges += _span(first, self.char()) if self.take(_DASH) else first.ranges
        found = self.fold(chars(ranges))
        return found.inverse() if inverted else found

    def char(self) -> Chars:
        if not self.skip("\\"):
            return one_of(self.next())
        if pair := self.take(_SURROGATE_PAIR):
            return one_of(bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be"))
        if code := self.take(_CODE):
            return one_of(chr(int(code[1] or code[2] or code[3], 16)))
        if control := self.take(_CONTROL):
            return one_of(chr(ord(control[1]) % 32))
        if name := self.take(_PROPERTY):
            return _with_property(name[0])
        letter = self.next()
        if found := _CLASSES.get(letter.lower()):
            return found if letter.islower() else found.inverse()
        return one_of(_CONTROLS.get(letter, letter))

    def fold(self, found: Chars) -> Chars:
        if not self.ignore_case:
            return found
        others = one_of(chr(code).swapcase() for code in range(128) if found.holds(code))
        return chars(found.ranges + others.ranges)

    def next(self) -> str:
        if self.at == len(self.source):
            raise ValueError("it ends inside a class or an escape")
        self.at += 1
        return self.source[self.at - 1]

    def skip(self, text: str) -> bool:
        found = self.source.startswith(text, self.at)
        self.at += found * len(text)
        return found

    def take(self, token: re.Pattern[str]) -> re.Match[str] | None:
        if found := token.match(self.source, self.at):
            self.at = found.end()
        return found


def _span(first: Chars, last: Chars) -> tuple[tuple[int, int], ...]:
    """Beside a class such as \\w, the dash stands for itself."""
    if any(not end.ranges or end.ranges[0][0] != end.ranges[-1][1] for end in (first, last)):
        return first.ranges + one_of("-").ranges + last.ranges
    if first.ranges > last.ranges:
        raise ValueError("a range is out of order")
    return ((first.ranges[0][0], last.ranges[0][0]),)


@lru_cache(maxsize=64)
def _with_property(name: str) -> Chars:
    try:
        runs = regex.finditer(f"\\{name}+", "".join(map(chr, range(LAST + 1))))
    except regex.error:
        raise ValueError(f"\\{name} is not a Unicode property") from None
    return chars((run.start(), run.end() - 1) for run in runs)
