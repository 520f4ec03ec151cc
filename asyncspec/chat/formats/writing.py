"""Calls as a model would write them, for examples and for templates that cannot show earlier calls."""

import json
from typing import Any

from asyncspec.guides.calls.kinds import kind_of
from asyncspec.types.format import ID, INDEX, NAME, CallFormat

Call = tuple[str, Any]  # a name, and arguments: an object, or the text of a call that was cut


def written(form: CallFormat, calls: list[Call]) -> str:
    texts = []
    for index, (name, arguments) in enumerate(calls):
        head, tail = (
            text.replace(ID, f"call{index:05}").replace(INDEX, str(index)).replace(NAME, name)
            for text in (form.head, form.tail)
        )
        texts.append(head + _arguments(form, arguments) + tail)
    return form.opening + (form.separator or "").join(texts) + form.closing


def _arguments(form: CallFormat, arguments: Any) -> str:
    if isinstance(arguments, str):
        return arguments
    if not (spelling := form.parameters) or not isinstance(arguments, dict):
        return _value(form, arguments)
    return spelling.separator.join(
        spelling.before_key
        + key
        + spelling.typed.get(kind_of(value), spelling.after_key)
        + (value if spelling.after_value and isinstance(value, str) else _value(form, value))
        + spelling.after_value
        for key, value in arguments.items()
    )


def _value(form: CallFormat, value: Any) -> str:
    if quote := form.own_quote:
        if isinstance(value, str):
            return quote + value + quote
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{_value(form, value[key])}" for key in sorted(value, key=str.lower)) + "}"
        if isinstance(value, list):
            return "[" + ",".join(_value(form, item) for item in value) + "]"
    is_python = form.parameters and not form.parameters.after_value
    return str(value) if is_python and kind_of(value) in ("boolean", "null") else json.dumps(value, ensure_ascii=False)
