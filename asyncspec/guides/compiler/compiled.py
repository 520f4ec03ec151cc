"""Puts a blueprint's parts together into the first position of a reply."""

from asyncspec.guides.budget.position import Endings, within_budget
from asyncspec.guides.compiler.artifacts import Blueprint
from asyncspec.guides.compiler.checker import CALL_START, Checker, call_heads
from asyncspec.guides.grammars import lark
from asyncspec.guides.positions.base import Position
from asyncspec.guides.positions.index import Index, Indexed
from asyncspec.guides.positions.markers import CallsOrValue, LeadingMarker, Marker
from asyncspec.guides.positions.matcher import Allowance, Matched, new_matcher
from asyncspec.guides.positions.vocabulary import Vocabulary, byte_vocabulary
from asyncspec.types.constraint import Constraint, ToolCalls
from asyncspec.types.errors import GuideError, RequestError
from asyncspec.types.guide import Guide, GuideReport


class Compiled:
    def __init__(self, constraint: Constraint, blueprint: Blueprint, vocabulary: Vocabulary) -> None:
        self._constraint = constraint
        self._blueprint = blueprint
        self._vocabulary = vocabulary
        self.report = GuideReport("outlines" if blueprint.index else "llguidance", blueprint.notes)
        self.check = Checker(constraint, blueprint).check

    def start(self, budget: int) -> Guide:
        blueprint = self._blueprint
        try:
            first = self._first(self._vocabulary, blueprint.index)
            first.mask()  # the slowest one, so it is better computed here than during a step
            if not self._constraint.finish_within_budget:
                return first
            endings = Endings(self._vocabulary, blueprint.phrases)
            return within_budget(first, self._first(byte_vocabulary()), endings, budget)
        except GuideError as error:
            raise RequestError(str(error)) from None

    def _first(self, vocabulary: Vocabulary, index: Index | None = None) -> Position:
        calls, after = self._constraint.calls, self._constraint.after
        position = self._calls(vocabulary, calls) if calls else self._value(vocabulary)
        if index:
            position = Indexed(vocabulary, index, position)
        return Marker(vocabulary, after.encode(), position, required=True).waiting() if after else position

    def _value(self, vocabulary: Vocabulary) -> Position:
        assert self._blueprint.value
        return _begin(self._blueprint.value, vocabulary)

    def _calls(self, vocabulary: Vocabulary, calls: ToolCalls) -> Position:
        style = calls.style
        markers = lark.marker_rules(style, vocabulary.special_id(style.opening), vocabulary.special_id(style.closing))
        first = _begin(f"{self._blueprint.calls}{markers}", vocabulary)
        if calls.required:
            return first
        if self._blueprint.value:
            heads = tuple(head.encode() for head in call_heads(calls))
            return CallsOrValue(vocabulary, first, self._value(vocabulary), heads)
        text = (style.opening or CALL_START).encode()
        begun = first.read(text)
        assert begun
        return (Marker if style.opening else LeadingMarker)(vocabulary, text, begun, required=False).waiting()


def _begin(grammar: str, vocabulary: Vocabulary) -> Matched:
    return Matched(vocabulary, new_matcher(grammar, vocabulary), Allowance())
