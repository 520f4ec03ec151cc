"""The final check of a finished reply. It parses the text again, and relies on nothing that the guide did."""

from typing import Any

from asyncspec.guides.calls.reader import read_calls
from asyncspec.guides.calls.triggers import Triggers, call_triggers, starts_with_calls
from asyncspec.guides.compiler.artifacts import Artifacts
from asyncspec.guides.compiler.decoder import decode_start
from asyncspec.guides.positions.base import Position
from asyncspec.guides.positions.vocabulary import byte_vocabulary
from asyncspec.guides.schema import Validator
from asyncspec.types.constraint import INPUT, Constraint, ToolCalls
from asyncspec.types.errors import GuideError

_CHUNK_BYTES = 64  # the cost of one read grows with its square


class ReplyChecker:
    def __init__(self, constraint: Constraint, artifacts: Artifacts) -> None:
        self._constraint = constraint
        self._grammar = artifacts.value_grammar
        schema = {"type": "object"} if constraint.json_object else constraint.json
        self._validator = None if schema is None else Validator(schema)
        self._first = self._grammar.begin(byte_vocabulary()) if schema is None and self._grammar else None
        tools = constraint.calls.tools if constraint.calls else []
        self._tools = {tool.name: Validator(tool.parameters, artifacts.relaxed[tool.name]) for tool in tools}
        self._inputs = {name: grammar.begin(byte_vocabulary()) for name, grammar in artifacts.input_grammars.items()}

    def check(self, text: str) -> None:
        constraint, frame = self._constraint, self._constraint.frame
        opened = frame.reasoning == "optional" and self._after(frame.markers.opening, text) != text
        if (opened or frame.reasoning == "begun") and (constraint.calls or constraint.has_rule):
            _, found, text = text.partition(frame.markers.closing)
            if not found:
                raise GuideError(f"The reply ended before {frame.markers.closing}.")
        if constraint.calls and (calls := self._find_calls(text, constraint.calls)) is not None:
            self._check_calls(calls, constraint.calls)
            return
        text = self._after(frame.markers.answer, text)
        if self._validator:
            self._validator.check(_decoded(text))
        elif self._grammar and not self._matches(text):
            raise GuideError("The reply does not match its constraint.")

    def _after(self, marker: str, text: str) -> str:
        spellings = self._constraint.frame.markers.spellings(marker)
        return text.removeprefix(next(filter(text.startswith, spellings), ""))

    def _find_calls(self, text: str, calls: ToolCalls) -> str | None:
        if calls.required or self._grammar:
            return text if calls.required or starts_with_calls(text, calls, self._constraint.frame.markers) else None
        before, trigger, _ = Triggers(call_triggers(calls)).split(text, at_start=True)
        return text[len(before) :] if trigger else None

    def _check_calls(self, text: str, calls: ToolCalls) -> None:
        found = read_calls(text, calls, self._constraint.frame.markers)
        if found is None:
            raise GuideError("The reply's calls are not in the model's format, or not of the tools that were offered.")
        if len(found) > 1 and not calls.parallel:
            raise GuideError("The reply goes on after its one call.")
        for name, arguments in found:
            self._tools[name].check(value := _decoded(arguments))
            if name in self._inputs and not _is_whole(value[INPUT], self._inputs[name]):
                raise GuideError(f"The input of {name} does not match its grammar.")

    def _matches(self, text: str) -> bool:
        if self._constraint.choice is not None:
            return text in self._constraint.choice
        return _is_whole(text, self._first)


def _is_whole(text: str, position: Position | None) -> bool:
    data = text.encode()
    for start in range(0, len(data), _CHUNK_BYTES):
        position = position and position.read(data[start : start + _CHUNK_BYTES])
    return position is not None and position.can_end


def _decoded(text: str) -> Any:
    text = text.strip()
    try:
        value, end = decode_start(text)
    except ValueError as error:
        raise GuideError(f"The reply is not valid JSON: {error}.") from None
    if end < len(text):
        raise GuideError("The reply goes on after its JSON value.")
    return value
