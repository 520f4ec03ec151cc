"""Writes each kind of constraint as a grammar in llguidance's dialect of Lark."""

import json
from typing import Any

from llguidance import regex_to_lark

from asyncspec.types.constraint import CallFormat, ToolCalls
from asyncspec.types.errors import RequestError

# Allows any usual layout, because forcing one makes answers worse. It is bounded so that a reply cannot go on writing
# whitespace for ever.
DEFAULT_WHITESPACE = r" |(\r?\n){1,2}[ \t]{0,40}"


def whitespace_regex(pattern: str | None) -> str:
    r"""The pattern as a Lark regex, in which `\s` means only JSON's four whitespace characters."""
    if pattern is None:
        return DEFAULT_WHITESPACE
    return regex_to_lark(pattern, "s").replace(r"\r\f\v]", r"\r]") or "()"


def json_grammar(schema: dict[str, Any], whitespace: str, *, padded: bool) -> str:
    """`padded` allows whitespace before the value."""
    start = f"start: /{DEFAULT_WHITESPACE}/? value" if padded else "start: value"
    return f"{start}\nvalue: {_json_rule(schema, whitespace)}\n"


def regex_grammar(regex: str) -> str:
    return f"start: /{regex_to_lark(regex, 'd') or '()'}/\n"


def choice_grammar(choices: list[str]) -> str:
    if not choices:
        raise RequestError("choice needs at least one string.", "choice")
    return f"start: CHOICE\nCHOICE: {' | '.join(map(literal, choices))}\n"


def calls_grammar(calls: ToolCalls, schemas: list[dict[str, Any]], whitespace: str | None, *, padded: bool) -> str:
    """One call or more. It is complete with `marker_rules`, which depend on the vocabulary."""
    call_format = calls.call_format
    between = whitespace_regex(whitespace)
    # A template always lays out the start of a call in the same way, so that text can be forced. Without an opening
    # marker, the start is what identifies a call, so every layout must be recognised.
    fixed = whitespace is None and bool(call_format.opening)

    def head(name: str) -> str:
        parts = ["{", '"name"', ":", literal(name), ",", literal(call_format.arguments_key), ":"]
        return literal("{}{}{} {}{} {}{} ".format(*parts)) if fixed else " SPACE? ".join(map(literal, [*parts, ""]))

    opening = "opening GAP? " if call_format.opening else ""
    closing = " GAP? closing" if call_format.closing else ""
    rules = [
        f"start: {'GAP? ' * padded}call{' (GAP? call)* GAP?' * calls.parallel}",
        f'call: {opening}({" | ".join(f"tool_{n}" for n in range(len(schemas)))}) SPACE? "}}"{closing}',
        f"GAP: /{DEFAULT_WHITESPACE}/",
        f"SPACE: /{between}/",
    ]
    for n, (tool, schema) in enumerate(zip(calls.tools, schemas, strict=True)):
        rules += [f"tool_{n}: {head(tool.name)} arguments_{n}", f"arguments_{n}: {_json_rule(schema, between)}"]
    return "\n".join(rules) + "\n"


def marker_rules(call_format: CallFormat, opening_id: int | None = None, closing_id: int | None = None) -> str:
    """A marker may be spelled out, or be the special token that has its text."""
    markers = [("opening", call_format.opening, opening_id), ("closing", call_format.closing, closing_id)]
    return "".join(
        f"{rule}: {literal(text)}{'' if token is None else f' | <[{token}]>'}\n" for rule, text, token in markers
    )


def _json_rule(schema: dict[str, Any], whitespace: str) -> str:
    options = {"whitespace_pattern": whitespace, "json_allow_general_unicode_escapes": True}
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
