"""Text shapes: what they hold, and how llguidance is told."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any

from asyncspec.guides.schema.budget import Budget, OverBudgetError
from asyncspec.guides.schema.losses import Lose
from asyncspec.guides.schema.patterns import Pattern, conjuncts, enforceable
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


class Strings:
    """Remembers its answers, since a schema asks the same of many objects."""

    def __init__(self, budget: Budget) -> None:
        self._spend = budget.spend_on_automaton
        self._search = cache(partial(Pattern.search, spend=budget.spend))
        self.pattern = cache(partial(enforceable, spend=self._spend))

    def holds(self, shape: Text, text: str) -> bool:
        if not shape.fits(len(text)) or text in shape.never:
            return False
        try:
            return all(self._search(pattern, text) == wanted for pattern, wanted in shape.patterns)
        except TimeoutError:
            raise OverBudgetError from None

    def is_empty(self, shape: Text) -> bool:
        """False unless it is proved. A lone wanted pattern is taken on trust."""
        if len(dict(shape.patterns)) < len(shape.patterns):
            return True
        if len(shape.patterns) > 1 or _excludes(shape):
            with suppress(TooComplexError):
                return Automaton(_all_of(_conditions(shape)), self._spend).example(shape.least, shape.most) is None
        return False

    def options(self, shape: Text, lose: Lose) -> Iterator[dict[str, Any]]:
        if not shape.fits(shape.least) or (_excludes(shape) and self.is_empty(shape)):
            return
        if shape.least > MAX_LENGTH:
            lose(("minLength",), f"is over {MAX_LENGTH}")
            return
        try:
            nodes = [part for node in _conditions(shape) for part in conjuncts(node)]
            nodes += [any_text_but(shape.never)] if shape.never else []
            patterns = [{"pattern": self.pattern(node)[0]} for node in nodes]
        except TooComplexError:
            lose(("pattern",), "has a backreference, a lookbehind or a flag, or needs too large an automaton")
            return
        option: dict[str, Any] = {"type": "string"}
        if shape.least:
            option["minLength"] = shape.least
        if shape.most is not None:
            option["maxLength"] = min(shape.most, MAX_LENGTH)
        yield option | ({"allOf": patterns} if len(patterns) > 1 else next(iter(patterns), {}))

    def key_language(self, shape: Text) -> Node:
        """One node for all that the shape says, as a key can have only one pattern. Raises TooComplexError."""
        nodes = _conditions(shape)
        if never := [name for name in shape.never if self.holds(Text(patterns=shape.patterns), name)]:
            nodes.append(any_text_but(never))
        if shape.least or shape.most is not None:
            most = min(shape.most, max(shape.least, MAX_KEY_LENGTH)) if nodes and shape.most else shape.most
            nodes.append(Repeat(ANY_CHAR, shape.least, most))
        return _all_of(nodes)

    def example(self, language: Node) -> str | None:
        automaton = Automaton(language, self._spend)
        return automaton.example(1, None) or automaton.example(0, 0)


def _excludes(shape: Text) -> bool:
    return not all(wanted for _, wanted in shape.patterns)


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
