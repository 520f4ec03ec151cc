"""Turns a constraint into grammars that are known to compile.

This is the costly half of compiling, and its input is untrusted, so it runs in the sandbox.
"""

import re
from dataclasses import replace
from typing import Any

from msgspec import Struct

from asyncspec.guides.budget.samples import input_samples, pattern_samples, string_samples
from asyncspec.guides.grammars import fixed_text, gbnf, lark, tags, user_lark
from asyncspec.guides.grammars.calls.rules import write_calls
from asyncspec.guides.grammars.exact import exact_lark
from asyncspec.guides.grammars.json_text.builder import Builder
from asyncspec.guides.grammars.json_text.outline import schema_regex
from asyncspec.guides.grammars.json_text.rules import JsonRules
from asyncspec.guides.grammars.nodes import Grammar, Lexeme
from asyncspec.guides.grammars.regexes import in_hex, regex_atom, to_rust
from asyncspec.guides.positions.base import Position
from asyncspec.guides.positions.index import Index, build_index
from asyncspec.guides.positions.matcher import first_position, new_matcher
from asyncspec.guides.positions.vocabulary import Vocabulary, byte_vocabulary
from asyncspec.guides.schema import Prepared, prepare
from asyncspec.guides.signals import Signal, signal_rules
from asyncspec.guides.values.position import JsonPosition
from asyncspec.guides.values.reader import Reader
from asyncspec.types.constraint import Constraint, InputGrammar, Schema, ToolCalls
from asyncspec.types.errors import RequestError

_MAX_CAUSE_LENGTH = 400
_JSON_RULES = "\n# JSON\n"  # in a structural tag's grammar
_MAX_FORCED_BYTES = 50_000  # llguidance holds the GIL while it works them out


class BuildInput(Struct, frozen=True):
    """What the server sends to the sandbox."""

    constraint: Constraint
    leading_space: bool  # whether the tokenizer puts a space at the start of a text
    outlines: tuple[list[bytes], list[int]] | None = None  # only for Outlines: token bytes, and EOS ids


class Lark(Struct, frozen=True):
    text: str
    signals: frozenset[Signal] | None = None  # those that it has, if it holds JSON that a reader follows
    from_user: bool = False  # whether it holds a user's grammar, which may be ambiguous without bound

    def complete(self, vocabulary: Vocabulary) -> str:
        return self.text + (signal_rules(vocabulary.size) if self.signals else "")

    def begin(self, vocabulary: Vocabulary) -> Position:
        first = first_position(self.complete(vocabulary), vocabulary, from_user=self.from_user)
        return first if self.signals is None else JsonPosition(vocabulary, first, Reader(self.signals))


class Artifacts(Struct):
    """What the sandbox sends back: plain data from which a request's guide is quick to make."""

    value_grammar: Lark | None = None  # for the JSON schema, regex, choice or grammar
    calls_grammar: Lark | None = None
    input_grammars: dict[str, Lark] = {}  # by tool name, for the final check
    index: Index | None = None  # the value's automaton, if Outlines serves it
    relaxed: dict[str, list[str]] = {}  # by tool name, the pointers of the keywords that are not enforced
    samples: list[bytes] = []  # moves for the search for an ending; see budget/samples.py
    notes: list[str] = []
    fixed_characters: dict[str, set[str]] = {}  # by parameter, those that the model must be able to write


