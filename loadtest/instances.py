"""Rewrites a valid instance as a guide would offer it: without undeclared keys, and with required keys in order."""

from typing import Any

from asyncspec.guides.schema import Prepared, prepare
from asyncspec.guides.schema.document import Document
from asyncspec.guides.schema.reader import Reader
from asyncspec.guides.schema.shapes import Layout
from asyncspec.guides.schema.solver import SubsetSolver
from asyncspec.guides.schema.terms import Array, Object, Term, clauses_within, freeze
from asyncspec.guides.schema.work_limit import WorkLimit
from asyncspec.types.constraint import Schema


def as_offered(value: Any, schema: Schema) -> Any:
    """The value without the keys that `schema` declares in none of its branches. Optional keys stay where they are."""
    root = Reader(Document(schema), set(), lambda _: None).root()
    prepared = prepare(schema)
    return _ordered(_declared(value, root, SubsetSolver(WorkLimit())), prepared.root, prepared)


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


def _ordered(value: Any, term: Term, prepared: Prepared) -> Any:
    """In the order of the first shape that it fits."""

    def fits(part: Any, term: Term) -> bool:
        return SubsetSolver(WorkLimit()).accepts(term, freeze(part))

    for shape in prepared.shapes.get(term, ()):
        if isinstance(shape, Array) and isinstance(value, list):
            if shape.fits(len(value)) and all(fits(item, shape.item(at)) for at, item in enumerate(value)):
                return [_ordered(item, shape.item(at), prepared) for at, item in enumerate(value)]
        elif isinstance(shape, Layout) and isinstance(value, dict) and value.keys() >= {*shape.required, *shape.loose}:
            groups = shape.wanted + shape.free
            free = {name: [g.value for g in groups if name not in g.keys[0].excluded] for name in value}
            options = free | {name: [term] for name, term in shape.named.items()}
            terms = {name: [term for term in options[name] if fits(member, term)] for name, member in value.items()}
            if all(terms.values()):
                required = iter(shape.required)
                names = [next(required) if name in shape.required else name for name in value if name in shape.named]
                names += [name for name in value if name not in shape.named]
                return {name: _ordered(value[name], terms[name][0], prepared) for name in names}
    return value
