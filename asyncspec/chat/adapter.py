"""Fits a conversation to one template. What the template can show is left to it; the rest becomes plain text."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any

from asyncspec.chat import instructions
from asyncspec.chat.formats.finding import Evidence, find_format
from asyncspec.chat.formats.learning import learn, reads_back
from asyncspec.chat.formats.reasoning import markers_in
from asyncspec.chat.formats.response_template import reasoning_markers
from asyncspec.chat.formats.writing import written
from asyncspec.chat.habits import Habits, Tools
from asyncspec.chat.system import render_with_system
from asyncspec.chat.template import Template, TemplateMessage
from asyncspec.types.constraint import Constraint
from asyncspec.types.errors import RequestError
from asyncspec.types.format import Markers


class TemplateAdapter:
    def __init__(
        self, template: Template, stops: list[str], format_name: str | None = None, response_template: Any = None
    ) -> None:
        """`stops` are the texts of the EOS tokens."""
        self._template = template
        self.habits = habits = Habits(template)
        self.markers = markers_in(template.source + habits.other_replies) or reasoning_markers(response_template)
        markers = self.markers or Markers()
        self.own_reply = partial(habits.reply, markers=markers, stops=stops)
        other_replies = " ".join([habits.other_replies, markers.opening, markers.closing, *markers.silent])
        learnt = learn(self.own_reply, other_replies) if habits.shows_calls else None
        self.calls = find_format(
            Evidence(format_name, learnt, habits.shows_tools, habits.shows_calls, template.source, response_template)
        )
        self._own_calls = self.calls.formats[0] == learnt
        self._own_results = (
            habits.shows_results if self._own_calls else habits.shows_tools and habits.shows_results_after_text
        )
        self._explains_calls = not habits.shows_tools or not self.calls.origin or bool(learnt and not self._own_calls)
        self._role_for_format = "user" if habits.drops_with_system(self.calls.formats[0].marker) else "system"

    @property
    def warning(self) -> str | None:
        if not self.habits.shows_tools:
            return "The chat template knows no tools, so requests with tools get a built-in prompt."
        if not self.calls.origin:
            return (
                "The chat template shows tools, but its format of calls is not known, so the model is asked for "
                "plain JSON. --tool-call-parser names a format."
            )
        if self._own_calls and not reads_back(self.calls.formats[0], self.own_reply, "'\"\\\n"):
            return "The chat template does not escape strings in earlier calls, so the model may misread them."
        if (
            self._own_calls
            and not self.calls.formats[0].marker
            and (lead := self.habits.before_answer(self.markers or Markers()))
        ):
            return f"The chat template starts answers with {lead!r}, which stays in the content."
        return None

    def reads(self, variable: str) -> bool:
        return variable in self._template.variables

    def render(
        self,
        messages: list[TemplateMessage],
        tools: Tools,
        variables: dict[str, Any],
        *,
        answer: Constraint | None = None,
        must_call: bool = False,
        verbosity: str | None = None,
        prompting: bool = True,
        continuing: bool = False,
    ) -> str:
        """`answer` is what the reply must be unless it calls. Raises RequestError."""
        answer = answer if tools and not must_call else None

        def render(arranged: list[TemplateMessage]) -> str:
            arranged, shown = self.habits.with_tools(arranged, tools)
            given = shown.pop("tools", None)
            if continuing:
                return self._template.render_open(arranged, given, variables | shown)
            return self._template.render(arranged, given, variables | shown, add_generation_prompt=prompting)

        def attempt(*, own_calls: bool, own_results: bool) -> str:
            fitted = self._history(messages, own_calls=own_calls)
            if not own_results:
                fitted = _with_results_as_text(fitted, instructions.after_results(answer))
            if tools and self._explains_calls:
                listing = [] if self.habits.shows_tools else [instructions.tool_list(tools)]
                how = instructions.how_to_call(self.calls.formats[0], answer, must_call=must_call)
                fitted = _told(fitted, "\n\n".join([*listing, how]), "system")
            if answer and self._own_results:
                fitted = _told(fitted, instructions.how_to_answer(answer), self._role_for_format)
            if verbosity in instructions.VERBOSITY:
                fitted = _told(fitted, instructions.VERBOSITY[verbosity], self._role_for_format)
            return render_with_system(fitted, render)

        try:
            return attempt(own_calls=self._own_calls, own_results=self._own_results)
        except RequestError:
            # Agents bring calls that were cut or never answered, and results whose calls they have trimmed away.
            if any("tool_calls" in message or message["role"] == "tool" for message in messages):
                with suppress(RequestError):
                    return attempt(own_calls=False, own_results=False)
            raise

    def _history(self, messages: list[TemplateMessage], *, own_calls: bool) -> list[TemplateMessage]:
        if not own_calls:
            messages = [self._with_calls_as_text(message) for message in messages]
        messages = [self._with_reasoning(message) for message in messages]
        return self.habits.as_taken(messages if self.habits.shows_parallel_calls else _one_by_one(messages))

    def _with_reasoning(self, message: TemplateMessage) -> TemplateMessage:
        parts = [message.get("reasoning_content")]
        if self.habits.misplaces_text_before_calls and "tool_calls" in message:
            message, parts = message | {"content": ""}, [*parts, message["content"]]
        reasoning = "\n\n".join(filter(None, parts))
        return (
            message | dict.fromkeys(["reasoning_content", self.habits.reasoning_key], reasoning)
            if reasoning
            else message
        )

    def _with_calls_as_text(self, message: TemplateMessage) -> TemplateMessage:
        plain = dict(message)
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in plain.pop("tool_calls", [])]
        lines = [message["content"], written(self.calls.formats[0], calls) if calls else ""]
        return plain | {"content": "\n".join(filter(None, lines))}


def _told(messages: list[TemplateMessage], text: str, role: str) -> list[TemplateMessage]:
    """Adds to the first message of this role, which later turns leave as it is, and so in the prefix cache."""
    roles = [message["role"] for message in (messages[:1] if role == "system" else messages)]
    if role not in roles:
        return [{"role": "system", "content": text}, *messages]
    at = roles.index(role)
    return [*messages[:at], messages[at] | {"content": f"{messages[at]['content']}\n\n{text}"}, *messages[at + 1 :]]


def _one_by_one(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """For a template that shows one call in a message. Each is followed by its result."""

    def split(message: TemplateMessage, results: list[TemplateMessage]) -> Iterator[TemplateMessage]:
        for number, call in enumerate(message["tool_calls"]):
            yield (message if number == 0 else {"role": "assistant", "content": ""}) | {"tool_calls": [call]}
            at = next((at for at, result in enumerate(results) if result.get("tool_call_id", "") == call["id"]), None)
            yield from [] if at is None else [results.pop(at)]
        yield from results

    arranged: list[TemplateMessage] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results and arranged and len(arranged[-1].get("tool_calls", [])) > 1:
            arranged += split(arranged.pop(), list(run))
        else:
            arranged += run
    return [one for message in arranged for one in (split(message, []) if "tool_calls" in message else [message])]


def _with_results_as_text(messages: list[TemplateMessage], reminder: str) -> list[TemplateMessage]:
    """Each run of results becomes one user message, so that roles alternate."""
    plain: list[TemplateMessage] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = "".join(f"Result: {message['content']}\n" for message in run)
            plain.append({"role": "user", "content": f"{results}\n{reminder}"})
        else:
            others = list(run)
            if plain and others[0]["role"] == "user":
                plain[-1]["content"] += f"\n\n{others.pop(0)['content']}"
            plain += others
    return plain
