"""JSON values as Lark rules. Whitespace belongs to the punctuation beside it."""

import json
from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from typing import Self

from asyncspec.guides.grammars.json_text.any_order import AnyOrder, Progress
from asyncspec.guides.grammars.json_text.builder import Builder, repeated
from asyncspec.guides.grammars.json_text.numbers import listed_number, number
from asyncspec.guides.grammars.json_text.strings import listed_strings, string
from asyncspec.guides.schema import Prepared
from asyncspec.guides.schema.shapes import Group, Layout, Listed, Range, Shape, Strings
from asyncspec.guides.schema.terms import Array, Term
from asyncspec.guides.signals import Signal

MAX_ITEMS = 100_000


class JsonRules:
    """Writes the rules for one schema into a grammar. Subclasses spell the same values in other ways."""

    def __init__(self, prepared: Prepared, whitespace: str, builder: Builder) -> None:
        self._prepared = prepared
        self._builder = builder
        self._names: dict[Term, str] = {}
        space = builder.terminal(f"/{whitespace}/") + "?"
        self._comma, self._colon = (builder.terminal(f'{space} "{mark}" {space}') for mark in ",:")
        self._opening = {mark: builder.terminal(f'"{mark}" {space}') for mark in "[{"}
        self._closing = {mark: builder.terminal(f'{space} "{mark}"') for mark in "]}"}
        shapes = (shape for shapes in prepared.shapes.values() for shape in shapes)
        self._has_sets = any(isinstance(shape, Array) and shape.unique for shape in shapes)

    def given(self, rules: dict[Term, str]) -> Self:
        """Takes rules that are already written for some values."""
        self._names |= rules
        return self

    def root(self) -> str:
        """The rule of the schema's values."""
        return self._value(self._prepared.root)

    def embedded(self) -> str:
        """As `root`, for a value that stands within other text."""
        return self._builder.rule(f"{self._builder.signal(Signal.START)}? {self.root()}")

    def options(self, shapes: Sequence[Shape]) -> list[str]:
        """The alternatives of a rule for these shapes."""
        scalars = [text for shape in shapes if isinstance(shape, Listed | Strings) for text in self.scalars(shape)]
        options = [self._builder.terminal(" | ".join(scalars))] if scalars else []
        options += number([shape for shape in shapes if isinstance(shape, Range)], self._builder)
        containers = [shape for shape in shapes if isinstance(shape, Array | Layout)]
        return options + [self._array(one) if isinstance(one, Array) else self._object(one) for one in containers]

    def scalars(self, shape: Listed | Strings) -> list[str]:
        """The alternatives of a terminal."""
        if isinstance(shape, Strings):
            return [self._string(shape)]
        texts = [value for value in shape.values if isinstance(value, str)]
        numbers = [listed_number(value, shape.integers) for value in shape.values if isinstance(value, Fraction)]
        words = [self._word(value) for value in shape.values if value is None or isinstance(value, bool)]
        return self._listed(texts) + numbers + words

    def _value(self, term: Term) -> str:
        if term not in self._names:
            builder, shapes = self._builder, self._prepared.shapes[term]
            if may_hold_itself := any(isinstance(shape, Array | Layout) for shape in shapes):
                self._names[term] = builder.reserve()
            body = self._signalled(term, " | ".join(self.options(shapes)))
            if may_hold_itself:
                builder.define(self._names[term], body)
            else:
                self._names[term] = builder.rule(body)
        return self._names[term]

    def _signalled(self, term: Term, body: str) -> str:
        return f"{self._builder.signal(Signal.NARROWED)}? ({body})" if term in self._prepared.narrowed else body

    def _string(self, shape: Strings) -> str:
        return string(shape, self._builder)

    def _listed(self, texts: list[str]) -> list[str]:
        return listed_strings(texts)

    def _word(self, value: bool | None) -> str:
        return f'"{json.dumps(value)}"'

    def _bracketed(self, brackets: str, rest: str | None, *, may_be_empty: bool, distinct: bool) -> str:
        """`rest` is the contents and the closing bracket."""
        options = ([rest] if rest else []) + [f'"{brackets[1]}"'] * may_be_empty
        signal = f"{self._builder.signal(Signal.DISTINCT)}? " if distinct else ""
        return f"{signal}{self._opening[brackets[0]]} ({' | '.join(options)})"

    def _run(self, part: str, least: int, most: int | None) -> str:
        """`part` with commas between, at least once."""
        most = None if most is None else max(least, min(most, MAX_ITEMS)) - 1
        return f"{part} " + repeated(f"({self._comma} {part})", max(least - 1, 0), most)

    def _array(self, shape: Array) -> str:
        def item(term: Term) -> str:
            may_repeat = self._has_sets and not shape.unique
            return self._value(term) + (f" {self._builder.signal(Signal.REPEAT)}?" if may_repeat else "")

        size, inside = len(shape.prefix), None
        if shape.contains:
            [count] = shape.contains
            inside = self._counted_items(item(shape.rest), item(count.term), count.least, count.most)
        elif shape.most is None or shape.most > size:
            inside = self._run(item(shape.rest), shape.least - size, None if shape.most is None else shape.most - size)
        for place in reversed(range(size)):
            rest = "" if inside is None else f" ({self._comma} {inside}){'?' * (place + 1 >= shape.least)}"
            inside = item(shape.prefix[place]) + rest
            inside = self._builder.rule(inside) if rest.endswith("?") or place % 16 == 0 else inside
        may_be_empty = not shape.least and not any(count.least for count in shape.contains)
        inside = inside and f"{inside} {self._closing[']']}"
        return self._bracketed("[]", inside, may_be_empty=may_be_empty, distinct=shape.unique)

    def _counted_items(self, other: str, match: str, least: int, most: int | None) -> str:
        """A rule for each number of matches so far. They recur to the left, which keeps parsing linear."""
        names = [self._builder.reserve() for _ in range(1 + (least if most is None else most))]
        for count, name in enumerate(names):
            options = [f"{name} {self._comma} {other}", *[other, match][count : count + 1]]
            options += [f"{names[count - 1]} {self._comma} {match}"] if count else []
            self._builder.define(name, " | ".join(options))
        return f"({' | '.join(names[least:])})"

    def _object(self, layout: Layout) -> str:
        fixed = [self._named([name], layout) for name in layout.required] + list(map(self._unnamed, layout.wanted))
        free = f"({' | '.join(map(self._unnamed, layout.free))})" if layout.free else None
        # A free key may repeat, unless a parser that keeps only one copy could then find the value invalid.
        distinct = bool(layout.wanted or (free and (layout.least > 1 or self._has_sets)))
        if layout.loose or (layout.optional and layout.most != 0):
            rest, tracks_all = self._any_order(layout, fixed, free)
            distinct |= not tracks_all
        else:
            rest = f" {self._comma} ".join(fixed)
            if free:
                run = self._run(free, layout.least, layout.most)
                rest = f"{rest} ({self._comma} {run}){'?' * (not layout.least)}" if fixed else run
            rest = rest and f"{rest} {self._closing['}']}"
        return self._bracketed("{}", rest, may_be_empty=not (fixed or layout.loose or layout.least), distinct=distinct)

    def _named(self, names: list[str], layout: Layout) -> str:
        """A member with any of these names, whose values have one rule."""
        key = self._builder.terminal(" | ".join(self._listed(names)))
        return f"{key} {self._colon} {self._value(layout.named[names[0]])}"

    def _alike(self, name: str, layout: Layout) -> object:
        """The same for the members that can share a rule."""
        return self._value(layout.named[name])

    def _unnamed(self, group: Group) -> str:
        key = self._builder.terminal(" | ".join(map(self._string, group.keys)))
        return f"{key} {self._colon} {self._value(group.value)}"

    def _any_order(self, layout: Layout, fixed: list[str], free: str | None) -> tuple[str, bool]:
        """The members and the closing brace, and whether their rules keep every optional key from repeating."""
        names = layout.optional
        most = layout.most if layout.most is None else max(layout.least, min(layout.most, MAX_ITEMS))
        progress = Progress(len(fixed), len(layout.loose), len(names), layout.least, most)
        tracked, by_value = names[: len(progress.optional)], defaultdict(list)
        for name in names[len(tracked) :]:
            by_value[self._alike(name, layout)].append(name)
        loose = [self._named([name], layout) for name in layout.loose]
        optional = [self._named(some, layout) for some in [*([name] for name in tracked), *by_value.values()]]
        rules = AnyOrder(progress, self._comma, self._closing["}"], self._builder)
        return rules.write(fixed, loose, optional, free), not by_value
