"""String cases: which values they hold, and their shapes."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial

from llguidance import LLMatcher

from asyncspec.guides.schema.patterns import Pattern, conjuncts, enforceable
from asyncspec.guides.schema.patterns.automaton import Automaton
from asyncspec.guides.schema.patterns.tree import ANY_TEXT, Lookahead, Node, TooComplexError, chain, longest, render
from asyncspec.guides.schema.problems import OnNarrow
from asyncspec.guides.schema.shapes import Strings
from asyncspec.guides.schema.terms import Text
from asyncspec.guides.schema.work_limit import WorkLimit, WorkLimitError

MAX_LENGTH = 1_000_000


class StringSolver:
    """Caches its work on patterns, since a schema often uses the same pattern in many places."""

    def __init__(self, work_limit: WorkLimit) -> None:
        self._spend = work_limit.spend_on_automaton
        self._search = cache(partial(Pattern.search, spend=work_limit.spend))
        self._enforceable = cache(partial(enforceable, spend=self._spend))
        self._automaton = cache(partial(Automaton, spend=self._spend))
        self._have_a_match = cache(_have_a_match)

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
                return not self._automaton(_all_of(_conditions(case))).matches_some(case.least, case.most)
        return False

    def listed(self, case: Text, limit: int) -> list[str] | None:
        """Every value, unless they are many more than `limit`."""
        if any(pattern.whole is None for pattern, _ in case.patterns):
            return []  # none is offered
        try:
            automaton = self._automaton(_all_of(_conditions(case)))
            texts = automaton.texts(case.least, case.most, limit + len(case.excluded))
        except TooComplexError:
            return None
        return None if texts is None else [text for text in texts if text not in case.excluded]

    def shapes(self, case: Text, on_narrow: OnNarrow) -> Iterator[Strings]:
        """One shape, or none if it would have no value."""
        if not case.fits(case.least) or (_excludes(case) and self.is_empty(case)):
            return
        if case.least > MAX_LENGTH:
            on_narrow(("minLength",), f"is over {MAX_LENGTH}")
            return
        most = None if case.most is None else min(case.most, MAX_LENGTH)
        try:
            patterns = tuple(self._enforceable(part) for node in _conditions(case) for part in conjuncts(node))
            if not self._have_a_match(patterns, case.least, most):
                return
        except TooComplexError:
            on_narrow(("pattern",), "has a backreference, a lookbehind or a flag, or needs too large an automaton")
            return
        if case.excluded:
            size = min([math.inf if most is None else most, *map(longest, patterns)])
            if size <= max(map(len, case.excluded)) and self.listed(case, 1) == []:
                return
        yield Strings(patterns, case.least, most, case.excluded)


def _have_a_match(patterns: tuple[Node, ...], least: int, most: int | None) -> bool:
    """llguidance is asked, because it is quick with large counts. Raises TooComplexError if it cannot tell."""
    if len(patterns) + bool(least or most is not None) <= 1:
        return all(longest(pattern) >= 0 for pattern in patterns)
    parts = [{"pattern": f"^{render(pattern)}$"} for pattern in patterns]
    schema = {"type": "string", "allOf": parts, "minLength": least} | ({} if most is None else {"maxLength": most})
    error = LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema))
    if error and "Unsatisfiable" not in error:
        raise TooComplexError
    return not error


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
