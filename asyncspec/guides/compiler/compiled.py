"""Puts a constraint's artifacts together into the first position of a reply."""

from asyncspec.guides.budget.position import BudgetPosition, EndingFinder
from asyncspec.guides.calls.reader import CallReader
from asyncspec.guides.calls.triggers import START, call_heads, call_triggers, squeezed
from asyncspec.guides.compiler.artifacts import Artifacts
from asyncspec.guides.compiler.checker import ReplyChecker
from asyncspec.guides.positions.base import Position, Unconstrained
from asyncspec.guides.positions.index import IndexPosition
from asyncspec.guides.positions.markers import CallMarker, CallStarts, Countdown, Either, Expected, Marker
from asyncspec.guides.positions.matcher import first_position
from asyncspec.guides.positions.retry import RetryingGuide
from asyncspec.guides.positions.vocabulary import Vocabulary, byte_vocabulary
from asyncspec.guides.signals import Signal
from asyncspec.guides.values.position import JsonPosition
from asyncspec.guides.values.reader import Reader
from asyncspec.types.constraint import Constraint, ToolCalls
from asyncspec.types.errors import GuideError, RequestError
from asyncspec.types.guide import Guide, GuideReport


class CompiledConstraint:
    """Implements the CompiledGuide protocol."""

    def __init__(
        self,
        constraint: Constraint,
        artifacts: Artifacts,
        vocabulary: Vocabulary,
        markers: frozenset[int] = frozenset(),
    ) -> None:
        """`markers` are the special tokens that stand in the constraint's markers."""
        for param, characters in artifacts.fixed_characters.items():
            _check_writable(characters, vocabulary, param)
        self._constraint = constraint
        self._frame = constraint.frame
        self._artifacts = artifacts
        self._for_values = vocabulary
        self._vocabulary = vocabulary.with_markers(markers)
        self._starts = CallStarts(call_triggers(constraint.calls) if constraint.calls else {}, self._vocabulary)
        self.report = GuideReport("outlines" if artifacts.index else "llguidance", artifacts.notes)
        self.check = ReplyChecker(constraint, artifacts).check

    def start(self, budget: int) -> Guide:
        try:
            if not self._constraint.finish_within_budget:
                return self._guide(self._frame.budget)
            formats = self._constraint.calls.formats if self._constraint.calls else []
            raw_endings = [form.raw_ending.encode() for form in formats if form.raw_ending]
            finder = EndingFinder(self._vocabulary, self._artifacts.samples, raw_endings)
            in_bytes = self._first(byte_vocabulary())
            ending = finder.first(in_bytes, budget)
            share = (budget - ending.cost) // 2 if self._frame.budget is None else self._frame.budget
            return BudgetPosition(finder, self._guide(share), in_bytes, ending, budget)
        except GuideError as error:
            raise RequestError(str(error)) from None

    def _guide(self, reasoning_tokens: int | None) -> RetryingGuide:
        first = RetryingGuide(self._vocabulary, self._first(self._vocabulary, reasoning_tokens))
        first.mask()  # the first mask is the slowest, so compute it here and not during a step
        return first

    def _first(self, vocabulary: Vocabulary, reasoning_tokens: int | None = None) -> Position:
        constraint, markers = self._constraint, self._frame.markers
        answer = self._calls(vocabulary, constraint.calls) if constraint.calls else self._value(vocabulary)
        if self._frame.reasoning == "none":
            return answer
        required = bool(constraint.calls) or constraint.has_rule
        free = Marker(vocabulary, markers.closing.encode(), answer, required=required).waiting()
        reasoning = (
            free if reasoning_tokens is None else Countdown(free, reasoning_tokens, b"\n" * self._frame.own_line)
        )
        if self._frame.reasoning == "begun":
            return reasoning
        return self._if_opened(vocabulary, markers.opening, reasoning, answer)

    def _value(self, vocabulary: Vocabulary) -> Position:
        grammar, index = self._artifacts.value_grammar, self._artifacts.index
        if not grammar:
            return Unconstrained()
        in_tokens = vocabulary is self._vocabulary
        value = grammar.begin(self._for_values if in_tokens else vocabulary)
        if index and in_tokens:
            value = IndexPosition(self._for_values, index, value)
        return self._if_opened(vocabulary, self._frame.markers.answer, value, value)

    def _calls(self, vocabulary: Vocabulary, calls: ToolCalls) -> Position:
        grammar = self._artifacts.calls_grammar
        assert grammar
        first = JsonPosition(
            vocabulary,
            first_position(grammar.complete(vocabulary), vocabulary, from_user=grammar.from_user),
            Reader(frozenset([Signal.START, *(grammar.signals or ())])),
            None if all(form.is_json for form in calls.formats) else CallReader(calls, self._frame.markers),
            open_ended=bool(calls.formats[0].marker),  # without one, a model may put anything between two calls
        )
        if calls.required:
            return first
        if self._artifacts.value_grammar:
            return Either(vocabulary, first, self._value(vocabulary), call_heads(calls))
        return CallMarker(vocabulary, self._starts, first).waiting(START)

    def _if_opened(self, vocabulary: Vocabulary, marker: str, then: Position, otherwise: Position) -> Position:
        texts = [text.encode() for text in self._frame.markers.spellings(marker)]
        if not texts:
            return otherwise
        return Either(vocabulary, Expected(vocabulary, texts, then), otherwise, [squeezed(marker)])


def _check_writable(characters: set[str], vocabulary: Vocabulary, param: str) -> None:
    for char in sorted(characters):
        data = char.encode()
        if len(vocabulary.tokenize_by_byte(data)) == len(data):
            continue
        if b"".join(vocabulary.tokens[token] for token in vocabulary.tokenize(data)) != data:
            raise RequestError(
                f"{param} has the character U+{ord(char):04X}, which this model has no tokens for.", param
            )
