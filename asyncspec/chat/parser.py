"""Splits a reply's text into reasoning, content and tool calls, in the same way however the text is chunked.

    reply = [reasoning closing] [content] {call}

The guide has already made each call well formed, so the parser only has to find where the parts begin and end.
"""

import secrets
import string
from collections.abc import Callable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from asyncspec.chat.messages import FunctionCall, Message, ToolCall, text_of
from asyncspec.guides.calls.reader import CallReader
from asyncspec.guides.calls.triggers import Triggers, call_triggers, squeezed, starts_with_calls
from asyncspec.types.constraint import Constraint
from asyncspec.types.events import Finish
from asyncspec.types.format import Framing


class Delta(Struct, frozen=True):
    """More text for one part of the reply. A "call" delta begins a call, and its text is the tool's name."""

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str
    index: int = 0  # of the call, in `ReplyParser.calls`


class ReplyParser:
    """For one choice. `reasoning`, `content` and `calls` hold everything that the deltas have given so far."""

    def __init__(self, constraint: Constraint | None = None, framing: Framing | None = None) -> None:
        self.reasoning = ""
        self.content = ""
        self.calls: list[ToolCall] = []
        self.content_end = 0  # where `content` ends in all the text fed, in characters

        framing = framing or Framing()
        self._markers = framing.markers
        self._offered = constraint.calls if constraint else None
        self._reader = CallReader(self._offered, self._markers) if self._offered else None
        self._has_rule = bool(constraint and constraint.has_rule)
        # Whitespace is part of the value under a regex, a choice or a grammar, so it must not be trimmed there.
        self._exact = bool(constraint and (constraint.regex, constraint.choice, constraint.grammar) != (None,) * 3)
        self._call_triggers = call_triggers(self._offered) if self._offered else {}
        again = [self._markers.opening] if self._markers.joiner else []  # on channels, reasoning may come back
        self._triggers = Triggers([*self._call_triggers, *map(squeezed, self._markers.silent + again)])
        self._channel: Literal["reasoning", "content"] = "content"

        self._begins_in_reasoning = framing.reasoning == "begun"
        self._before_first_word = ""  # whitespace that was trimmed from the start of the reasoning
        self._at_start = True  # of the content
        self._fed = 0
        self._held = ""  # text whose part is not yet known
        self._deltas: list[Delta] = []
        # A state takes what it can from `_held`. One that has finished puts the next state here.
        states = {"none": self._before_answer, "optional": self._at_opening, "begun": self._before_reasoning}
        self._state: Callable[[], None] = states[framing.reasoning]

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
            content, _, opened = content.rpartition(self._markers.opening)
            reasoning = (opened + self._before_first_word + self.reasoning).strip()
        calls = (begun.tool_calls or []) + self.calls
        return replace(begun, content=content + self.content, reasoning_content=reasoning, tool_calls=calls)

    def finish_reason(self, finish: Finish) -> Literal["stop", "length", "tool_calls"]:
        return "tool_calls" if self.calls and finish.reason == "stop" else finish.reason

    def _at_opening(self) -> None:
        opened = self._take_opening(self._markers.opening)
        if opened is not None:
            self._state = self._in_reasoning if opened else self._before_answer

    def _before_reasoning(self) -> None:
        """The opening marker is here unless the template wrote it."""
        self._trim_reasoning()
        if self._take_opening(self._markers.opening) is not None:
            self._state = self._in_reasoning

    def _in_reasoning(self) -> None:
        if not self.reasoning:
            self._trim_reasoning()
        closing = self._markers.closing
        text, found, rest = self._held.partition(closing)
        if not found:
            begun = next(size for size in reversed(range(len(closing))) if text.endswith(closing[:size]))
            text = text[: len(text) - begun]
        self._emit("reasoning", self._take(len(text.rstrip())))
        if found:
            self._held, self._state = rest, self._before_answer if self._exact else self._after_reasoning

    def _trim_reasoning(self) -> None:
        self._before_first_word += self._take(len(self._held) - len(self._held.lstrip()))

    def _after_reasoning(self) -> None:
        self._held = self._held.lstrip(string.whitespace)
        if self._held:
            self._state = self._before_answer

    def _before_answer(self) -> None:
        """A constrained answer may hold any marker as text, so there only the reply's start can begin a call."""
        if self._offered and self._offered.required:
            self._state = self._in_calls
        elif not self._has_rule:
            self._state = self._in_free_text if self._triggers.texts else self._in_content
        elif self._offered and (is_calls := starts_with_calls(self._held, self._offered, self._markers)) is not False:
            self._state = self._in_calls if is_calls else self._state
        elif self._take_opening(self._markers.answer) is not None:
            self._state = self._in_content

    def _in_content(self) -> None:
        self._emit("content", self._take(len(self._held)))

    def _in_free_text(self) -> None:
        """Whitespace before a marker goes with the marker."""
        while self._state == self._in_free_text:
            text, trigger, end = self._triggers.split(self._held, at_start=self._at_start)
            text = text.rstrip(string.whitespace)
            self._at_start &= not (text or trigger)
            self._emit(self._channel, self._take(len(text)))
            if not trigger:
                return
            if trigger in self._call_triggers:
                self._state = self._in_calls
            else:
                self._take(end - len(text))
                self._channel = "reasoning" if trigger == squeezed(self._markers.opening) else "content"

    def _in_calls(self) -> None:
        reader, arguments = self._reader, bytearray()
        assert reader
        for byte in self._take(len(self._held)).encode():
            more = reader.read(bytes([byte]))
            if reader.calls > len(self.calls):
                self._emit("arguments", arguments.decode())
                self.calls.append(ToolCall(id=f"call_{secrets.token_hex(12)}", function=FunctionCall(reader.name, "")))
                self._deltas.append(Delta("call", reader.name, len(self.calls) - 1))
                arguments.clear()
            arguments += more
        self._emit("arguments", arguments.decode())

    def _flush(self) -> None:
        """What looked like the start of a marker was text after all. A call cut before its arguments is dropped."""
        if self._state == self._before_answer:
            self._take_opening(self._markers.answer)
        text = self._take(len(self._held))
        if self._state in (self._before_reasoning, self._in_reasoning):
            self._emit("reasoning", text.rstrip())
        elif not (self._offered and self._offered.required):
            self._emit(self._channel, text)

    def _take_opening(self, marker: str) -> bool | None:
        """Whether the text starts with the marker, which is then dropped. None if it is too early to tell."""
        spellings = self._markers.spellings(marker)
        if found := next(filter(self._held.startswith, spellings), ""):
            return bool(self._take(len(found)))
        return None if any(spelling.startswith(self._held) for spelling in spellings) else False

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