def build_artifacts(build_input: BuildInput) -> Artifacts:
    constraint = build_input.constraint
    artifacts = Artifacts()
    padded = build_input.leading_space or constraint.frame.reasoning != "none" or bool(constraint.frame.markers.answer)
    whitespace = lark.whitespace_regex(constraint.whitespace_pattern)
    if constraint.whitespace_pattern is not None:
        _check_whitespace(whitespace)

    value, schemas = None, []
    if constraint.json is not None or constraint.json_object:
        value = _prepare({"type": "object"} if constraint.json is None else constraint.json, "json", constraint)
        schemas.append(value)
        artifacts.notes += value.notes
        artifacts.value_grammar = _checked(json_grammar(value, whitespace, padded=padded), "The schema", "json")
    elif constraint.regex is not None:
        regex = to_rust(constraint.regex, "regex")
        artifacts.value_grammar = _checked(Lark(lark.regex_grammar(regex)), "The regex", "regex")
        artifacts.fixed_characters["regex"] = fixed_text.in_nodes(regex_atom(regex))
    elif constraint.choice is not None:
        artifacts.value_grammar = _checked(Lark(lark.choice_grammar(constraint.choice)), "The choice", "choice")
        artifacts.fixed_characters["choice"] = set("".join(constraint.choice))
    elif constraint.grammar is not None:
        grammar = _read_grammar(constraint.grammar)
        artifacts.fixed_characters["grammar"] = fixed_text.in_nodes(*grammar.rules.values())
        artifacts.value_grammar = _checked(Lark(exact_lark(grammar), from_user=True), "The grammar", "grammar")
    elif constraint.structural_tag is not None:
        schemas += _build_tags(constraint, constraint.structural_tag, whitespace, artifacts)

    if calls := constraint.calls:
        schemas += _build_calls(constraint, calls, padded, artifacts)

    if constraint.finish_within_budget:
        artifacts.samples += string_samples([pattern for schema in schemas for pattern in schema.patterns])
        if artifacts.value_grammar and not value:
            artifacts.samples += pattern_samples(artifacts.value_grammar.text.partition(_JSON_RULES)[0])
    if build_input.outlines and (calls or constraint.has_rule):
        try:
            artifacts.index = build_index(_outlines_regex(constraint, value, padded), *build_input.outlines)
        except (ValueError, TypeError) as error:
            artifacts.notes.append(f"Served by llguidance, since Outlines cannot express this: {_cause(str(error))}.")
    return artifacts


def json_grammar(schema: Prepared, whitespace: str, *, padded: bool) -> Lark:
    """A grammar of one value. `padded` allows whitespace before it."""
    builder = Builder()
    builder.define("start", f"/{lark.DEFAULT_WHITESPACE}/? " * padded + JsonRules(schema, whitespace, builder).root())
    return _built(builder)


def _build_tags(
    constraint: Constraint, tag: dict[str, Any] | str, whitespace: str, artifacts: Artifacts
) -> list[Prepared]:
    """Returns the schemas within it."""
    builder, schemas, grammars = Builder(), list[Prepared](), list[Grammar]()

    def user_grammar(text: str) -> Grammar:
        grammars.append(_read_grammar(text))
        return grammars[-1]

    def json_rule(schema: Schema) -> str:
        subject = f"Schema {len(schemas) + 1} of {tags.PARAM}: "
        schemas.append(_prepare(schema, tags.PARAM, constraint, subject))
        artifacts.notes += [subject + note for note in schemas[-1].notes]
        return JsonRules(schemas[-1], whitespace, builder).embedded()

    try:
        grammar = tags.read_structural_tag(tag, json_rule, user_grammar)
        text = exact_lark(grammar) + _JSON_RULES + builder.text()
    except RequestError as error:
        raise RequestError(str(error), tags.PARAM) from None
    artifacts.fixed_characters[tags.PARAM] = fixed_text.in_nodes(*grammar.rules.values())
    written = Lark(text, frozenset(builder.signals) or None, from_user=bool(grammars))
    artifacts.value_grammar = _checked(written, tags.PARAM, tags.PARAM)
    return schemas


def _build_calls(constraint: Constraint, calls: ToolCalls, padded: bool, artifacts: Artifacts) -> list[Prepared]:
    """Returns the tools' schemas."""
    schemas, builder = _prepare_tools(constraint, calls, artifacts), Builder()
    inputs = {tool.name: _read_input(tool.name, tool.grammar, artifacts) for tool in calls.tools if tool.grammar}
    write_calls(constraint, schemas, inputs, builder, padded=padded)
    subject = "A tool's schema or grammar" if inputs else "A tool's schema"
    artifacts.calls_grammar = _checked(_built(builder, from_user=bool(inputs)), subject, "tools")
    fixed = fixed_text.in_nodes(*(rule for grammar in inputs.values() for rule in grammar.rules.values()))
    artifacts.fixed_characters["tools"] = fixed | set("".join(tool.name for tool in calls.tools))
    if constraint.finish_within_budget:
        artifacts.samples += input_samples([grammar.text for grammar in artifacts.input_grammars.values()])
    return schemas


