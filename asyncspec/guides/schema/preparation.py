"""From a user's schema to one that llguidance enforces."""

from typing import Any

from msgspec import Struct

from asyncspec.constraint import Schema
from asyncspec.errors import RequestError


class Prepared(Struct, frozen=True):
    schema: dict[str, Any]
    notes: list[str]


def prepare(schema: Schema, *, relax: bool = False) -> Prepared:
    if schema is False:
        raise RequestError("No value satisfies the schema.")
    return Prepared({} if schema is True else schema, [])
