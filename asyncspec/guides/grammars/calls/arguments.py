"""The rules for arguments that are not spelt as JSON. They describe the same values as the rules for JSON do."""

import re
from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from asyncspec.guides.calls.kinds import Kinds, brackets, kind_of, parameter_kinds, scalar_regex
from asyncspec.guides.grammars.json_text.builder import Builder
from asyncspec.guides.grammars.json_text.numbers import number
from asyncspec.guides.grammars.json_text.rules import JsonRules
from asyncspec.guides.grammars.json_text.strings import listed_strings, string
from asyncspec.guides.grammars.lark import DEFAULT_WHITESPACE, literal
from asyncspec.guides.schema import Prepared
from asyncspec.guides.schema.patterns.tree import Repeat, one_of
from asyncspec.guides.schema.shapes import Group, Layout, Listed, Range, Shape, Strings
from asyncspec.guides.schema.terms import Array, Term
from asyncspec.types.constraint import Tool
from asyncspec.types.errors import RequestError
from asyncspec.types.format import CallFormat

_ANY = "/(?s:.*)/"
_LONG_STRING, _LONG_NUMBER = 100, 40
_NOT_IN_KEY = r"\x00-\x1f\x22\x27\\<>(){}\[\]:,="
_BARE_KEY = rf"[^ {_NOT_IN_KEY}]([^{_NOT_IN_KEY}]{{0,126}}[^ {_NOT_IN_KEY}])?"
_KINDS = {Strings: "string", Range: "number", Array: "array", Layout: "object"}


def _raw_string(shape: Strings, ending: str, builder: Builder, others: Kinds = frozenset()) -> str:
    """Part of a lazy terminal: a string and its ending, but no text that would be read as one of the `others`.

    A negation costs the lexer work for each character that the string may have. So where only the length matters, the
    terminal's laziness keeps the tag out and negations cover only the start; and a long string with a pattern cannot
    start the tag at all.
    """
    tag = literal(ending.lstrip())
    end = f"{literal(ending.removesuffix(ending.lstrip()))}? {tag}"  # a model may leave the whitespace out
    misread = [scalar_regex(others), f"(?s:.){{0,{shape.least - 1}}}" if shape.least else ""]
    guards = [f"~(/{regex}/ {end} {_ANY})" for regex in misread if regex]
    guards += [f"~({literal(bracket)} {_ANY})" for bracket in brackets(others)]

    def guarded(*parts: str) -> str:
        return builder.terminal(" & ".join(f"({part})" for part in (*parts, *guards)))

    def text(least: int, most: int | None) -> str:
        return string(Strings(least=least, most=most), builder, "")

    if shape.patterns or shape.excluded:
        if (shape.most or 0) <= _LONG_STRING:
            return guarded(f"{string(shape, builder, '')} {literal(ending)}", f"~({_ANY} {tag} /(?s:.+)/)")
        without_tag = Repeat(one_of(ending.lstrip()[0]).inverse(), 0, None)
        return guarded(
            f"{string(replace(shape, patterns=(*shape.patterns, without_tag)), builder, '')} {literal(ending)}"
        )
    size = max(shape.least, _LONG_NUMBER if "integer" in others else len("False")) + len(ending)
    if not guards or shape.most is None or shape.most <= size:
        return guarded(f"{text(0, shape.most)} {end}")
    start = guarded(text(size, size), *["~/[-+.0-9eE]*/"] * ("integer" in others))
    return builder.terminal(f"{guarded(f'{text(0, size)} {end}')} | {start} {text(0, shape.most - size)} {end}")


def _can_end_at(tag: str, text: str) -> bool:
    """Whether a text that ends with the tag has it nowhere else."""
    return text.index(tag) == len(text) - len(tag)


