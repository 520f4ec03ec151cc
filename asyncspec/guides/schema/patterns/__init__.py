"""JSON Schema's `pattern`: an ECMA-262 expression that may match anywhere in a string."""

from functools import lru_cache

import regex
from msgspec import Struct

from asyncspec.guides.schema.patterns import automaton
from asyncspec.guides.schema.patterns.parser import parse
from asyncspec.guides.schema.patterns.tree import (
    ANY_TEXT,
    END,
    START,
    Ahead,
    Chain,
    Choice,
    Node,
    TooComplexError,
    chain,
    choice,
    parts_of,
    render,
)

MAX_LENGTH = 10_000  # characters
MAX_BACKTRACKING_COUNT = 10_000
BACKTRACKING_SECONDS = 0.25


class Pattern(Struct, frozen=True, eq=False):
    """`whole` matches the same strings from end to end. With a backreference, a lookbehind or a flag it is None."""

    source: str
    whole: Node | None

    def search(self, text: str, spend: automaton.Spend) -> bool:
        """Raises TimeoutError only without a tree, since then the search backtracks."""
        if self.whole is None:
            return _backtracking(self.source).search(text, timeout=BACKTRACKING_SECONDS) is not None
        return automaton.matches(self.whole, text, spend)


@lru_cache(maxsize=256)
def read_pattern(source: str) -> Pattern:
    """Raises ValueError, with a clause that says what is wrong."""
    if len(source) > MAX_LENGTH:
        raise ValueError(f"it is longer than {MAX_LENGTH} characters")
    try:
        return Pattern(source, _pad(_pad(parse(source), 0), -1))
    except TooComplexError:
        _backtracking(source)
        return Pattern(source, None)


def enforceable(node: Node, spend: automaton.Spend) -> str:
    """A pattern without lookaheads or inner edges, for the strings that `node` matches from end to end."""
    try:
        return f"^{render(node)}$"
    except TooComplexError:
        return f"^{render(automaton.Automaton(node, spend).expression())}$"


def conjuncts(node: Node) -> list[Node]:
    """Nodes that all match where `node` does. Leading lookaheads stand apart, since their product is large."""
    parts = parts_of(node)
    if not parts or not isinstance(parts[0], Ahead):
        return [node]
    head, rest = parts[0], chain(*parts[1:])
    first = conjuncts(choice(*(chain(*thread) for thread in head.threads))) if head.wanted else [chain(head, ANY_TEXT)]
    return first + ([] if rest == ANY_TEXT else conjuncts(rest))


def _pad(node: Node, side: int) -> Node:
    """At the first (0) or last (-1) position: drops the anchor, or else allows any text."""
    parts = list(parts_of(node))
    anchor = END if side else START
    if parts and _anchored(parts[side], side):
        outer = parts[side]
        parts[side] = choice(*(_pad(option, side) for option in outer.options)) if isinstance(outer, Choice) else outer
        return chain(*(parts if outer != anchor else parts[:-1] if side else parts[1:]))
    return chain(node, ANY_TEXT) if side else chain(ANY_TEXT, node)


def _anchored(node: Node, side: int) -> bool:
    if isinstance(node, Choice):
        return any(_anchored(option, side) for option in node.options)
    if isinstance(node, Chain):
        return bool(node.parts) and _anchored(node.parts[side], side)
    return node == (END if side else START)


def _backtracking(source: str) -> regex.Pattern[str]:
    """`regex` unrolls counts as it compiles, so their product is limited."""
    product = 1
    for count in regex.findall(r"\{([0-9]+)", source):
        product *= max(int(count), 1)
    if product > MAX_BACKTRACKING_COUNT:
        raise ValueError("its counts are too large")
    try:
        return regex.compile(regex.sub(r"\\k(?=<)", r"\\g", source), regex.ASCII)
    except regex.error as error:
        raise ValueError(str(error)) from None
