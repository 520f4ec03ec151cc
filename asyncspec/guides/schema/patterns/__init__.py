"""JSON Schema's `pattern`: an ECMA-262 expression that may match anywhere in a string."""

from functools import lru_cache

import regex
from msgspec import Struct

from asyncspec.guides.schema.patterns import automaton
from asyncspec.guides.schema.patterns.parser import parse
from asyncspec.guides.schema.patterns.tree import (
    ANY_TEXT,
    Lookahead,
    Node,
    TooComplexError,
    chain,
    choice,
    parts_of,
    render,
    unanchor,
)

MAX_LENGTH = 10_000  # characters
MAX_BACKTRACKING_COUNT = 10_000
BACKTRACKING_SECONDS = 0.25


class Pattern(Struct, frozen=True, eq=False):
    """A parsed pattern.

    `whole` is a tree that fully matches the strings in which the pattern is found. It is None if the pattern has a
    backreference, a lookbehind or a flag.
    """

    source: str
    whole: Node | None

    def search(self, text: str, spend: automaton.Spend) -> bool:
        """If `whole` is None, the search backtracks and may raise TimeoutError."""
        if self.whole is None:
            return _backtracking(self.source).search(text, timeout=BACKTRACKING_SECONDS) is not None
        return automaton.matches(self.whole, text, spend)


@lru_cache(maxsize=256)
def read_pattern(source: str) -> Pattern:
    """Raises ValueError, with a clause that says what is wrong."""
    if len(source) > MAX_LENGTH:
        raise ValueError(f"it is longer than {MAX_LENGTH} characters")
    try:
        return Pattern(source, unanchor(unanchor(parse(source), 0), -1))
    except TooComplexError:
        _backtracking(source)
        return Pattern(source, None)


def enforceable(node: Node, spend: automaton.Spend) -> Node:
    """A node with no lookahead or inner assertion that matches what `node` does."""
    try:
        render(node)
    except TooComplexError:
        return automaton.Automaton(node, spend).expression()
    return node


def conjuncts(node: Node) -> list[Node]:
    """Splits `node` into nodes that must all match. Leading lookaheads are split off, as their product is large."""
    parts = parts_of(node)
    if not parts or not isinstance(parts[0], Lookahead):
        return [node]
    head, rest = parts[0], chain(*parts[1:])
    first = conjuncts(choice(*(chain(*thread) for thread in head.threads))) if head.wanted else [chain(head, ANY_TEXT)]
    return first + ([] if rest == ANY_TEXT else conjuncts(rest))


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
