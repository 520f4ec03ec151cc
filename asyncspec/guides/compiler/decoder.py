"""Reads a JSON value of any depth."""

import json
import re
from typing import Any, NoReturn

_SPACE = re.compile(r"[ \t\n\r]*")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant)


def decode_start(text: str) -> tuple[Any, int]:
    """The value at the start of the text, and where it ends. Raises ValueError."""
    try:
        return _DECODER.raw_decode(text)
    except RecursionError:
        return _decode_deep(text)


def _decode_deep(text: str) -> tuple[Any, int]:
    """Follows the brackets with a stack, and leaves all else to Python's decoder."""
    outside: list[Any] = []
    stack: list[Any] = [outside]
    at = 0
    while True:
        container, key = stack[-1], None
        if isinstance(container, dict):
            _expect(text, at, '"')
            key, at = _DECODER.raw_decode(text, at)
            at = _skip(text, _expect(text, _skip(text, at), ":"))
        opens = text.startswith(("[", "{"), at)
        value, at = ([] if text[at] == "[" else {}, at + 1) if opens else _DECODER.raw_decode(text, at)
        if key is None:
            container.append(value)
        else:
            container[key] = value
        if opens:
            stack.append(value)
        while len(stack) > 1 and text.startswith("]" if isinstance(stack[-1], list) else "}", at := _skip(text, at)):
            stack.pop()
            opens, at = False, at + 1
        if len(stack) == 1:
            return outside[0], at
        if not opens:
            at = _skip(text, _expect(text, at, ","))


def _skip(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at


def _expect(text: str, at: int, char: str) -> int:
    if not text.startswith(char, at):
        raise json.JSONDecodeError(f"Expecting {char!r}", text, at)
    return at + 1
