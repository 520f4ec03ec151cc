"""Rewrites a valid instance as a guide would offer it: without undeclared keys, and with the keys in its order."""

from contextlib import suppress
from typing import Any

from asyncspec.guides.schema import Validator, prepare
from asyncspec.guides.schema.document import Document
from asyncspec.guides.schema.patterns import read_pattern
from asyncspec.guides.schema.reader import Reader
from asyncspec.guides.schema.solver import SubsetSolver
from asyncspec.guides.schema.terms import Array, Object, Term, clauses_within
from asyncspec.guides.schema.work_limit import WorkLimit
from asyncspec.types.constraint import Schema
from asyncspec.types.errors import GuideError


def as_offered(value: Any, schema: Schema) -> Any:
    """The value without the keys that `schema` declares in none of its branches, in the order of the guide."""
    root = Reader(Document(schema), set(), lambda _: None).root()
    prepared = prepare(schema).schema
    return _ordered(_declared(value, root, SubsetSolver(WorkLimit())), prepared, prepared.get("$defs", {}))


def _declared(value: Any, term: Term, solver: SubsetSolver) -> Any:
    """The value without undeclared keys. `term` mixes the clauses of all branches, so it is read, never solved."""
    if isinstance(value, list):
        arrays = [clause for clause in clauses_within(term) if isinstance(clause, Array)]
        return [_declared(item, sum((a.item(at) for a in arrays), ()), solver) for at, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    objects = [clause for clause in clauses_within(term) if isinstance(clause, Object)]
    named = {name for obj in objects for name in (*obj.properties, *obj.required)}
    rules = [rule for obj in objects for rule in obj.every]
    closed = any(obj.declares for obj in objects)
    return {
        name: _declared(member, sum((solver.member_term(obj, name) for obj in objects), ()), solver)
        for name, member in value.items()
        if not closed or name in named or any(solver.rule_applies(rule, name) for rule in rules)
    }


def _ordered(value: Any, schema: Any, definitions: dict[str, Any]) -> Any:
    if not isinstance(value, dict | list) or not isinstance(schema, dict):
        return value
    if "$ref" in schema:
        return _ordered(value, definitions[schema["$ref"].rpartition("/")[2]], definitions)
    for option in schema.get("anyOf", ()):
        with suppress(GuideError):
            Validator(option | {"$defs": definitions}).check(value)
            return _ordered(value, option, definitions)
    if "enum" in schema:
        return next((listed for listed in schema["enum"] if listed == value), value)
    if isinstance(value, list):
        places = schema.get("prefixItems", []) + [schema.get("items")] * len(value)
        return [_ordered(item, place, definitions) for item, place in zip(value, places, strict=False)]
    names = [name for name in schema.get("properties", {}) | value if name in value]
    return {name: _ordered(value[name], _member(schema, name), definitions) for name in names}


def _member(schema: dict[str, Any], name: str) -> Any:
    groups = schema.get("patternProperties", {})
    matching = (groups[source] for source in groups if read_pattern(source).search(name, lambda _: None))
    return schema.get("properties", {}).get(name) or next(matching, schema.get("additionalProperties"))
