"""The costly, untrusted half of compiling, which runs in a worker process: from a constraint to proven grammars."""

import re
from typing import Any

from msgspec import Struct

from asyncspec.guides.budget.phrases import phrases_of
from asyncspec.guides.grammars import gbnf, lark
from asyncspec.guides.positions.index import Index, build_index, schema_regex
from asyncspec.guides.positions.matcher import new_matcher
from asyncspec.guides.positions.vocabulary import byte_vocabulary
from asyncspec.guides.schema import Prepared, prepare
from asyncspec.types.constraint import Constraint, Schema, ToolCalls
from asyncspec.types.errors import RequestError

_MAX_CAUSE_LENGTH = 400
_MAX_FORCED_BYTES = 50_000  # llguidance holds the GIL while it works them out


class Order(Struct, frozen=True):
    constraint: Constraint
    leading_space: bool  # the tokenizer starts a text with one
    outlines: tuple[list[bytes], list[int]] | None = None  # to use Outlines: the ordinary pieces, and the EOS ids


class Blueprint(Struct):
    """Everything from which a request's guide is made, quickly, as plain data."""

    value: str | None = None  # a grammar for the format
    calls: str | None = None  # a grammar for the calls, less its marker rules
    index: Index | None = None  # Outlines' for the format
    relaxed: dict[str, dict[str, Any]] = {}  # by tool name, the schema that stands in for one we cannot enforce
    phrases: list[bytes] = []  # clues for the search for an ending
    notes: list[str] = []


def draw_up(order: Order) -> Blueprint:
    constraint = order.constraint
    blueprint = Blueprint()
    padded = order.leading_space or bool(constraint.after)
    whitespace = lark.whitespace_regex(constraint.whitespace_pattern)
    if constraint.whitespace_pattern is not None:
        _check_whitespace(whitespace)

    schema = None
    if constraint.json is not None or constraint.json_object:
        prepared = _prepare({"type": "object"} if constraint.json is None else constraint.json, "json")
        schema, blueprint.notes = prepared.schema, list(prepared.notes)
        blueprint.value = _proven(lark.json_grammar(schema, whitespace, padded=padded), "The schema", "json")
    elif constraint.regex is not None:
        blueprint.value = _proven(lark.regex_grammar(constraint.regex), "The regex", "regex")
    elif constraint.choice is not None:
        blueprint.value = _proven(lark.choice_grammar(constraint.choice), "The choice", "choice")
    elif constraint.grammar is not None:
        text = constraint.grammar.removeprefix("\ufeff").replace("\r\n", "\n")
        grammar = gbnf.to_lark(text) if gbnf.is_gbnf(text) else lark.user_grammar(text)
        blueprint.value = _proven(grammar, "The grammar", "grammar")

    if constraint.calls:
        schemas = _prepare_tools(constraint.calls, blueprint)
        blueprint.calls = lark.calls_grammar(constraint.calls, schemas, constraint.whitespace_pattern, padded=padded)
        _proven(blueprint.calls + lark.marker_rules(constraint.calls.style), "A tool's schema", "tools")

    if constraint.finish_within_budget:
        blueprint.phrases = phrases_of(blueprint.value or "") + phrases_of(blueprint.calls or "")
    if order.outlines:
        try:
            blueprint.index = build_index(_outlines_regex(constraint, schema, padded), *order.outlines)
        except (ValueError, TypeError) as error:
            blueprint.notes.append(f"Served by llguidance, since Outlines cannot express this: {_cause(str(error))}.")
    return blueprint


def _prepare(schema: Schema, param: str, *, subject: str = "", relax: bool = False) -> Prepared:
    try:
        return prepare(schema, relax=relax)
    except RequestError as error:
        raise RequestError(f"{subject}{error}", param) from None


def _prepare_tools(calls: ToolCalls, blueprint: Blueprint) -> list[dict[str, Any]]:
    if not calls.tools or len({tool.name for tool in calls.tools}) < len(calls.tools):
        raise RequestError("tools needs at least one tool, and no two with the same name.", "tools")
    schemas = []
    for tool in calls.tools:
        subject = f"Tool {tool.name}: "
        prepared = _prepare(tool.parameters, "tools", subject=subject, relax=not tool.strict)
        schemas.append(prepared.schema)
        if prepared.notes and not tool.strict:
            blueprint.relaxed[tool.name] = prepared.schema
        blueprint.notes += [subject + note for note in prepared.notes]
    return schemas


def _outlines_regex(constraint: Constraint, schema: dict[str, Any] | None, padded: bool) -> str:
    if constraint.calls:
        raise ValueError("it has tool calls")
    if schema is not None:
        pattern = constraint.whitespace_pattern
        return schema_regex(schema, None if pattern is None else lark.whitespace_regex(pattern), padded=padded)
    if constraint.regex is not None:
        return constraint.regex
    if constraint.choice is not None:
        return "|".join("".join(f"\\x{{{ord(char):x}}}" for char in choice) for choice in constraint.choice)
    raise ValueError("it is a grammar")


def _proven(grammar: str, subject: str, param: str) -> str:
    """Compiles the grammar here, under the worker's limits, so that the server knows it can afford to."""
    matcher = new_matcher(grammar, byte_vocabulary())
    if matcher.is_error():
        raise RequestError(f"{subject} cannot be compiled: {_cause(matcher.get_error(), param == 'grammar')}.", param)
    if len(matcher.compute_ff_bytes()) > _MAX_FORCED_BYTES:
        raise RequestError(f"{subject} starts with more than {_MAX_FORCED_BYTES} bytes of fixed text.", param)
    matcher.compute_bitmask()
    if "NoExtension" in matcher.get_error():
        raise RequestError(f"{subject} allows no text at all.", param)
    if matcher.is_error():
        raise RequestError(f"{subject} is too complex: {_cause(matcher.get_error())}.", param)
    return grammar


def _check_whitespace(regex: str) -> None:
    param = "whitespace_pattern"
    _proven(f"start: /{regex}/\n", param, param)
    other = new_matcher(f"start: OTHER\nOTHER: /{regex}/ & /(?s:.*[^ \\t\\r\\n].*)/", byte_vocabulary())
    other.compute_bitmask()
    if not other.is_error():
        raise RequestError("whitespace_pattern may match only spaces, tabs and line ends.", param)


def _cause(message: str, located: bool = False) -> str:
    """One line of a library's message. Only in the user's own grammar does a place mean anything."""
    lines = [line.strip() for line in message.splitlines() if not re.match(r"\s*(\d*\s*\||\^|$)", line)]
    place = r"line \1, column \2: " if located else ""
    cause = re.sub(r"(?:at )?(\d+)\((\d+)\): ", place, " ".join(lines).replace("<non-verbose/>", ""))
    return cause[:_MAX_CAUSE_LENGTH].rstrip(". ")
