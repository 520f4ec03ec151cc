"""Learns a format of calls from a template's own rendering of sample calls, and proves it by reading one back."""

import json
import re
from collections.abc import Callable, Sequence
from itertools import takewhile

from msgspec.structs import replace

from asyncspec.chat.formats.writing import Call
from asyncspec.guides.calls.reader import PLACEHOLDER, read_calls
from asyncspec.types.constraint import Tool, ToolCalls
from asyncspec.types.format import INDEX, NAME, CallFormat, Markers, Parameters

Render = Callable[[list[Call]], str]  # to the reply that makes these calls, with ID for each id; "" if it cannot

TOOL = "sample_tool"
_KEY, _LATER_KEY, _TEXT, _NUMBER = "first_key", "later_key", "sample_text", 4321
_SCHEMA = {"type": "object", "properties": {_KEY: {"type": "string"}}}
_ARGUMENTS = "\0"
_TAG = r"<[^<>\s]*>|\[/?[A-Z_]+\]"
_PIECE = re.compile(rf"{_TAG}|\$?\w+|.", re.DOTALL)
# A value of each type, and a regex for how it starts in any spelling.
_OTHER_VALUES = {
    "number": (_NUMBER, str(_NUMBER)),
    "boolean": (True, "[tT]rue"),
    "null": (None, "(null|None)"),
    "array": ([_NUMBER], r"\[.*\]"),
    "object": ({_TEXT: _NUMBER}, r"\{.*\}"),
}


def shared_start(one: str, other: str) -> str:
    """The longest text that both start with, and that cuts no tag or word."""
    return "".join(_shared(_PIECE.findall(one), _PIECE.findall(other)))


def shared_end(one: str, other: str) -> str:
    return "".join(_shared(_PIECE.findall(one)[::-1], _PIECE.findall(other)[::-1])[::-1])


def _shared(one: list[str], other: list[str]) -> list[str]:
    return [piece for piece, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def learn(render: Render, other_replies: str) -> CallFormat | None:
    """`other_replies` has all that a model may write around an answer or its reasoning."""

    def sample(*arguments: object) -> str:
        text = render([(TOOL, each) for each in arguments]).replace(TOOL, NAME)
        return re.sub(r"\b[0-2]\b", INDEX, text)

    try:
        spelled, regex = _spelling(sample)
        one = {_KEY: _NUMBER}
        form = _around(spelled, *(re.sub(regex, _ARGUMENTS, text) for text in (sample(one), sample(one, one))))
    except ValueError:  # a sample has not the parts that were looked for
        return None
    in_reverse = sample({_LATER_KEY: _NUMBER, _KEY: _NUMBER})
    sorts_keys = in_reverse.find(_KEY) < in_reverse.find(_LATER_KEY)
    form = replace(form, marker=_marker(form, other_replies), sorts_keys=sorts_keys)
    return form if NAME in form.head and reads_back(form, render, "12 < 13, é") else None


def _spelling(sample: Callable[..., str]) -> tuple[CallFormat, str]:
    """How arguments are spelt, and a regex for those of a call with one number."""
    before, after_key, between, _, after = _cut(sample({_KEY: _NUMBER, _LATER_KEY: _NUMBER}), _NUMBER)
    _, before_text, _, _, after_text = _cut(sample({_KEY: _TEXT, _LATER_KEY: _TEXT}), _TEXT)
    quote = after_text.removesuffix(after)
    if re.search(r'\{\s*"?$', before):
        quotes = (quote,) if len(quote) > 1 else ('"',)
        return CallFormat(head="", quotes=quotes), rf'\{{\s*"?{_KEY}"?\s*:\s*{_NUMBER}\s*\}}'

    after_value = shared_start(between, after).rstrip()
    between = between.removeprefix(after_value)
    before_key = shared_end(before, between).lstrip()
    typed = {}
    for kind, (value, regex) in _OTHER_VALUES.items():
        found = re.search(f"{_KEY}(.*?){regex}{re.escape(after_value)}", sample({_KEY: value}), re.DOTALL)
        typed[kind] = found[1] if found else after_key
    before_text = before_text.removesuffix(quote)
    typed = {} if after_key == before_text else typed
    parameters = Parameters(before_key, before_text, after_value, between.removesuffix(before_key), typed)
    is_python = quote or f"'{_TEXT}'" in sample({_KEY: [_TEXT]})
    form = CallFormat(head="", parameters=parameters, quotes=('"', "'") if is_python else ('"',))
    return form, re.escape(f"{before_key}{_KEY}{after_key}{_NUMBER}{after_value}")


def _cut(text: str, value: object) -> Sequence[str]:
    """The texts around two keys and their values."""
    found = re.fullmatch(f"(.*){_KEY}(.*?){value}(.*){_LATER_KEY}(.*?){value}(.*)", text, re.DOTALL)
    if not found:
        raise ValueError
    return found.groups()


def _around(spelled: CallFormat, one_call: str, two_calls: str) -> CallFormat:
    before, after = one_call.split(_ARGUMENTS)
    if two_calls.count(_ARGUMENTS) != 2:
        is_bare = not re.search(_TAG, before)
        return replace(spelled, head=before, tail=after, separator="\n" if is_bare else None)
    between = two_calls.split(_ARGUMENTS)[1]
    tail = shared_start(between, after).rstrip()
    head = shared_end(before, between.removeprefix(tail)).lstrip()
    separator = between.removeprefix(tail).removesuffix(head)
    opening, closing = before.removesuffix(head), after.removeprefix(tail)
    return replace(spelled, opening=opening, head=head, tail=tail, separator=separator, closing=closing)


def _marker(form: CallFormat, other_replies: str) -> str:
    """The least of the text before the first name that no other reply has."""
    fixed = PLACEHOLDER.split(form.opening or form.head)[0].rstrip()
    for tag in re.finditer(_TAG, fixed):
        if fixed[: tag.end()] not in other_replies:
            return fixed[: tag.end()]
    return fixed if len(fixed) > 8 and not fixed.startswith(("{", "[")) else ""


def reads_back(form: CallFormat, render: Render, text: str) -> bool:
    """Whether the template's own rendering of calls, with this text among their arguments, is read as those calls."""
    arguments = {_KEY: text, _LATER_KEY: {"list": [1.5, "a b", True]}, "off": False}
    calls: list[Call] = [(TOOL, arguments)]
    if render([*calls, (TOOL, {})]).count(TOOL) > render(calls).count(TOOL):
        calls.append((TOOL, {}))
    found = read_calls(PLACEHOLDER.sub("0", render(calls)), ToolCalls([Tool(TOOL, _SCHEMA)], [form]), Markers())
    try:
        return [(name, json.loads(arguments)) for name, arguments in found or ()] == calls
    except ValueError:
        return False
