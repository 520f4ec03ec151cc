"""What could not be kept of a schema, and which keyword to name for it."""

from collections.abc import Callable, Iterator
from typing import Any

from asyncspec.guides.schema.terms import Either, Not, Subschema, Term

LOGIC = ("oneOf", "not", "if", "dependencies", "dependentSchemas", "dependentRequired", "anyOf", "allOf")

Lose = Callable[[tuple[str, ...], str], None]  # takes the keywords that may be the cause, and a Loss's reason


class Loss(Exception):
    """A keyword that is not enforced as written. The reason is a clause with the keyword as its subject."""

    def __init__(self, schema: dict[str, Any], keyword: str, reason: str) -> None:
        super().__init__(reason)
        self.schema = schema
        self.keyword = keyword
        self.reason = reason


def blame(term: Term, keywords: tuple[str, ...], reason: str) -> Loss | None:
    """The first of the keywords, or else of those that combine schemas, which the term was read from."""
    schemas = [subschema.contents for subschema in _sources(term, set())]
    found = (Loss(schema, keyword, reason) for keyword in keywords + LOGIC for schema in schemas if keyword in schema)
    return next(found, None)


def _sources(term: Term, seen: set[Subschema]) -> Iterator[Subschema]:
    for clause in term:
        match clause:
            case Subschema() if clause not in seen:
                seen.add(clause)
                yield clause
                yield from _sources(clause.term, seen)
            case Not(inner):
                yield from _sources(inner, seen)
            case Either(options):
                yield from _sources(sum(options, ()), seen)
