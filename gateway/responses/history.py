"""The conversation so far: a previous response's, and then the items of the input."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from asyncspec.chat import messages as chat
from asyncspec.types.constraint import INPUT
from asyncspec.types.errors import RequestError
from gateway.responses.tools import ResponseTool, full_name

ItemType = Literal[
    "message",
    "reasoning",
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
    "additional_tools",
    "item_reference",
]


class InputItem(Struct):
    """One struct for every kind of item, because a message or a reference need not say its type."""

    type: ItemType | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[chat.Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: str | list[chat.Part] | None = None
    tools: list[ResponseTool] | None = None

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or bool(self.id and not (self.type or self.role or self.content))

    def as_message(self) -> chat.Message:
        if self.type in ("function_call_output", "custom_tool_call_output"):
            return chat.Message("tool", self.output, tool_call_id=self.call_id)
        if self.type == "reasoning":
            return chat.Message("assistant", reasoning_content=chat.text_of(self.content))
        if self.type in ("function_call", "custom_tool_call"):
            if not self.name:
                raise RequestError(f"A {self.type} in input needs a name.", "input")
            arguments = self.arguments if self.type == "function_call" else {INPUT: self.input or ""}
            function = chat.FunctionCall(full_name(self.namespace, self.name), arguments)
            return chat.Message("assistant", tool_calls=[chat.ToolCall(id=self.call_id, function=function)])
        if not self.role:
            raise RequestError("A message in input needs a role.", "input")
        return chat.Message(self.role, self.content)


class History(Struct, frozen=True):
    messages: list[chat.Message] = []  # without the instructions
    tools: list[ResponseTool] = []  # those of additional_tools items

    def then(self, items: list[InputItem]) -> "History":
        """Here reasoning, text and calls are separate items. A template expects them as one assistant message."""
        messages: list[chat.Message] = []
        tools = list(self.tools)
        for item in items:
            if item.type == "additional_tools":
                tools += item.tools or []
                continue
            message = item.as_message()
            if messages and _same_message(messages[-1], message):
                message = _joined(messages.pop(), message)
            messages.append(message)
        return History(self.messages + messages, tools)


def _same_message(first: chat.Message, second: chat.Message) -> bool:
    both_speak = first.content and second.content
    return first.role == second.role == "assistant" and not both_speak and not second.reasoning_content


def _joined(first: chat.Message, second: chat.Message) -> chat.Message:
    calls = first.tool_calls or []
    calls += second.tool_calls or []  # in place, so that a long run of calls takes linear time
    return replace(first, content=first.content or second.content, tool_calls=calls)
