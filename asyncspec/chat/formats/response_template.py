"""What a model's `response_template`, which tells transformers how to parse its replies, says of their format."""

from typing import Any

from asyncspec.chat.formats.known import KNOWN
from asyncspec.chat.formats.writing import written
from asyncspec.types.format import CallFormat, Markers, json_calls

_CALLS = [("sample_tool", {"first_key": "sample text"}), ("other_tool", {"later_key": "more text"})]


def reasoning_markers(template: Any) -> Markers | None:
    found = (_literals(template, field) for field in ("reasoning_content", "reasoning", "thinking"))
    return next((Markers(opening.strip(), closing.strip()) for opening, closing in found if opening and closing), None)


def call_format(template: Any) -> CallFormat | None:
    """A response template cannot write, so this looks for a format whose calls it reads."""
    from transformers.utils.chat_parsing import parse_response  # slow to import, and seldom needed

    opening, closing = _literals(template, "tool_calls")
    own = [
        json_calls(opening, closing, key, listed=listed)
        for key in ("arguments", "parameters")
        for listed in (False, True)
    ]
    for form in [known.formats[0] for known in KNOWN] + own * bool(opening):
        calls = _CALLS[: 1 if form.separator is None else 2]
        try:
            message = parse_response(written(form, calls), template, prefix="")
            functions = [call.get("function", call) for call in message["tool_calls"]]
            if [(function["name"], function["arguments"]) for function in functions] == calls:
                return form
        except (ValueError, LookupError, TypeError, AttributeError):  # it is not this format
            continue
    return None


def _literals(template: Any, name: str) -> tuple[str, str]:
    """The texts that open and close a field, where they are not patterns."""
    try:
        field = template["fields"][name]
        texts = (field.get("open", ""), field.get("close", ""))
        opening, closing = (text if isinstance(text, str) else str(text[0]) for text in texts)
    except (LookupError, TypeError, AttributeError):
        return "", ""
    return opening, closing
