"""String cases: which values they hold, and how to write them for llguidance."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any

from asyncspec.guides.schema.patterns import Pattern, conjuncts, enforceable
from asyncspec.guides.schema.patterns.automaton import Automaton
from asyncspec.guides.schema.patterns.tree import (
    ANY_CHAR,
    ANY_TEXT,
    Lookahead,
    Node,
    Repeat,
    TooComplexError,
    any_text_but,
    chain,
)
from asyncspec.guides.schema.problems import OnNarrow
from asyncspec.guides.schema.terms import Text
from asyncspec.guides.schema.work_limit import WorkLimit, WorkLimitError

MAX_LENGTH = 1_000_000
MAX_KEY_LENGTH = 40  # where a key has both a pattern and a maxLength, each character costs a level of nesting


class StringSolver:
    """Caches its work on patterns, since a schema often uses the same pattern in many places."""

    def __init__(self, work_limit: WorkLimit) -> None:
        self._spend = work_limit.spend_on_automaton
        self._search = cache(partial(Pattern.search, spend=work_limit.spend))
        self.pattern = cache(partial(enforceable, spend=self._spend))

    def holds(self, case: Text, text: str) -> bool:
        if not case.fits(len(text)) or text in case.excluded:
            return False
        try:
            return all(self._search(pattern, text) == wanted for pattern, wanted in case.patterns)
        except TimeoutError:
            raise WorkLimitError from None

    def is_empty(self, case: Text) -> bool:
        """True only if it is proved. A single pattern that must match is assumed to match something."""
        if len(dict(case.patterns)) < len(case.patterns):
            return True
        if len(case.patterns) > 1 or _excludes(case):
            with suppress(TooComplexError):
                return Automaton(_all_of(_conditions(case)), self._spend).example(case.least, case.most) is None
        return False

    def options(self, case: Text, on_narrow: OnNarrow) -> Iterator[dict[str, Any]]:
        if not case.fits(case.least) or (_excludes(case) and self.is_empty(case)):
            return
        if case.least > MAX_LENGTH:
            on_narrow(("minLength",), f"is over {MAX_LENGTH}")
            return
        try:
            nodes = [part for node in _conditions(case) for part in conjuncts(node)]
            nodes += [any_text_but(case.excluded)] if case.excluded else []
            patterns = [{"pattern": self.pattern(node)[0]} for node in nodes]
        except TooComplexError:
            on_narrow(("pattern",), "has a backreference, a lookbehind or a flag, or needs too large an automaton")
            return
        option: dict[str, Any] = {"type": "string"}
        if case.least:
            option["minLength"] = case.least
        if case.most is not None:
            option["maxLength"] = min(case.most, MAX_LENGTH)
        yield option | ({"allOf": patterns} if len(patterns) > 1 else next(iter(patterns), {}))

    def key_language(self, case: Text) -> Node:
        """One regex tree for the whole case, as a key can have only one pattern. Raises TooComplexError."""
        nodes = _conditions(case)
        if excluded := [name for name in case.excluded if self.holds(Text(patterns=case.patterns), name)]:
            nodes.append(any_text_but(excluded))
        if case.least or case.most is not None:
            most = min(case.most, max(case.least, MAX_KEY_LENGTH)) if nodes and case.most else case.most
            nodes.append(Repeat(ANY_CHAR, case.least, most))
        return _all_of(nodes)

    def example(self, language: Node) -> str | None:
        automaton = Automaton(language, self._spend)
        return automaton.example(1, None) or automaton.example(0, 0)


def _excludes(case: Text) -> bool:
    return not all(wanted for _, wanted in case.patterns)


def _conditions(case: Text) -> list[Node]:
    nodes: list[Node] = []
    for pattern, wanted in case.patterns:
        if pattern.whole is None:
            raise TooComplexError
        nodes.append(pattern.whole if wanted else chain(_ahead(pattern.whole, False), ANY_TEXT))
    return nodes


def _all_of(nodes: list[Node]) -> Node:
    return chain(*(_ahead(node, True) for node in nodes[1:]), nodes[0]) if nodes else ANY_TEXT


def _ahead(node: Node, wanted: bool) -> Lookahead:
    return Lookahead(frozenset([(node,)]), wanted)
