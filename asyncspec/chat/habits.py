"""What a template understands, learnt by rendering sample conversations, so that no list of models is kept."""

import hashlib
import json
from collections import deque
from collections.abc import Callable
from itertools import count, product
from typing import Any

from asyncspec.chat.formats.learning import TOOL, shared_end, shared_start
from asyncspec.chat.formats.writing import Call
from asyncspec.chat.messages import Function, FunctionCall, Message, ToolCall
from asyncspec.chat.template import Template, TemplateMessage
from asyncspec.types.errors import RequestError
from asyncspec.types.format import ID, Markers

Tools = list[dict[str, Any]]
IdStyle = Callable[[str, str, int], str]  # from the client's id, the tool's name, and the call's number

_QUESTION, _ANSWER, _RESULT, _DESCRIPTION = "Sample question.", "Sample answer.", "Sample result.", "A sample tool."
_PARAMETERS = {"type": "object", "properties": {"first_key": {"type": "string", "description": "A sample key."}}}
_TOOLS = [Function(TOOL, _DESCRIPTION, _PARAMETERS | {"required": ["first_key"]}).for_template()]
_USER = Message("user", _QUESTION).for_template()
_SAID = Message("assistant", _ANSWER).for_template()
_CALL: Call = TOOL, {"first_key": "sample_text"}
_IN_SYSTEM_MESSAGE = "system"
_TOOL_VARIABLES = ("tools", "xml_tools", "available_tools", _IN_SYSTEM_MESSAGE)
_ID_STYLES: tuple[IdStyle, ...] = (
    lambda given, name, number: given,
    lambda given, name, number: given if len(given) == 9 else hashlib.sha256(given.encode()).hexdigest()[:9],  # Mistral
    lambda given, name, number: f"functions.{name}:{number}",  # Kimi, whose templates show the id for the name
)


