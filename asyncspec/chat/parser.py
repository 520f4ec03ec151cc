"""Splits a reply's text into reasoning, content and tool calls, in the same way however the text is chunked.

    reply = [reasoning "</think>"] [content] {call}

The guide has already made each call well formed, so the parser only has to find where the parts begin and end.
"""

import re
import secrets
import string
from collections.abc import Callable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from asyncspec.chat.messages import FunctionCall, Message, ToolCall, text_of
from asyncspec.types.constraint import Constraint
from asyncspec.types.events import Finish

THINK_OPENING = "<think>"
THINK_CLOSING = "</think>"


class Delta(Struct, frozen=True):
    """More text for one part of the reply. A "call" delta begins a call, and its text is the tool's name."""

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str
    index: int = 0  # of the call, in `ReplyParser.calls`


class ReplyParser:
    """For one choice. `reasoning`, `content` and `calls` hold everything that the deltas have given so far."""

    def __init__(self, constraint: Constraint | None = None, *, reasoning: bool = False) -> None:
        self.reasoning = ""
        self.content = ""
        self.calls: list[ToolCall] = []
        self.content_end = 0  # where `content` ends in all the text fed, in characters

        calls = constraint.calls if constraint else None
        self._opening = calls.call_format.opening if calls else ""
        self._heads = calls.heads if calls else {}
        self._must_call = bool(calls and calls.required)
        # Whitespace is part of the value under a regex, a choice or a grammar, so it must not be trimmed there.
        self._exact = bool(constraint and (constraint.regex, constraint.choice, constraint.grammar) != (None,) * 3)
        has_json = bool(constraint and (constraint.json is not None or constraint.json_object))
        # A constrained answer may hold the marker as text, so there only the reply's start can begin a call.
        self._calls_may_follow_text = bool(self._opening) and not (self._exact or has_json)

        self._begins_in_reasoning = reasoning
        self._before_first_word = ""  # whitespace that was trimmed from the start of the reasoning
        self._fed = 0
        self._held = ""  # text whose part is not yet known
        self._deltas: list[Delta] = []
        self._scanner = _ObjectScanner()
        # A state takes what it can from `_held`. One that has finished puts the next state here.
        self._state: Callable[[], None] = self._before_reasoning if reasoning else self._before_answer

    def feed(self, text: str, *, final: bool = False) -> list[Delta]:
        self._fed += len(text)
        self._held += text
        state = None
        while state != self._state:
            state = self._state
            state()
        if final:
            self._flush()
        deltas, self._deltas = self._deltas, []
        return deltas

    def message(self) -> Message:
        """The reply so far, as history for the next turn."""
        return Message("assistant", self.content, tool_calls=self.calls, reasoning_content=self.reasoning or None)

    def appended_to(self, begun: Message) -> Message:
        """As `message`, for a reply that continues `begun`."""
        content, reasoning = text_of(begun.content), begun.reasoning_content
        if self._begins_in_reasoning:
            content, _, opened = content.rpartition(THINK_OPENING)
            reasoning = (opened + self._before_first_word + self.reasoning).strip()
        calls = (begun.tool_calls or []) + self.calls
        return replace(begun, content=content + self.content, reasoning_content=reasoning, tool_calls=calls)

    def finish_reason(self, finish: Finish) -> Literal["stop", "length", "tool_calls"]:
        return "tool_calls" if self.calls and finish.reason == "stop" else finish.reason

    def _before_reasoning(self) -> None:
        """The opening marker is here unless the template wrote it."""
        self._trim_reasoning()
        if self._held.startswith(THINK_OPENING) or not THINK_OPENING.startswith(self._held):
            self._held = self._held.removeprefix(THINK_OPENING)
            self._state = self._in_reasoning

    def _in_reasoning(self) -> None:
        if not self.reasoning:
            self._trim_reasoning()
        if self._emit_until(THINK_CLOSING, "reasoning"):
            self._state = self._before_answer if self._exact else self._after_reasoning

    def _trim_reasoning(self) -> None:
        self._before_first_word += self._take(len(self._held) - len(self._held.lstrip()))

    def _after_reasoning(self) -> None:
        self._held = self._held.lstrip(string.whitespace)
        if self._held:
            self._state = self._before_answer

    def _before_answer(self) -> None:
        """Where no call may follow text, the reply's start decides between content and calls."""
        if self._calls_may_follow_text:
            self._state = self._before_calls
            return
        start = re.sub(r"\s", "", self._held, flags=re.ASCII)  # only what the guide, too, takes for whitespace
        heads = [self._opening + head for head in self._heads]
        if any(start.startswith(head) for head in heads):
            self._state = self._before_call
        elif not any(head.startswith(start) for head in heads):
            self._state = self._in_content

    def _in_content(self) -> None:
        self._emit("content", self._take(len(self._held)))

    def _before_calls(self) -> None:
        if self._emit_until(self._opening, "content"):
            self._state = self._before_call

    def _before_call(self) -> None:
        """Passes over markers and the end of the previous call, up to the brace that opens the arguments."""
        start = self._held.find("{")
        for head, name in self._heads.items() if start >= 0 else ():
            end = _end_of(head, self._held, start)
            if end and self._held[end:].strip():
                self._held = self._held[end:].lstrip()
                self.calls.append(ToolCall(id=f"call_{secrets.token_hex(12)}", function=FunctionCall(name, "")))
                self._deltas.append(Delta("call", name, len(self.calls) - 1))
                self._state = self._in_arguments
                return

    def _in_arguments(self) -> None:
        end = self._scanner.find_end(self._held)
        self._emit("arguments", self._take(end or len(self._held)))
        if end:
            self._state = self._before_call

    def _flush(self) -> None:
        """What looked like the start of a marker was text after all. A call cut before its arguments is dropped."""
        text = self._take(len(self._held))
        if self._state in (self._before_reasoning, self._in_reasoning):
            self._emit("reasoning", text.rstrip())
        elif self._state != self._before_call and not self._must_call:
            self._emit("content", text)

    def _emit_until(self, marker: str, kind: Literal["reasoning", "content"]) -> bool:
        """Emits the text before `marker`, less trailing whitespace, and says whether the marker has come."""
        text, found, rest = self._held.partition(marker)
        if not found:
            begun = next(size for size in reversed(range(len(marker))) if text.endswith(marker[:size]))
            text = text[: len(text) - begun]
        self._emit(kind, self._take(len(text.rstrip())))
        if found:
            self._held = rest
        return bool(found)

    def _take(self, size: int) -> str:
        text, self._held = self._held[:size], self._held[size:]
        return text

    def _emit(self, kind: Literal["reasoning", "content", "arguments"], text: str) -> None:
        if not text:
            return
        if kind == "reasoning":
            self.reasoning += text
        elif kind == "content":
            self.content += text
            self.content_end = self._fed - len(self._held)
        else:
            function = self.calls[-1].function
            function.arguments = f"{function.arguments}{text}"
        self._deltas.append(Delta(kind, text, max(len(self.calls) - 1, 0)))


def _end_of(head: str, text: str, position: int) -> int | None:
    """Where `head` ends in `text`, if it stands at `position` with any whitespace between its characters."""
    for char in head:
        while text[position : position + 1].isspace():
            position += 1
        if not text.startswith(char, position):
            return None
        position += 1
    return position


class _ObjectScanner:
    """Follows the strings and braces of JSON objects, one after another, across chunks."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def find_end(self, chunk: str) -> int | None:
        for position, char in enumerate(chunk, 1):
            if self._escaped:
                self._escaped = False
            elif char == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = char == "\\"
            elif char in "{}":
                self._depth += 1 if char == "{" else -1
                if not self._depth:
                    return position
        return None
