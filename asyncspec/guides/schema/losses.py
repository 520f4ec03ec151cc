"""What could not be kept of a schema, and which keyword to name for it."""

from collections.abc import Callable
from typing import Any

from asyncspec.guides.schema.terms import Subschema, Term, clauses_within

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
    schemas = [clause.contents for clause in clauses_within(term) if isinstance(clause, Subschema)]
    found = (Loss(schema, keyword, reason) for keyword in keywords + LOGIC for schema in schemas if keyword in schema)
    return next(found, None)