class Habits:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._tools_variable: str | None = None
        self._ids, self._arguments_as_text = _ID_STYLES[0], False
        self._needs_reasoning = False  # in every message of the assistant's, if only an empty one
        self.shows_tools = any(self._shows_tools(variable) for variable in _TOOL_VARIABLES)
        if not self.shows_tools:
            self._tools_variable = None
        self._needs_reasoning = not self._sample(_SAID) and bool(self._sample(_SAID | {"reasoning_content": ""}))
        self.shows_calls = any(self._shows_calls(*way) for way in product(_ID_STYLES, (False, True)))
        if not self.shows_calls:
            self._ids, self._arguments_as_text = _ID_STYLES[0], False
        self.shows_parallel_calls = self._sample(_calling([_CALL] * 2)).count("sample_text") == 2

        result = {"role": "tool", "content": _RESULT, "tool_call_id": _id(0)}
        self.shows_results = _RESULT in self._sample(_calling([_CALL]), result)
        self.shows_results_after_text = _RESULT in self._sample(_SAID, result)

        calling = _calling([_CALL]) | {"content": _ANSWER}
        keys = ("reasoning_content", "reasoning", "thinking")
        shown = (
            key for key in keys for one in (_SAID, _calling([_CALL])) if _RESULT in self._sample(one | {key: _RESULT})
        )
        self.reasoning_key = next(shown, keys[0])
        after_result = self._sample(calling, result).partition(_RESULT)[2]
        is_refused = bool(self._sample(calling)) and not self._sample(calling | {self.reasoning_key: _RESULT})
        self.misplaces_text_before_calls = is_refused or _ANSWER in after_result
        ends = [self._sample(prompting=True, enable_thinking=wanted) for wanted in (True, False)]
        self.prompt_without_reasoning = ends[1].rstrip()
        self.other_replies = self._sample(_SAID) + self._sample(_SAID | {self.reasoning_key: _RESULT}) + "".join(ends)

    def with_tools(self, messages: list[TemplateMessage], tools: Tools) -> tuple[list[TemplateMessage], dict[str, Any]]:
        """The messages and the variables that show the tools."""
        if not tools or not self._tools_variable:
            return messages, {}
        if self._tools_variable != _IN_SYSTEM_MESSAGE:
            return messages, {self._tools_variable: tools}
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": "You are a helpful assistant."}, *messages]
        listing = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
        return [messages[0] | {"tools": listing}, *messages[1:]], {}

    def as_taken(self, messages: list[TemplateMessage]) -> list[TemplateMessage]:
        """With ids, arguments and reasoning in the form that the template takes."""
        ids, numbers, respelled = dict[str, str](), count(), []
        unanswered = deque[str]()  # the ids that were made up, for results that name no call
        for message in messages:
            calls = []
            for call in message.get("tool_calls", []):
                function, number = call["function"], next(numbers)
                ids[call["id"]] = self._ids(call["id"] or f"call{number:05}", function["name"], number)
                unanswered += [] if call["id"] else [ids[""]]
                if self._arguments_as_text and not isinstance(function["arguments"], str):
                    function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
                calls.append(call | {"id": ids[call["id"]], "function": function})
            answered = ids.get(message["tool_call_id"]) if "tool_call_id" in message else None
            if message["role"] == "tool" and "tool_call_id" not in message and unanswered:
                answered = unanswered.popleft()
            changes = {"tool_calls": calls, "tool_call_id": answered}
            empty = {"reasoning_content": ""} if self._needs_reasoning and message["role"] == "assistant" else {}
            respelled.append(empty | message | {key: value for key, value in changes.items() if value})
        return respelled

    def reply(self, calls: list[Call], markers: Markers, stops: list[str]) -> str:
        """The template's reply that makes one call or two, with ID for each id, up to any of the `stops`."""
        text = self._sample(_calling(calls))
        before, _, after = self._sample(_SAID).partition(_ANSWER)
        for number, (name, _) in enumerate(calls):
            if name not in (shown := self._ids(_id(number), name, number)):
                text = text.replace(shown, ID)
        text = self._after_prompt(text, markers, before.rstrip().removesuffix(markers.answer))
        ends = [text.index(stop) for stop in stops if stop in text]
        return (text[: min(ends)] if ends else text.removesuffix(shared_end(text, after))).rstrip()

    def drops_with_system(self, text: str) -> bool:
        """Whether the template has this text only in the system message that it uses for want of the client's."""
        system = {"role": "system", "content": _ANSWER}
        return text in self._render([_USER], True, {}) and text not in self._render([system, _USER], True, {})

    def before_answer(self, markers: Markers) -> str:
        """What the template has a model write before an answer, beside the markers."""
        return self._after_prompt(self._sample(_SAID).partition(_ANSWER)[0], markers)

    def _after_prompt(self, text: str, markers: Markers, *other_starts: str) -> str:
        starts = self._sample(prompting=True), *other_starts
        text = text[max(len(shared_start(text, start)) for start in starts) :].lstrip()
        leading = [marker for marker in (markers.opening, markers.closing, *markers.silent) if marker]
        while marker := next(filter(text.startswith, leading), None):
            text = text.removeprefix(marker).lstrip()
        return text

    def _shows_tools(self, variable: str) -> bool:
        self._tools_variable = variable
        return _DESCRIPTION in self._render([_USER], True, {})

    def _shows_calls(self, ids: IdStyle, arguments_as_text: bool) -> bool:
        self._ids, self._arguments_as_text = ids, arguments_as_text
        text = self._sample(_calling([_CALL]))
        return TOOL in text and "sample_text" in text and str(_CALL[1]) not in text

    def _sample(self, *messages: TemplateMessage, prompting: bool = False, **variables: Any) -> str:
        """What follows the user's question."""
        return self._render([_USER, *messages], prompting, variables).rpartition(_QUESTION)[2]

    def _render(self, messages: list[TemplateMessage], prompting: bool, variables: dict[str, Any]) -> str:
        messages, shown = self.with_tools(self.as_taken(messages), _TOOLS)
        try:
            return self._template.render(
                messages, shown.pop("tools", None), shown | variables, add_generation_prompt=prompting
            )
        except RequestError:
            return ""


def _calling(calls: list[Call]) -> TemplateMessage:
    tool_calls = [ToolCall(id=_id(number), function=FunctionCall(*call)) for number, call in enumerate(calls)]
    return Message("assistant", tool_calls=tool_calls).for_template()


def _id(number: int) -> str:
    return f"call_{'ab'[number] * 24}"