class PythonRules(JsonRules):
    """JSON that may also have Python's words, and the format's quotes."""

    def __init__(self, prepared: Prepared, whitespace: str, builder: Builder, form: CallFormat) -> None:
        super().__init__(prepared, whitespace, builder)
        self._quotes = form.quotes

    def _string(self, shape: Strings) -> str:
        return " | ".join(string(shape, self._builder, quote) for quote in self._quotes)

    def _listed(self, texts: list[str]) -> list[str]:
        return [form for quote in self._quotes for form in listed_strings(texts, quote)]

    def _word(self, value: bool | None) -> str:
        return f'{super()._word(value)} | "{value}"'


class OwnQuoteRules(PythonRules):
    """Raw strings between the format's own quotes, and bare keys."""

    def options(self, shapes: Sequence[Shape]) -> list[str]:
        strings = [self._builder.lazy(self._string(shape)) for shape in shapes if isinstance(shape, Strings)]
        return strings + super().options([shape for shape in shapes if not isinstance(shape, Strings)])

    def _string(self, shape: Strings) -> str:
        [quote] = self._quotes
        return f"{literal(quote)} {_raw_string(shape, quote, self._builder)}"

    def _listed(self, texts: list[str]) -> list[str]:
        [quote] = self._quotes
        if not all(_can_end_at(quote, text + quote) for text in texts):
            raise RequestError(f"A string with {quote} cannot be written in this model's calls.")
        return [literal(quote + text + quote) for text in texts]

    def _named(self, names: list[str], layout: Layout) -> str:
        keys = [literal(name) if re.fullmatch(_BARE_KEY, name) else self._listed([name])[0] for name in names]
        return self._member(keys, layout.named[names[0]])

    def _unnamed(self, group: Group) -> str:
        bare = [f"({string(shape, self._builder, '')} & /{_BARE_KEY}/)" for shape in group.keys]
        quoted = self._builder.lazy(" | ".join(map(self._string, group.keys)))
        return self._builder.rule(f'{self._member(bare, group.value)} | {quoted} ":" {self._value(group.value)}')

    def _member(self, keys: list[str], value: Term) -> str:
        key = self._builder.terminal(f'({" | ".join(keys)}) ":" " "?')
        return f"{key} {self._value(value)}"


