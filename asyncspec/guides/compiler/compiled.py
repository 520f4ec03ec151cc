"""Puts a constraint's artifacts together into the first position of a reply."""

from asyncspec.guides.budget.position import EndingFinder, within_budget
from asyncspec.guides.compiler.artifacts import Artifacts
from asyncspec.guides.compiler.checker import CALL_START, ReplyChecker, call_heads
from asyncspec.guides.grammars.calls import marker_rules
from asyncspec.guides.positions.base import Position
from asyncspec.guides.positions.index import Index, IndexPosition
from asyncspec.guides.positions.markers import CallsOrValue, LeadingMarker, Marker
from asyncspec.guides.positions.retry import RetryingGuide
from asyncspec.guides.positions.vocabulary import Vocabulary, byte_vocabulary
from asyncspec.types.constraint import Constraint, ToolCalls
from asyncspec.types.errors import GuideError, RequestError
from asyncspec.types.guide import Guide, GuideReport


class CompiledConstraint:
    """Implements the CompiledGuide protocol."""

    def __init__(self, constraint: Constraint, artifacts: Artifacts, vocabulary: Vocabulary) -> None:
        for param, characters in artifacts.fixed_characters.items():
            _check_writable(characters, vocabulary, param)
        self._constraint = constraint
        self._artifacts = artifacts
        self._vocabulary = vocabulary
        self.report = GuideReport("outlines" if artifacts.index else "llguidance", artifacts.notes)
        self.check = ReplyChecker(constraint, artifacts).check

    def start(self, budget: int) -> Guide:
        artifacts = self._artifacts
        try:
            first = RetryingGuide(self._vocabulary, self._first(self._vocabulary, artifacts.index))
            first.mask()  # the first mask is the slowest, so compute it here and not during a step
            if not self._constraint.finish_within_budget:
                return first
            finder = EndingFinder(self._vocabulary, artifacts.samples)
            return within_budget(first, self._first(byte_vocabulary()), finder, budget)
        except GuideError as error:
            raise RequestError(str(error)) from None

    def _first(self, vocabulary: Vocabulary, index: Index | None = None) -> Position:
        calls, after = self._constraint.calls, self._constraint.after
        position = self._calls(vocabulary, calls) if calls else self._value(vocabulary)
        if index:
            position = IndexPosition(vocabulary, index, position)
        return Marker(vocabulary, after.encode(), position, required=True).waiting() if after else position

    def _value(self, vocabulary: Vocabulary) -> Position:
        assert self._artifacts.value_grammar
        return self._artifacts.value_grammar.begin(vocabulary, from_user=self._constraint.grammar is not None)

    def _calls(self, vocabulary: Vocabulary, calls: ToolCalls) -> Position:
        call_format = calls.call_format
        markers = marker_rules(
            call_format, vocabulary.special_id(call_format.opening), vocabulary.special_id(call_format.closing)
        )
        assert self._artifacts.calls_grammar
        first = self._artifacts.calls_grammar.begin(vocabulary, markers)
        if calls.required:
            return first
        if self._artifacts.value_grammar:
            heads = tuple(head.encode() for head in call_heads(calls))
            return CallsOrValue(vocabulary, first, self._value(vocabulary), heads)
        text = (call_format.opening or CALL_START).encode()
        begun = first.read(text)
        assert begun
        return (Marker if call_format.opening else LeadingMarker)(vocabulary, text, begun, required=False).waiting()


def _check_writable(characters: set[str], vocabulary: Vocabulary, param: str) -> None:
    for char in sorted(characters):
        data = char.encode()
        if len(vocabulary.tokenize_by_byte(data)) == len(data):
            continue
        if b"".join(vocabulary.tokens[token] for token in vocabulary.tokenize(data)) != data:
            raise RequestError(
                f"{param} has the character U+{ord(char):04X}, which this model has no tokens for.", param
            )
