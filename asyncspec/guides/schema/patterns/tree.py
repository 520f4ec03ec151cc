"""Regular expressions as trees, and their text in the syntax that llguidance and Outlines share."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import lru_cache

from msgspec import Struct

LAST = 0x10FFFF


class TooComplexError(Exception):
    """The expression is not regular, or working with it would pass a limit."""


class Chars(Struct, frozen=True, cache_hash=True):
    ranges: tuple[tuple[int, int], ...]  # inclusive, sorted and apart

    def holds(self, code: int) -> bool:
        index = bisect_right(self.ranges, (code, LAST))
        return index > 0 and code <= self.ranges[index - 1][1]

    def within(self, other: "Chars") -> "Chars":
        return chars(self.inverse().ranges + other.inverse().ranges).inverse()

    def inverse(self) -> "Chars":
        firsts = [0, *(last + 1 for _, last in self.ranges)]
        lasts = [*(first - 1 for first, _ in self.ranges), LAST]
        return Chars(tuple((first, last) for first, last in zip(firsts, lasts, strict=True) if first <= last))


class Chain(Struct, frozen=True, cache_hash=True):
    parts: tuple["Node", ...]


class Choice(Struct, frozen=True, cache_hash=True):
    options: tuple["Node", ...]


class Repeat(Struct, frozen=True, cache_hash=True):
    body: "Node"
    least: int = 0
    most: int | None = None


class Assertion(Struct, frozen=True):
    kind: str  # ^ $ b B


class Lookahead(Struct, frozen=True, cache_hash=True):
    """Consumes nothing. The rest of the text must match one of the threads or, if not `wanted`, none of them."""

    threads: frozenset["Thread"]
    wanted: bool


Node = Chars | Chain | Choice | Repeat | Assertion | Lookahead
Thread = tuple[Node, ...]  # what is left to match

EMPTY = Chain(())
ANY_CHAR = Chars(((0, LAST),))
ANY_TEXT = Repeat(ANY_CHAR)
START, END = Assertion("^"), Assertion("$")
WORD = Chars(((48, 57), (65, 90), (95, 95), (97, 122)))
SURROGATES = (0xD800, 0xDFFF)


def chars(ranges: Iterable[tuple[int, int]]) -> Chars:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(merged[-1][1], last)
        else:
            merged.append((first, last))
    return Chars(tuple(merged))


def one_of(text: Iterable[str]) -> Chars:
    return chars((ord(char), ord(char)) for char in text)


def chain(*nodes: Node) -> Node:
    parts = tuple(part for node in nodes for part in parts_of(node))
    return parts[0] if len(parts) == 1 else Chain(parts)


def choice(*nodes: Node) -> Node:
    options = tuple(option for node in nodes for option in (node.options if isinstance(node, Choice) else [node]))
    return options[0] if len(options) == 1 else Choice(options)


def parts_of(node: Node) -> Thread:
    return node.parts if isinstance(node, Chain) else (node,)


def unanchor(node: Node, side: int) -> Node:
    """At the first (0) or last (-1) position: drops the anchor, or else allows any text."""
    if not _is_anchored(node, side):
        return chain(node, ANY_TEXT) if side else chain(ANY_TEXT, node)
    parts = list(parts_of(node))
    outer = parts[side]
    parts[side] = choice(*(unanchor(option, side) for option in outer.options)) if isinstance(outer, Choice) else EMPTY
    return chain(*parts)


def _is_anchored(node: Node, side: int) -> bool:
    if isinstance(node, Choice):
        return any(_is_anchored(option, side) for option in node.options)
    if isinstance(node, Chain):
        return bool(node.parts) and _is_anchored(node.parts[side], side)
    return node == (END if side else START)


def longest(node: Node) -> float:
    """The length of the longest text that a node without assertions or lookaheads matches; -inf if there is none."""
    match node:
        case Chain(parts):
            lengths = list(map(longest, parts))
            return -math.inf if -math.inf in lengths else sum(lengths)
        case Choice(options):
            return max(map(longest, options), default=-math.inf)
        case Repeat(body, least, most):
            length = longest(body) if most != 0 else 0
            return length * (most or math.inf) if length > 0 else length if least else 0
    return 1 if isinstance(node, Chars) and node.ranges else -math.inf


def render(node: Node) -> str:
    """Raises TooComplexError at an assertion or a lookahead, which the back ends lack."""
    match node:
        case Chars():
            return _render_chars(node)
        case Chain(parts):
            return "".join(map(render, parts))
        case Choice(options):
            return f"(?:{'|'.join(map(render, options))})"
        case Repeat(body, least, most):
            count = {(0, None): "*", (1, None): "+", (0, 1): "?"}.get((least, most))
            text = render(body) if isinstance(body, Chars | Choice) else f"(?:{render(body)})"
            return text + (count or f"{{{least},{'' if most is None else most}}}")
    raise TooComplexError


@lru_cache(maxsize=1024)
def _render_chars(node: Chars) -> str:
    """Leaves out surrogates: no text holds one, and the back ends cannot name one."""
    outside = chars([*node.inverse().ranges, SURROGATES])
    inside = outside.inverse()
    if len(inside.ranges) == 1 and inside.ranges[0][0] == inside.ranges[0][1]:
        return _escape(inside.ranges[0][0])
    if not inside.holds(LAST):
        return f"[{_render_ranges(inside)}]" if inside.ranges else r"[^\s\S]"
    excluded = chars([*node.ranges, SURROGATES]).inverse()
    return f"[^{_render_ranges(excluded)}]" if excluded.ranges else r"[\s\S]"


def undisputed(node: Chars) -> Chars:
    """The class without the invisible characters that a client's own engine might not count among it."""
    return node.within(chars(_disputed_chars(node)).inverse())


def _disputed_chars(node: Chars) -> Iterator[tuple[int, int]]:
    if not node.holds(ord(" ")) and node.holds(0x1B):
        yield from [(0x1C, 0x1F), (0x85, 0x85)]  # \S in ECMAScript, but whitespace in Python
    if node.holds(ord(" ")) and not node.holds(0xFEFE):
        yield 0xFEFF, 0xFEFF  # \s in ECMAScript, but not in Python


def _render_ranges(node: Chars) -> str:
    return "".join(_escape(first) + (f"-{_escape(last)}" if last > first else "") for first, last in node.ranges)


def _escape(code: int) -> str:
    char = chr(code)
    if char in r"\.+*?()|[]{}^$-&~/":
        return "\\" + char
    return char if char.isprintable() or code > 0xFF else f"\\x{code:02x}"