class ParameterRules(JsonRules):
    """The parameters one by one, and then the call's tail. What is within a value is left to PythonRules.

    llguidance's lexer is greedy. So whitespace belongs to the terminal after it, and a raw string's terminal takes in
    its closing tag, as does that of any number or word which could stand in its place.
    """

    def __init__(
        self, prepared: Prepared, whitespace: str, builder: Builder, form: CallFormat, tool: Tool, tail: str
    ) -> None:
        super().__init__(prepared, whitespace, builder)
        assert form.parameters
        self._spelling, self._schema = form.parameters, tool.parameters
        self._values = PythonRules(prepared, whitespace, builder, form)
        self._closing["}"] = tail
        separator = form.parameters.separator
        if separator.strip():
            self._comma, self._lead = builder.terminal(f'{literal(separator.strip())} " "?'), ""
        else:
            spaces = dict.fromkeys([form.head[len(form.head.rstrip()) :], separator])
            self._comma, self._lead = '""', f"({' | '.join(map(literal, spaces))}) "

    def root(self) -> str:
        return self._builder.rule(" | ".join(self.options(self._prepared.shapes[self._prepared.root])))

    def _bracketed(self, brackets: str, rest: str | None, *, may_be_empty: bool, distinct: bool) -> str:
        return f"({' | '.join(([rest] if rest else []) + [self._closing['}']] * may_be_empty)})"

    def _alike(self, name: str, layout: Layout) -> object:
        return layout.named[name], parameter_kinds(self._schema, name)

    def _named(self, names: list[str], layout: Layout) -> str:
        endings = self._spelling.after_key, *self._spelling.typed.values()
        for name in names:
            starts_well = name[:1].strip() and (self._spelling.before_key or re.match(_BARE_KEY, name))
            if not starts_well or not all(_can_end_at(ending, name + ending) for ending in endings):
                raise RequestError(f"The parameter {name!r} cannot be written in this model's calls.")
        return self._member(" | ".join(map(literal, names)), layout.named[names[0]], names[0])

    def _unnamed(self, group: Group) -> str:
        keys = " | ".join(string(shape, self._builder, "") for shape in group.keys)
        return self._member(f"({keys}) & /{_BARE_KEY}/", group.value, None)

    def _member(self, keys: str, term: Term, name: str | None) -> str:
        spelling, builder = self._spelling, self._builder
        kinds = frozenset(["string"]) if spelling.typed else parameter_kinds(self._schema, name)
        by_ending = defaultdict[str, list[Shape]](list)
        for shape in _by_kind(self._prepared.shapes[term]):
            by_ending[spelling.typed.get(_kind(shape), spelling.after_key)].append(shape)
        options = []
        for ending, shapes in by_ending.items():
            is_raw = spelling.after_value and ending == spelling.after_key and "string" in kinds
            given = [self._names[term]] if term in self._names else []
            if values := given or (self._raw(shapes, kinds) if is_raw else self._closed(shapes)):
                key = builder.terminal(f"{self._lead}{literal(spelling.before_key)} ({keys}) {literal(ending)}")
                options.append(f"{key} ({self._signalled(term, ' | '.join(values))})")
        if not options:
            raise RequestError(f"No value of the parameter {name!r} can be written in this model's calls.")
        return builder.rule(" | ".join(options))

    def _closed(self, shapes: Sequence[Shape]) -> list[str]:
        tag = self._spelling.after_value.strip()
        closing = " " + self._builder.terminal(f"/{DEFAULT_WHITESPACE}/? {literal(tag)}") if tag else ""
        return [option + closing for option in self._values.options(shapes)]

    def _raw(self, shapes: list[Shape], kinds: Kinds) -> list[str]:
        """Only what the reader will take for a value of its kind."""
        builder, ending = self._builder, self._spelling.after_value
        tag = ending.lstrip()
        space = literal(ending.removesuffix(tag))
        other = "|".join(filter(None, [scalar_regex(kinds), *(rf"\{mark}(?s:.*)" for mark in brackets(kinds))]))
        texts = []
        for shape in shapes:
            if isinstance(shape, Strings):
                texts.append(_raw_string(shape, ending, builder, kinds))
            elif isinstance(shape, Listed) and _kind(shape) == "string":
                spellable = (text for text in map(str, shape.values) if not (other and re.fullmatch(other, text)))
                texts += [literal(text + ending) for text in spellable if _can_end_at(tag, text + ending)]

        scalars = [
            text
            for one in shapes
            if isinstance(one, Listed) and _kind(one) != "string"
            for text in self._values.scalars(one)
        ]
        numbers = number([shape for shape in shapes if isinstance(shape, Range)], builder)
        scalars += filter(builder.is_terminal, numbers)
        if scalars and scalar_regex(kinds):
            texts.append(f"(({' | '.join(scalars)}) & /{scalar_regex(kinds)}/) {space}? {literal(tag)}")
        containers = [shape for shape in shapes if isinstance(shape, Array | Layout) and _kind(shape) in kinds]
        return ([builder.lazy(" | ".join(texts))] if texts else []) + self._closed(containers)


def _by_kind(shapes: Sequence[Shape]) -> list[Shape]:
    """The same, with the values of each list of one kind."""
    split: list[Shape] = []
    for shape in shapes:
        if isinstance(shape, Listed):
            for kind in dict.fromkeys(map(kind_of, shape.values)):
                split.append(replace(shape, values=tuple(value for value in shape.values if kind_of(value) == kind)))
        else:
            split.append(shape)
    return split


def _kind(shape: Shape) -> str:
    return kind_of(shape.values[0]) if isinstance(shape, Listed) else _KINDS[type(shape)]
