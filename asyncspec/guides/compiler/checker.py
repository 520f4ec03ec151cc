"""The final check of a finished reply. It parses the text again, and relies on nothing that the guide did."""

from typing import Any

from asyncspec.guides.compiler.artifacts import Artifacts
from asyncspec.guides.compiler.decoder import decode_start
from asyncspec.guides.positions.vocabulary import byte_vocabulary
from asyncspec.guides.schema import Validator
from asyncspec.types.constraint import Constraint, ToolCalls
from asyncspec.types.errors import GuideError

CALL_START = '{"name"'  # how a call begins where no marker announces it
_CHUNK_BYTES = 64  # the cost of one read grows with its square


def call_heads(calls: ToolCalls) -> list[str]:
    """Each tool's call from its opening marker up to its arguments, without whitespace."""
    return [_without_whitespace(calls.call_format.opening + head) for head in calls.heads]


class ReplyChecker:
    def __init__(self, constraint: Constraint, artifacts: Artifacts) -> None:
        self._constraint = constraint
        self._grammar = artifacts.value_grammar
        schema = {"type": "object"} if constraint.json_object else constraint.json
        self._validator = None if schema is None else Validator(schema)
        self._first = self._grammar.begin(byte_vocabulary()) if schema is None and self._grammar else None
        tools = constraint.calls.tools if constraint.calls else []
        self._tools = {tool.name: Validator(tool.parameters, artifacts.relaxed[tool.name]) for tool in tools}

    def check(self, text: str) -> None:
        constraint = self._constraint
        if constraint.after:
            _, found, text = text.partition(constraint.after)
            if not found:
                raise GuideError(f"The reply ended before {constraint.after}.")
        if constraint.calls and (start := self._find_calls(text, constraint.calls)) is not None:
            self._check_calls(text[start:].strip(), constraint.calls)
        elif self._validator:
            value, rest = _take_json(text.lstrip())
            if rest:
                raise GuideError("The reply goes on after its JSON value.")
            self._validator.check(value)
        elif self._grammar and not self._matches(text):
            raise GuideError("The reply does not match its constraint.")

    def _find_calls(self, text: str, calls: ToolCalls) -> int | None:
        if calls.required:
            return 0
        if self._grammar:
            return 0 if _without_whitespace(text).startswith(tuple(call_heads(calls))) else None
        if calls.call_format.opening:
            return text.index(calls.call_format.opening) if calls.call_format.opening in text else None
        return 0 if _without_whitespace(text).startswith(CALL_START) else None

    def _check_calls(self, text: str, calls: ToolCalls) -> None:
        call_format = calls.call_format
        while True:
            call, text = _take_json(_take_marker(text, call_format.opening))
            text = _take_marker(text, call_format.closing)
            if not isinstance(call, dict) or list(call) != ["name", call_format.arguments_key]:
                raise GuideError(f"A call must hold name and {call_format.arguments_key}, and nothing else.")
            if not isinstance(call["name"], str) or call["name"] not in self._tools:
                raise GuideError("The reply calls a tool that was not offered.")
            self._tools[call["name"]].check(call[call_format.arguments_key])
            if not text:
                return
            if not calls.parallel:
                raise GuideError("The reply goes on after its one call.")

    def _matches(self, text: str) -> bool:
        if self._constraint.choice is not None:
            return text in self._constraint.choice
        position, data = self._first, text.encode()
        for start in range(0, len(data), _CHUNK_BYTES):
            position = position and position.read(data[start : start + _CHUNK_BYTES])
        return position is not None and position.can_end


def _without_whitespace(text: str) -> str:
    return "".join(text.split())


def _take_marker(text: str, marker: str) -> str:
    if not text.startswith(marker.strip()):
        raise GuideError(f"A call lacks its {marker}.")
    return text.removeprefix(marker.strip()).lstrip()


def _take_json(text: str) -> tuple[Any, str]:
    """The value at the start of the text, and what follows it."""
    try:
        value, end = decode_start(text)
    except ValueError as error:
        raise GuideError(f"The reply is not valid JSON: {error}.") from None
    return value, text[end:].lstrip()