def _read_input(name: str, given: InputGrammar, artifacts: Artifacts) -> Grammar:
    try:
        if given.syntax == "lark":
            # Written out, as it is in a call: llguidance's own %ignore would allow no blank at the end.
            grammar = replace(_read_grammar(given.definition), source=None)
            alone = _checked(Lark(exact_lark(grammar), from_user=True), "The grammar", "tools")
        else:
            regex = to_rust(given.definition, "tools")
            grammar = Grammar({"start": Lexeme(regex_atom(regex), "regex")})
            alone = _checked(Lark(lark.regex_grammar(regex)), "The regex", "tools")
    except RequestError as error:
        raise RequestError(f"Tool {name}: {error}", "tools") from None
    artifacts.input_grammars[name] = alone
    return grammar


def _built(builder: Builder, *, from_user: bool = False) -> Lark:
    return Lark(builder.text(), frozenset(builder.signals), from_user)


def _read_grammar(text: str) -> Grammar:
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    if gbnf.is_gbnf(text):
        return gbnf.read_gbnf(text)
    respelled = user_lark.respelled(text)
    if error := new_matcher(respelled, byte_vocabulary()).get_error():
        as_written = new_matcher(text, byte_vocabulary()).get_error()  # has the user's own columns
        cause = as_written if as_written and "invalid regex" not in as_written else error
        raise RequestError(f"The grammar cannot be compiled: {_cause(cause, located=True)}.", "grammar")
    return user_lark.read_lark(respelled)


def _prepare(schema: Schema, param: str, constraint: Constraint, subject: str = "", **options: bool) -> Prepared:
    try:
        return prepare(schema, closed=constraint.disable_additional_properties, **options)
    except RequestError as error:
        raise RequestError(f"{subject}{error}", param) from None


def _prepare_tools(constraint: Constraint, calls: ToolCalls, artifacts: Artifacts) -> list[Prepared]:
    if not calls.tools or len({tool.name for tool in calls.tools}) < len(calls.tools):
        raise RequestError("tools needs at least one tool, and no two with the same name.", "tools")
    schemas = []
    for tool in calls.tools:
        subject = f"Tool {tool.name}: "
        prepared = _prepare(tool.parameters, "tools", constraint, subject, relax=not tool.strict, arguments=True)
        schemas.append(prepared)
        artifacts.relaxed[tool.name] = prepared.relaxed
        artifacts.notes += [subject + note for note in prepared.notes]
    return schemas


def _outlines_regex(constraint: Constraint, schema: Prepared | None, padded: bool) -> str:
    if constraint.calls:
        raise ValueError("it has tool calls")
    if schema is not None:
        pattern = constraint.whitespace_pattern
        return schema_regex(schema, None if pattern is None else lark.whitespace_regex(pattern), padded=padded)
    if constraint.regex is not None:
        return to_rust(constraint.regex, "regex")
    if constraint.choice is not None:
        return "|".join(map(in_hex, constraint.choice))
    raise ValueError("it is a grammar")


def _checked(grammar: Lark, subject: str, param: str) -> Lark:
    """Returns the grammar, having compiled it under the sandbox's limits to show that the server can afford to."""
    matcher = new_matcher(grammar.complete(byte_vocabulary()), byte_vocabulary())
    if matcher.is_error():
        raise RequestError(f"{subject} cannot be compiled: {_cause(matcher.get_error())}.", param)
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
    _checked(Lark(f"start: /{regex}/\n"), param, param)
    other = new_matcher(f"start: OTHER\nOTHER: /{regex}/ & /(?s:.*[^ \\t\\r\\n].*)/", byte_vocabulary())
    other.compute_bitmask()
    if not other.is_error():
        raise RequestError("whitespace_pattern may match only spaces, tabs and line ends.", param)


def _cause(message: str, located: bool = False) -> str:
    """A library's error on one line. `located` keeps its line and column, for a grammar that the user wrote."""
    lines = [line.strip() for line in message.splitlines() if not re.match(r"\s*(\d*\s*\||\^|$)", line)]
    place = r"line \1, column \2: " if located else ""
    cause = re.sub(r"(?:at )?(\d+)\((\d+)\): ", place, " ".join(lines).replace("<non-verbose/>", ""))
    return cause[:_MAX_CAUSE_LENGTH].rstrip(". ")
