"""The parser's deltas as output items, and as the events that open, extend and close each."""

import json
import re
import secrets
from collections.abc import Iterator

from msgspec import UNSET
from msgspec.structs import replace

from asyncspec.chat.parser import Delta, ReplyParser
from gateway.http.sse import WireEvent
from gateway.responses.logprobs import MessageLogprobs
from gateway.responses.reply import (
    CallItem,
    CustomCallItem,
    ItemStatus,
    MessageItem,
    OutputItem,
    OutputText,
    ReasoningItem,
    ReasoningText,
    SummaryText,
)
from gateway.responses.tools import Toolbox

_BEFORE_INPUT = re.compile(r'[^:]*:\s*"')
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]|\\[^u]|\\u(?![dD][89abAB])\w{4}|\\u\w{4}\\u\w{4})*+')


class InputReader:
    """A custom tool's input, from the pieces of its arguments, which are `{"input": "..."}`."""

    def __init__(self) -> None:
        self._held = ""
        self._begun = False

    def read(self, piece: str) -> str:
        self._held += piece
        if not self._begun and (before := _BEFORE_INPUT.match(self._held)):
            self._held, self._begun = self._held[before.end() :], True
        if not (self._begun and (found := _WHOLE_CHARACTERS.match(self._held))):
            return ""
        self._held = self._held[found.end() :]
        return str(json.loads(f'"{found[0]}"'))


class Output:
    """One item is open at a time. An event is never changed by what comes later."""

    def __init__(self, parser: ReplyParser, logprobs: MessageLogprobs, toolbox: Toolbox, *, with_summary: bool) -> None:
        """A summary is the whole reasoning once more, for clients that show nothing else of it."""
        self.items: list[OutputItem] = []  # the closed ones
        self._logprobs = logprobs
        self._parser = parser
        self._toolbox = toolbox
        self._with_summary = with_summary
        self._input = InputReader()
        self._open: OutputItem | None = None
        self._pieces: list[str] = []

    def add(self, delta: Delta) -> Iterator[WireEvent]:
        if delta.kind == "call":
            yield from self._begin(self._new_call(delta))
            self._input = InputReader()
            return
        if delta.kind == "arguments" and isinstance(self._open, CustomCallItem):
            if not (text := self._input.read(delta.text)):
                return
            event = self._event("custom_tool_call_input.delta", delta=text)
        elif delta.kind == "arguments":
            event = self._event("function_call_arguments.delta", delta=delta.text)
        elif delta.kind == "reasoning":
            if not isinstance(self._open, ReasoningItem):
                yield from self._begin(ReasoningItem(_new_id("rs")), ReasoningText(""))
                yield from self._summary_event("part.added", part=SummaryText(""))
            event = self._event("reasoning_text.delta", content_index=0, delta=delta.text)
        else:
            yield from self._ensure_message()
            event = self._event("output_text.delta", content_index=0, delta=delta.text, logprobs=self._logprobs.take())
        self._pieces.append(event["delta"])
        yield event
        if delta.kind == "reasoning":
            yield from self._summary_event("text.delta", delta=delta.text)

    def finish(self, status: ItemStatus) -> Iterator[WireEvent]:
        """A whole reply that says nothing still has its message."""
        if status == "completed" and not self._parser.calls:
            yield from self._ensure_message()
        yield from self._end(status)

    def _new_call(self, delta: Delta) -> CallItem | CustomCallItem:
        offered, call_id = self._toolbox[delta.text], self._parser.calls[delta.index].id or ""
        namespace = offered.namespace_name or UNSET
        if offered.tool.type == "custom":
            return CustomCallItem(_new_id("ctc"), call_id, offered.tool.name, namespace=namespace)
        return CallItem(_new_id("fc"), call_id, offered.tool.name, namespace=namespace)

    def _ensure_message(self) -> Iterator[WireEvent]:
        if not isinstance(self._open, MessageItem):
            yield from self._begin(MessageItem(_new_id("msg")), OutputText(""))

    def _begin(self, item: OutputItem, part: OutputText | ReasoningText | None = None) -> Iterator[WireEvent]:
        yield from self._end("completed")
        self._open = item
        yield {"type": "response.output_item.added", "output_index": len(self.items), "item": item}
        if part:
            yield self._event("content_part.added", content_index=0, part=part)

    def _end(self, status: ItemStatus) -> Iterator[WireEvent]:
        item, text = self._open, "".join(self._pieces)
        if item is None:
            return
        if isinstance(item, CallItem):
            item = replace(item, arguments=text, status=status)
            yield self._event("function_call_arguments.done", arguments=text, name=item.name)
        elif isinstance(item, CustomCallItem):
            item = replace(item, input=text, status=status)
            yield self._event("custom_tool_call_input.done", input=text)
        else:
            if isinstance(item, MessageItem):
                logprobs = self._logprobs.whole()
                item = replace(item, content=[OutputText(text, logprobs)], status=status)
                yield self._event("output_text.done", content_index=0, text=text, logprobs=logprobs)
            else:
                summary = [SummaryText(text)] if self._with_summary else []
                item = replace(item, content=[ReasoningText(text)], summary=summary, status=status)
                yield from self._summary_event("text.done", text=text)
                yield from self._summary_event("part.done", part=SummaryText(text))
                yield self._event("reasoning_text.done", content_index=0, text=text)
            yield self._event("content_part.done", content_index=0, part=item.content[0])
        yield {"type": "response.output_item.done", "output_index": len(self.items), "item": item}
        self.items.append(item)
        self._open, self._pieces = None, []

    def _summary_event(self, kind: str, **fields: object) -> Iterator[WireEvent]:
        if self._with_summary:
            yield self._event(f"reasoning_summary_{kind}", summary_index=0, **fields)

    def _event(self, kind: str, **fields: object) -> WireEvent:
        assert self._open
        return {"type": f"response.{kind}", "item_id": self._open.id, "output_index": len(self.items), **fields}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
