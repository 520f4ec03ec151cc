"""Tool calls as a grammar."""

import re

from msgspec.structs import replace

from asyncspec.guides.calls.reader import NUMBERING, PLACEHOLDER
from asyncspec.guides.grammars.calls.arguments import OwnQuoteRules, ParameterRules
from asyncspec.guides.grammars.calls.inputs import input_rule
from asyncspec.guides.grammars.json_text.builder import Builder
from asyncspec.guides.grammars.json_text.rules import JsonRules
from asyncspec.guides.grammars.lark import DEFAULT_WHITESPACE, literal, whitespace_regex
from asyncspec.guides.grammars.nodes import Grammar
from asyncspec.guides.schema import Prepared
from asyncspec.guides.schema.shapes import Layout, Shape
from asyncspec.guides.schema.terms import Term
from asyncspec.types.constraint import INPUT, Constraint, Tool
from asyncspec.types.errors import RequestError
from asyncspec.types.format import NAME, CallFormat

_LINE_BREAK = re.compile(r"\s*\n\s*")
_PIECE = re.compile(r'"[^"]*"|[^\s"{}\[\](),:]+|\S')


def write_calls(
    constraint: Constraint, schemas: list[Prepared], inputs: dict[str, Grammar], builder: Builder, *, padded: bool
) -> None:
    """One call or more, in any one of the formats. `inputs` has the tools' own grammars, by name."""
    assert constraint.calls
    rules = _CallRules(constraint, schemas, inputs, builder)
    lead = f"{rules.gap} " * padded
    if silent := constraint.frame.markers.silent:
        lead = f"{rules.gap} ({builder.terminal(' | '.join(map(literal, silent)))} {rules.gap}){{0,4}} "
    builder.define("start", f"{lead}({' | '.join(map(rules.calls, constraint.calls.formats))})")


class _CallRules:
    def __init__(
        self, constraint: Constraint, schemas: list[Prepared], inputs: dict[str, Grammar], builder: Builder
    ) -> None:
        assert constraint.calls
        self._offered, self._schemas, self._builder = constraint.calls, schemas, builder
        self._inputs = inputs
        self._has_pattern = constraint.whitespace_pattern is not None
        self._whitespace = whitespace_regex(constraint.whitespace_pattern)
        self._space = builder.terminal(f"/{self._whitespace}/") + "?"  # within JSON
        self.gap = builder.terminal(f"/{DEFAULT_WHITESPACE}/") + "?"  # around it
        self._objects: dict[str, str] = {}  # the rule of each tool's arguments as JSON

    def calls(self, form: CallFormat) -> str:
        def around(text: str | None) -> str:
            return self._terminal(text.strip(), form) if text and text.strip() else ""

        gap, tools = self.gap, zip(self._offered.tools, self._schemas, strict=True)
        call = self._builder.rule(" | ".join(self._call(form, tool, schema) for tool, schema in tools))
        opening, separator, closing = around(form.opening), around(form.separator), around(form.closing)
        has_more = self._offered.parallel and form.separator is not None
        more = f" ({gap} {separator and f'{separator} {gap} '}{call})*" * has_more
        end = f" {gap} {closing}" if closing else f" {gap}" * has_more
        return f"{opening and f'{opening} {gap} '}{call}{more}{end}"

    def _call(self, form: CallFormat, tool: Tool, schema: Prepared) -> str:
        builder, schema = self._builder, _with_sorted_keys(schema) if form.sorts_keys else schema
        head = self._terminal(form.head.strip() if form.parameters else form.head.lstrip(), form, tool.name)
        before = self._space if form.tail.lstrip().startswith(("}", ",")) else self.gap
        tail = form.tail.strip() and builder.terminal(f"{before} {self._terminal(form.tail.strip(), form)}")
        try:
            if form.parameters:
                parameters = ParameterRules(schema, self._whitespace, builder, form, tool, tail)
                return f"{head} {parameters.given(self._input(form, tool, schema)).root()}"
            if form.own_quote:
                quoted = OwnQuoteRules(schema, self._whitespace, builder, form)
                return f"{head} {quoted.given(self._input(form, tool, schema)).root()} {tail}"
            if tool.name not in self._objects:
                in_json = JsonRules(schema, self._whitespace, builder)
                self._objects[tool.name] = in_json.given(self._input(form, tool, schema)).embedded()
        except RequestError as error:
            raise RequestError(f"Tool {tool.name}: {error}", "tools") from None
        return f"{head} {self._objects[tool.name]} {tail}"

    def _input(self, form: CallFormat, tool: Tool, schema: Prepared) -> dict[Term, str]:
        if tool.name not in self._inputs:
            return {}
        [layout] = schema.shapes[schema.root]
        assert isinstance(layout, Layout)
        return {layout.named[INPUT]: input_rule(self._inputs[tool.name], form, self._builder)}

    def _terminal(self, text: str, form: CallFormat, name: str = "") -> str:
        """One of the format's texts. Its layout is fixed but for line breaks, so that most of it can be forced.

        Without a marker, this text is what identifies a call, so every layout must be recognised.
        """
        marker = form.marker if text.startswith(form.marker) else ""
        rest = text.removeprefix(marker)
        parts = [literal(marker)] if marker else []
        if marker.endswith((">", "]")) and rest:
            parts, rest = [*parts, self.gap], rest.lstrip()
        if not form.marker or (self._has_pattern and '{"' in form.head):
            pieces, between = [*_PIECE.findall(rest), *[""] * (NAME in text and not form.parameters)], self._space
        else:
            pieces, between = _LINE_BREAK.split(rest), self.gap
        parts.append(f" {between} ".join(_filled(piece, name) for piece in pieces) or '""')
        return self._builder.terminal(" ".join(parts))


def _with_sorted_keys(schema: Prepared) -> Prepared:
    """Only required keys have an order."""

    def ordered(shape: Shape) -> Shape:
        if not isinstance(shape, Layout):
            return shape
        return replace(shape, required=tuple(sorted(shape.required, key=str.lower)))

    return replace(schema, shapes={term: list(map(ordered, shapes)) for term, shapes in schema.shapes.items()})


def _filled(text: str, name: str) -> str:
    parts = [name if part == NAME else part for part in PLACEHOLDER.split(text)]
    return " ".join(
        f"/{NUMBERING[part]}/" if place % 2 and part in NUMBERING and part != name else literal(part)
        for place, part in enumerate(parts)
    )
