"""Tool calls as a grammar."""

import json

from asyncspec.guides.grammars.json_text.builder import Builder
from asyncspec.guides.grammars.json_text.rules import JsonRules
from asyncspec.guides.grammars.lark import DEFAULT_WHITESPACE, literal, whitespace_regex
from asyncspec.guides.schema import Prepared
from asyncspec.types.constraint import CallFormat, ToolCalls


def write_calls(
    calls: ToolCalls, schemas: list[Prepared], whitespace: str | None, builder: Builder, *, padded: bool
) -> None:
    """One call or more. The grammar is complete with `marker_rules`, which depend on the vocabulary."""
    call_format = calls.call_format
    between = whitespace_regex(whitespace)
    gap, space = builder.terminal(f"/{DEFAULT_WHITESPACE}/") + "?", builder.terminal(f"/{between}/") + "?"
    # A template always lays out the start of a call in the same way, so that text can be forced. Without an opening
    # marker, the start is what identifies a call, so every layout must be recognised.
    fixed = whitespace is None and bool(call_format.opening)

    def tool(name: str, schema: Prepared) -> str:
        parts = ["{", '"name"', ":", json.dumps(name, ensure_ascii=False), ",", f'"{call_format.arguments_key}"', ":"]
        head = literal("{}{}{} {}{} {}{} ".format(*parts)) if fixed else f" {space} ".join(map(literal, [*parts, ""]))
        return f"{head} {JsonRules(schema, between, builder, embedded=True).start}"

    tools = " | ".join(tool(offered.name, schema) for offered, schema in zip(calls.tools, schemas, strict=True))
    opening = f"opening {gap} " if call_format.opening else ""
    closing = f" {gap} closing" if call_format.closing else ""
    builder.define("call", f'{opening}({tools}) {space} "}}"{closing}')
    builder.define("start", f"{f'{gap} ' * padded}call{f' ({gap} call)* {gap}' * calls.parallel}")


def marker_rules(call_format: CallFormat, opening_id: int | None = None, closing_id: int | None = None) -> str:
    """A marker may be spelled out, or be the special token that has its text."""
    markers = [("opening", call_format.opening, opening_id), ("closing", call_format.closing, closing_id)]
    return "".join(
        f"{rule}: {literal(text)}{'' if token is None else f' | <[{token}]>'}\n" for rule, text, token in markers
    )
