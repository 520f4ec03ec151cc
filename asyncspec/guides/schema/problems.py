"""Keywords that cannot be enforced as written, and how to find the one to name in a note or an error."""

from collections.abc import Callable
from typing import Any

from asyncspec.guides.schema.terms import Subschema, Term, clauses_within

COMBINATORS = ("oneOf", "not", "if", "dependencies", "dependentSchemas", "dependentRequired", "anyOf", "allOf")

# Called when valid values are left out, with the keywords that may be the cause and a KeywordProblem's reason.
OnNarrow = Callable[[tuple[str, ...], str], None]


class KeywordProblem(Exception):
    """A keyword that is not enforced as written. The reason is a clause with the keyword as its subject."""

    def __init__(self, schema: dict[str, Any], keyword: str, reason: str) -> None:
        super().__init__(reason)
        self.schema = schema
        self.keyword = keyword
        self.reason = reason


def blame(term: Term, keywords: tuple[str, ...], reason: str) -> KeywordProblem | None:
    """Names the first of `keywords` that is in one of the term's schemas, or failing that the first combinator."""
    schemas = [clause.contents for clause in clauses_within(term) if isinstance(clause, Subschema)]
    found = (
        KeywordProblem(schema, keyword, reason)
        for keyword in keywords + COMBINATORS
        for schema in schemas
        if keyword in schema
    )
    return next(found, None)
