"""Text shapes: what they hold, and how llguidance is told."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from asyncspec.guides.schema.budget import Budget, OverBudgetError
from asyncspec.guides.schema.losses import Lose
from asyncspec.guides.schema.patterns import conjuncts, enforceable
from asyncspec.guides.schema.patterns.automaton import Automaton
from asyncspec.guides.schema.patterns.tree import (
    ANY_CHAR,
    ANY_TEXT,
    Ahead,
    Node,
    Repeat,
    TooComplexError,
    any_text_but,
    chain,
)
from asyncspec.guides.schema.terms import Text

MAX_LENGTH = 1_000_000
MAX_KEY_LENGTH = 40  # where a key has both a pattern and a maxLength, each character costs a level of nesting


def holds(shape: Text, text: str, budget: Budget) -> bool:
    if not shape.fits(len(text)) or text in shape.never:
        return False
    try:
        return all(pattern.search(text, budget.spend) == wanted for pattern, wanted in shape.patterns)
    except TimeoutError:
        raise OverBudgetError from None


def is_empty(shape: Text, budget: Budget) -> bool:
    """False unless it is proved. One wanted pattern is taken on trust."""
    if len(shape.patterns) < 2 and all(wanted for _, wanted in shape.patterns):
        return False
    if len(dict(shape.patterns)) < len(shape.patterns):
        return True
    with suppress(TooComplexError):
        return Automaton(_all_of(_conditions(shape)), budget.spend).example(shape.least, shape.most) is None
    return False


def options(shape: Text, budget: Budget, lose: Lose) -> Iterator[dict[str, Any]]:
    if not shape.fits(shape.least) or is_empty(shape, budget):
        return
    try:
        nodes = [part for node in _conditions(shape) for part in conjuncts(node)]
        nodes += [any_text_but(shape.never)] if shape.never else []
        patterns = [{"pattern": enforceable(node, budget.spend)} for node in nodes]
    except TooComplexError:
        lose(("pattern",), "has a backreference, a lookbehind or a flag, or needs too large an automaton")
        return
    option: dict[str, Any] = {"type": "string"}
    if shape.least:
        option["minLength"] = shape.least
    if shape.most is not None:
        option["maxLength"] = min(shape.most, MAX_LENGTH)
    yield option | ({"allOf": patterns} if len(patterns) > 1 else next(iter(patterns), {}))


def key_language(shape: Text, budget: Budget) -> Node:
    """One node for all that the shape says, as a key can have only one pattern. Raises TooComplexError."""
    nodes = _conditions(shape)
    if never := [name for name in shape.never if holds(Text(patterns=shape.patterns), name, budget)]:
        nodes.append(any_text_but(never))
    if shape.least or shape.most is not None:
        most = min(shape.most, max(shape.least, MAX_KEY_LENGTH)) if nodes and shape.most else shape.most
        nodes.append(Repeat(ANY_CHAR, shape.least, most))
    return _all_of(nodes)


def example(language: Node, budget: Budget) -> str | None:
    automaton = Automaton(language, budget.spend)
    return automaton.example(1, None) or automaton.example(0, 0)


def _conditions(shape: Text) -> list[Node]:
    nodes: list[Node] = []
    for pattern, wanted in shape.patterns:
        if pattern.whole is None:
            raise TooComplexError
        nodes.append(pattern.whole if wanted else chain(_ahead(pattern.whole, False), ANY_TEXT))
    return nodes


def _all_of(nodes: list[Node]) -> Node:
    return chain(*(_ahead(node, True) for node in nodes[1:]), nodes[0]) if nodes else ANY_TEXT


def _ahead(node: Node, wanted: bool) -> Ahead:
    return Ahead(frozenset([(node,)]), wanted)
