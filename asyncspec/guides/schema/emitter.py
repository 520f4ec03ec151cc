"""Writes a term's cases as a schema in the small dialect that llguidance enforces exactly."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from asyncspec.guides.schema import arrays, numbers
from asyncspec.guides.schema.objects import Layout, ObjectPlanner
from asyncspec.guides.schema.problems import OnNarrow
from asyncspec.guides.schema.solver import EVERYTHING, MAX_CASES, SubsetSolver
from asyncspec.guides.schema.terms import Array, Case, FrozenValue, Number, Object, Term, Text, Values, thaw
from asyncspec.guides.schema.work_limit import WorkLimitError

MAX_DEPTH = 100  # levels of members and items, also through references; a recursive schema counts once
MAX_INLINE_DEPTH = 12  # llguidance's JSON reader limits nesting
MAX_ITEMS = 100_000
WRITE_STEPS = 15  # the cost of writing a part, chosen to keep a result under llguidance's limit of 50,000 parts

Json = dict[str, Any]


class Option(Struct, frozen=True):
    """One alternative of the `anyOf` that a term is written as."""

    schema: Json  # with a term in the place of each subschema
    needs: tuple[Term, ...] = ()  # the children that must be satisfiable for the option to be


class Narrowing(Struct, frozen=True):
    """A record that some valid values of a term are not offered, with the keywords that may be the cause."""

    term: Term
    keywords: tuple[str, ...]
    reason: str


class Emitter:
    def __init__(self, solver: SubsetSolver) -> None:
        self.solver = solver
        self.narrowings: list[Narrowing] = []
        self._options: dict[Term, list[Option]] = {}
        self._satisfiable: dict[Term, bool] = {}
        self._written: dict[Term, Json] = {}
        self._definitions: dict[str, Json] = {}

    def emit(self, root: Term) -> Json:
        """The root must be satisfiable. Raises RecursionError past MAX_DEPTH."""
        schema = self._write(root, 0)
        if "$ref" in schema:  # back ends and readers expect the root's type at the top
            schema = self._definitions[schema["$ref"].rpartition("/")[2]]
        return schema | ({"$defs": self._definitions} if self._definitions else {})

    def is_satisfiable(self, term: Term, pending: tuple[Term, ...] = ()) -> bool:
        """Whether some value of finite depth satisfies the term.

        `pending` holds the terms being decided further up the stack. They count as unsatisfiable meanwhile, so a False
        that may depend on one of them is not cached.
        """
        if term in self._satisfiable or term in pending:
            return self._satisfiable.get(term, False)
        self.solver.work_limit.spend(3)
        needs = [option.needs for option in self.options(term)]
        found = any(all(self.is_satisfiable(child, (*pending, term)) for child in children) for children in needs)
        if found or not pending or all(any(self._satisfiable.get(child) is False for child in c) for c in needs):
            self._satisfiable[term] = found
        return found

    def path_to_cause(self, term: Term) -> list[Term]:
        """The terms from an unsatisfiable one down to the descendant that makes it so."""
        path: list[Term] = []
        while term not in path:
            path.append(term)
            needs = (child for option in self.options(term) for child in option.needs)
            term = next((child for child in needs if not self.is_satisfiable(child)), term)
        return path

    def options(self, term: Term) -> list[Option]:
        def on_narrow(keywords: tuple[str, ...], reason: str) -> None:
            self.narrowings.append(Narrowing(term, keywords, reason))

        if term not in self._options:
            try:
                cases = self.solver.cases(term)
                found = (option for case in cases for option in self._case_options(case, on_narrow))
                self._options[term] = [Option({})] if cases == EVERYTHING else list(found)
            except WorkLimitError as error:
                error.term = error.term or term
                raise
            if term in self.solver.truncated:
                on_narrow((), f"has more than {MAX_CASES} cases, and only that many are offered")
        return self._options[term]

    def _case_options(self, case: Case, on_narrow: OnNarrow) -> Iterator[Option]:
        match case:
            case Values(allowed):
                yield from map(Option, _value_options(allowed, on_narrow))
            case Number():
                yield from map(Option, numbers.options(case, on_narrow))
            case Text():
                yield from map(Option, self.solver.strings.options(case, on_narrow))
            case Array():
                yield from map(_array_option, arrays.layouts(case, self.solver, on_narrow))
            case Object():
                yield from map(_object_option, ObjectPlanner(self.solver, on_narrow).layouts(case))

    def _write(self, term: Term, depth: int) -> Json:
        """A container is written in place at its first use, and moved to `$defs` at its second."""
        self.solver.work_limit.spend(WRITE_STEPS)
        if depth > MAX_DEPTH:
            raise RecursionError
        if term in self._written:
            return self._share(term) if self._has_children(term) else self._written[term]
        schema = self._written[term] = {}
        options = [option.schema for option in self.options(term) if all(map(self.is_satisfiable, option.needs))]
        self.solver.work_limit.spend(WRITE_STEPS * (len(options) - 1))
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
            return self._write(term, depth) if self.is_satisfiable(term) else False

        schema = dict(option)
        for keyword, child in option.items():
            if keyword in ("properties", "patternProperties"):
                # Beside patterns, a forbidden property is still listed, as `false`, so that no pattern offers its name.
                reserves = keyword == "properties" and "patternProperties" in option
                schema[keyword] = {name: write(t) for name, t in child.items() if reserves or self.is_satisfiable(t)}
            elif keyword == "prefixItems":
                schema[keyword] = list(map(write, child))
            elif isinstance(child, tuple):
                schema[keyword] = write(child)
        return schema


def _value_options(allowed: tuple[FrozenValue, ...], on_narrow: OnNarrow) -> Iterator[Json]:
    values = [thaw(frozen) for frozen in allowed if _is_writable(frozen)]
    if len(values) < len(allowed):
        on_narrow(("enum", "const"), "holds a number too large to write exactly, which is not offered")
    if values == [None]:
        yield {"type": "null"}
    elif len(values) == 2 and all(isinstance(value, bool) for value in values):
        yield {"type": "boolean"}
    elif values:
        yield {"enum": values}


def _is_writable(frozen: FrozenValue) -> bool:
    kind, content = frozen
    if kind in ("array", "object"):
        return all(_is_writable(part if kind == "array" else part[1]) for part in content)
    return kind != "number" or abs(content) <= numbers.EXACT


def _array_option(case: Array) -> Option:
    schema: Json = {"type": "array"}
    if case.prefix:
        schema["prefixItems"] = list(case.prefix[: case.most])
    schema["items"] = case.rest if case.most is None or case.most > len(case.prefix) else False
    if case.least:
        schema["minItems"] = case.least
    if case.most is not None:
        schema["maxItems"] = max(case.least, min(case.most, MAX_ITEMS))
    return Option(schema, tuple(map(case.item, range(min(case.least, len(case.prefix) + 1)))))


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
