"""The formats of tool calls. A template that knows none is told of tools and earlier calls in plain messages."""

import json
import re
from itertools import groupby
from typing import Any

from asyncspec.chat.messages import Function, FunctionCall, Message, ToolCall
from asyncspec.chat.template import Template, TemplateMessage
from asyncspec.types.constraint import CallFormat
from asyncspec.types.errors import RequestError

TAGGED = CallFormat("<tool_call>", "</tool_call>", "arguments")  # Hermes, Qwen and others
LLAMA_JSON = CallFormat("", "", "parameters")
BUILT_IN = CallFormat("", "", "arguments")
_TEMPLATE_FORMATS = (TAGGED, LLAMA_JSON)  # those that a template may use itself

# The wording matters to a small model. Without the examples it seldom chooses to call; with examples as earlier turns
# it calls for everything; and without the line after the results it repeats its call.
_EXAMPLES = """Examples, with other functions:
User: Does the library have Dracula?
Assistant: {"name": "find_book", "arguments": {"title": "Dracula"}}
User: How far is Rome from Milan?
Assistant: {"name": "get_distance", "arguments": {"start": "Rome", "end": "Milan"}}"""
_HOW_TO_CALL = (
    'To call a function, reply with only this JSON: {"name": "<function name>", "arguments": {<its arguments>}}'
)
_AFTER_RESULTS = "Answer me in plain words, unless you need another function."


class TemplateAdapter:
    """Learns what a template understands by rendering sample conversations, so no list of models is kept."""

    def __init__(self, template: Template) -> None:
        self.template = template
        self.call_format = _find_format(template)
        system = [{"role": "system", "content": "sample rules"}, {"role": "user", "content": "Hello."}]
        self._has_system_role = "sample rules" in _try_render(template, system)

    def translate(
        self, messages: list[TemplateMessage], functions: list[Function], *, must_call: bool
    ) -> tuple[list[TemplateMessage], list[dict[str, Any]]]:
        """The messages and tools to give the template."""
        tools = [function.for_template() for function in functions]
        if self.call_format == LLAMA_JSON:
            return [single for message in messages for single in _one_call_each(message)], tools
        if self.call_format != BUILT_IN:
            return messages, tools
        messages = _as_plain_messages(messages)
        return self._with_instructions(messages, _instructions(tools, must_call)) if tools else messages, []

    def _with_instructions(self, messages: list[TemplateMessage], text: str) -> list[TemplateMessage]:
        first, *rest = messages
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
        if self._has_system_role:
            return [{"role": "system", "content": text}, *messages]
        return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]


def _instructions(tools: list[dict[str, Any]], must_call: bool) -> str:
    """A model that must call needs no examples, and might copy from them."""
    listing = "\n".join(["You can call these functions:", *(_json(tool["function"]) for tool in tools)])
    return "\n\n".join([listing, _HOW_TO_CALL] if must_call else [listing, _EXAMPLES, _HOW_TO_CALL])


def _find_format(template: Template) -> CallFormat:
    function = Function("sample", "A sample tool.")
    call = ToolCall(id="123456789", function=FunctionCall("sample", {"key": "value"}))
    messages = [Message("user", "Hello."), Message("assistant", tool_calls=[call])]
    text = _try_render(template, [message.for_template() for message in messages], [function.for_template()])
    if "A sample tool." in text:
        squeezed = re.sub(r"\s", "", text)
        for call_format in _TEMPLATE_FORMATS:
            if f'{call_format.opening}{{"name":"sample","{call_format.arguments_key}":{{"key":"value"}}}}' in squeezed:
                return call_format
    return BUILT_IN


def _try_render(template: Template, messages: list[TemplateMessage], tools: list[dict[str, Any]] | None = None) -> str:
    try:
        return template.render(messages, tools, add_generation_prompt=False)
    except RequestError:
        return ""


def _one_call_each(message: TemplateMessage) -> list[TemplateMessage]:
    """Llama 3's template refuses a message with two calls."""
    return [message | {"tool_calls": [call]} for call in message.get("tool_calls", [])] or [message]


def _as_plain_messages(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Calls become the assistant's text, and each run of results one user message, so that roles alternate."""
    plain: list[TemplateMessage] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = "".join(f"Result: {message['content']}\n" for message in run)
            plain.append({"role": "user", "content": f"{results}\n{_AFTER_RESULTS}"})
        else:
            others = [_with_calls_as_text(message) for message in run]
            if plain and others[0]["role"] == "user":
                plain[-1]["content"] += f"\n\n{others.pop(0)['content']}"
            plain += others
    return plain


def _with_calls_as_text(message: TemplateMessage) -> TemplateMessage:
    plain = dict(message)
    lines = [message["content"], *(_json(call["function"]) for call in plain.pop("tool_calls", []))]
    return plain | {"content": "\n".join(filter(None, lines))}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
