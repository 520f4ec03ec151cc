"""What a model is told about calls and answers where its template does not tell it."""

import json
from typing import Any

from asyncspec.chat.formats.known import BUILT_IN
from asyncspec.chat.formats.writing import written
from asyncspec.chat.messages import TextFunction
from asyncspec.types.constraint import INPUT, TEXT_PARAMETERS, Constraint, InputGrammar
from asyncspec.types.format import CallFormat

# The wording matters to a small model. Without the examples it seldom chooses to call; with examples as earlier turns
# it calls for everything; and without the line after the results it repeats its call. Where the answer is JSON, it
# repeats the call unless an example has such an answer, and that line shows the keys and mentions no function.
_EXAMPLES = {
    "Does the library have Dracula?": ("find_book", {"title": "Dracula"}),
    "How far is Rome from Milan?": ("get_distance", {"start": "Rome", "end": "Milan"}),
}
_ANSWER_EXAMPLE = (
    'User: Result: 573 km\n\nNow answer me in this format: {"kilometres": ...}\nAssistant: {"kilometres": 573}'
)
VERBOSITY = {
    "low": "Keep your answers short: give only what was asked for.",
    "high": "Give long and thorough answers, with details and explanations.",
}


def tool_list(tools: list[dict[str, Any]]) -> str:
    return "\n".join(["You can call these functions:", *(_json(tool["function"]) for tool in tools)])


def text_function(name: str, description: str, grammar: InputGrammar | None) -> TextFunction:
    """The grammar goes in the tool's own description, since not every template shows that of a parameter."""
    how = f"Give the whole text as the string `{INPUT}`."
    if grammar:
        rule = "follow this Lark grammar" if grammar.syntax == "lark" else "match this regular expression"
        how += f" It must {rule}:\n{grammar.definition}"
    return TextFunction(name, f"{description}\n\n{how}".lstrip(), TEXT_PARAMETERS, grammar=grammar)


def how_to_call(form: CallFormat, answer: Constraint | None, *, must_call: bool) -> str:
    """A model that must call needs no examples, and might copy from them."""
    arguments = "{<its arguments>}" if form.is_json else {"argument_name": "its value"}
    pattern = written(form, [("<function name>", arguments)])
    rule = f"To call a function, reply with only this{' JSON' * (form == BUILT_IN)}: {pattern}"
    examples = [f"User: {question}\nAssistant: {written(form, [call])}" for question, call in _EXAMPLES.items()]
    examples += [_ANSWER_EXAMPLE] if answer and (answer.json is not None or answer.json_object) else []
    return rule if must_call else "\n".join(["Examples, with other functions:", *examples, "", rule])


def how_to_answer(answer: Constraint) -> str:
    """Otherwise a model that means to answer in words finds them forbidden, and makes its last call again."""
    return f"When you have what you need, call no more functions, and answer with only {_describe(answer)}"


def after_results(answer: Constraint | None) -> str:
    if answer is None:
        return "Answer me in plain words, unless you need another function."
    keys = answer.json.get("properties") if isinstance(answer.json, dict) else None
    if keys and isinstance(keys, dict):
        return f"Now answer me in this format: {{{', '.join(f'{_json(key)}: ...' for key in keys)}}}"
    return f"Now answer me with only {_describe(answer)}"


def _describe(answer: Constraint) -> str:
    if answer.json is not None:
        return f"JSON that follows this schema: {_json(answer.json)}"
    if answer.choice is not None:
        return f"one of these: {', '.join(answer.choice)}"
    if answer.regex is not None:
        return f"text that matches this regular expression: {answer.regex}"
    if answer.json_object:
        return "a JSON object."
    return f"text that follows this grammar:\n{answer.grammar or _json(answer.structural_tag)}"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
