"""Writes a term's cases as a schema in the small dialect that llguidance enforces exactly."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from asyncspec.guides.schema import arrays, numbers
from asyncspec.guides.schema.budget import OverBudgetError
from asyncspec.guides.schema.losses import Lose
from asyncspec.guides.schema.objects import Layout, ObjectPlanner
from asyncspec.guides.schema.solver import EVERYTHING, MAX_CASES, Inner
from asyncspec.guides.schema.terms import Array, Key, Number, Object, Shape, Term, Text, Values, value_of

MAX_DEPTH = 100  # of members and items, through references too; a recursive schema counts once
MAX_INLINE_DEPTH = 12  # llguidance's JSON reader limits nesting
MAX_ITEMS = 100_000
WRITE_STEPS = 15  # so the budget also keeps the result under llguidance's limit of 50,000 parts

Json = dict[str, Any]


class Option(Struct, frozen=True):
    schema: Json  # with a term in the place of each subschema
    needs: tuple[Term, ...] = ()  # the children without which it has no value


class Narrowing(Struct, frozen=True):
    term: Term
    keywords: tuple[str, ...]
    reason: str


class Emitter:
    def __init__(self, solver: Inner) -> None:
        self.solver = solver
        self.narrowings: list[Narrowing] = []
        self._options: dict[Term, list[Option]] = {}
        self._inhabited: dict[Term, bool] = {}
        self._written: dict[Term, Json] = {}
        self._definitions: dict[str, Json] = {}

    def emit(self, root: Term) -> Json:
        """The root must be inhabited. Raises RecursionError past MAX_DEPTH."""
        schema = self._write(root, 0)
        if "$ref" in schema:  # back ends and readers expect the root's type at the top
            schema = self._definitions[schema["$ref"].rpartition("/")[2]]
        return schema | ({"$defs": self._definitions} if self._definitions else {})

    def is_inhabited(self, term: Term, pending: tuple[Term, ...] = ()) -> bool:
        """Whether it has a value, of finite depth. A "no" that leans on a pending term is not remembered."""
        if term in self._inhabited or term in pending:
            return self._inhabited.get(term, False)
        self.solver.budget.spend(3)
        needs = [option.needs for option in self.options(term)]
        found = any(all(self.is_inhabited(child, (*pending, term)) for child in children) for children in needs)
        if found or not pending or all(any(self._inhabited.get(child) is False for child in c) for c in needs):
            self._inhabited[term] = found
        return found

    def culprits(self, term: Term) -> list[Term]:
        """The terms from an uninhabited one down to the cause."""
        path: list[Term] = []
        while term not in path:
            path.append(term)
            needs = (child for option in self.options(term) for child in option.needs)
            term = next((child for child in needs if not self.is_inhabited(child)), term)
        return path

    def options(self, term: Term) -> list[Option]:
        def lose(keywords: tuple[str, ...], reason: str) -> None:
            self.narrowings.append(Narrowing(term, keywords, reason))

        if term not in self._options:
            try:
                cases = self.solver.cases(term)
                found = (option for shape in cases for option in self._shape_options(shape, lose))
                self._options[term] = [Option({})] if cases == EVERYTHING else list(found)
            except OverBudgetError as error:
                error.term = error.term or term
                raise
            if term in self.solver.cut:
                lose((), f"has more than {MAX_CASES} cases, and only that many are offered")
        return self._options[term]

    def _shape_options(self, shape: Shape, lose: Lose) -> Iterator[Option]:
        match shape:
            case Values(keys):
                yield from map(Option, _value_options(keys, lose))
            case Number():
                yield from map(Option, numbers.options(shape, lose))
            case Text():
                yield from map(Option, self.solver.strings.options(shape, lose))
            case Array():
                yield from map(_array_option, arrays.layouts(shape, self.solver, lose))
            case Object():
                yield from map(_object_option, ObjectPlanner(self.solver, lose).layouts(shape))

    def _write(self, term: Term, depth: int) -> Json:
        """A container is written in place at its first use, and moved to `$defs` at its second."""
        self.solver.budget.spend(WRITE_STEPS)
        if depth > MAX_DEPTH:
            raise RecursionError
        if term in self._written:
            return self._share(term) if self._has_children(term) else self._written[term]
        schema = self._written[term] = {}
        options = [option.schema for option in self.options(term) if all(map(self.is_inhabited, option.needs))]
        self.solver.budget.spend(WRITE_STEPS * (len(options) - 1))
        filled = [self._fill(option, depth + 1) for option in options]
        body = self._definitions[schema["$ref"].rpartition("/")[2]] if schema else schema
        body |= filled[0] if len(filled) == 1 else {"anyOf": filled}
        return self._share(term) if depth and depth % MAX_INLINE_DEPTH == 0 and self._has_children(term) else schema

    def _has_children(self, term: Term) -> bool:
        return any(option.schema.get("type") in ("array", "object") for option in self.options(term))

    def _share(self, term: Term) -> Json:
        schema = self._written[term]
        if "$ref" not in schema:
            name = f"s{len(self._definitions)}"
            self._definitions[name] = dict(schema)
            schema.clear()
            schema["$ref"] = f"#/$defs/{name}"
        return schema

    def _fill(self, option: Json, depth: int) -> Json:
        def write(term: Term) -> Json | bool:
            return self._write(term, depth) if self.is_inhabited(term) else False

        schema = dict(option)
        for keyword, child in option.items():
            if keyword in ("properties", "patternProperties"):
                reserves = keyword == "properties" and "patternProperties" in option  # a name that is not free
                schema[keyword] = {name: write(t) for name, t in child.items() if reserves or self.is_inhabited(t)}
            elif keyword == "prefixItems":
                schema[keyword] = list(map(write, child))
            elif isinstance(child, tuple):
                schema[keyword] = write(child)
        return schema


def _value_options(keys: tuple[Key, ...], lose: Lose) -> Iterator[Json]:
    values = [value_of(key) for key in keys if _is_writable(key)]
    if len(values) < len(keys):
        lose(("enum", "const"), "holds a number too large to write exactly, which is not offered")
    if values == [None]:
        yield {"type": "null"}
    elif len(values) == 2 and all(isinstance(value, bool) for value in values):
        yield {"type": "boolean"}
    elif values:
        yield {"enum": values}


def _is_writable(key: Key) -> bool:
    kind, content = key
    if kind in ("array", "object"):
        return all(_is_writable(part if kind == "array" else part[1]) for part in content)
    return kind != "number" or abs(content) <= numbers.EXACT


def _array_option(shape: Array) -> Option:
    schema: Json = {"type": "array"}
    if shape.prefix:
        schema["prefixItems"] = list(shape.prefix[: shape.most])
    schema["items"] = shape.rest if shape.most is None or shape.most > len(shape.prefix) else False
    if shape.least:
        schema["minItems"] = shape.least
    if shape.most is not None:
        schema["maxItems"] = max(shape.least, min(shape.most, MAX_ITEMS))
    return Option(schema, tuple(map(shape.item, range(min(shape.least, len(shape.prefix) + 1)))))


def _object_option(layout: Layout) -> Option:
    schema: Json = {"type": "object"}
    if layout.named:
        schema["properties"] = layout.named
    if layout.required:
        schema["required"] = list(layout.required)
    if layout.free and None not in layout.free:
        schema["patternProperties"] = layout.free
    schema["additionalProperties"] = layout.free.get(None, False)
    needs = [layout.named[name] for name in layout.required]
    if layout.needs_free:
        schema["minProperties"] = len(layout.required) + 1
        needs.append(next(iter(layout.free.values())))
    if layout.most_free is not None:
        schema["maxProperties"] = len(layout.required) + min(layout.most_free, MAX_ITEMS)
    return Option(schema, tuple(needs))
