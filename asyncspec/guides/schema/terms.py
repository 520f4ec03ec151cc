"""The two forms that a schema takes on its way to a grammar.

A term means what the schema means, with its and, or and not. A case is one alternative of a term, with no such logic at
its top: a list of values, or constraints on one JSON type.

A case's children are terms again, and are solved only on demand, so recursion needs no special care.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cached_property
from typing import Any

from msgspec import Struct

from asyncspec.guides.schema.patterns import Pattern

Term = tuple["Clause", ...]  # all of them hold
ANY: Term = ()


class Subschema:
    """A schema object of the document, read on first use."""

    def __init__(self, contents: dict[str, Any], read: Callable[[], Term]) -> None:
        self.contents = contents
        self._read = read

    @cached_property
    def term(self) -> Term:
        return self._read()


class Either(Struct, frozen=True, cache_hash=True):
    options: tuple[Term, ...]
    exclusive: bool = False  # exactly one holds


class Not(Struct, frozen=True, cache_hash=True):
    term: Term


class Kinds(Struct, frozen=True):
    names: frozenset[str]  # JSON types; "integer" is not one


class Values(Struct, frozen=True, cache_hash=True, dict=True):
    """Exactly these values. It is both a clause and a case."""

    allowed: tuple["FrozenValue", ...]

    @cached_property
    def allowed_set(self) -> frozenset["FrozenValue"]:
        return frozenset(self.allowed)


class Number(Struct, frozen=True, kw_only=True):
    # Each bound has a flag, chosen so that comparing tuples finds the stricter: `low` is (bound, exclusive), and `high`
    # is (bound, inclusive).
    low: tuple[Fraction | float, bool] = (-math.inf, False)
    high: tuple[Fraction | float, bool] = (math.inf, True)
    step: Fraction | None = None  # multipleOf
    avoided_steps: tuple[Fraction, ...] = ()  # negated multipleOf
    excluded: tuple[Fraction, ...] = ()


class Sized(Struct, frozen=True, kw_only=True, cache_hash=True):
    least: int = 0
    most: int | None = None

    def fits(self, size: int) -> bool:
        return self.least <= size and (self.most is None or size <= self.most)


class Text(Sized, frozen=True, kw_only=True):
    patterns: tuple[tuple[Pattern, bool], ...] = ()  # each with True if it must match, False if it must not
    excluded: tuple[str, ...] = ()


class Contains(Sized, frozen=True, kw_only=True):
    """How many of the items from `start` on satisfy the term."""

    term: Term
    start: int = 0


class Array(Sized, frozen=True, kw_only=True):
    prefix: tuple[Term, ...] = ()
    rest: Term = ANY
    contains: tuple[Contains, ...] = ()
    unique: bool = False
    has_duplicates: bool = False  # negated uniqueItems

    def item(self, index: int) -> Term:
        return self.prefix[index] if index < len(self.prefix) else self.rest


class Members(Struct, frozen=True):
    """The members whose key satisfies one term, and a term for their values."""

    key: Term
    value: Term


class Properties(dict[str, Term]):
    """Never changed once made. Its order is that of the reply."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self.items()))


class Object(Sized, frozen=True, kw_only=True):
    properties: Properties = Properties()
    required: tuple[str, ...] = ()
    # Rules that every member with a matching key obeys: patternProperties, additionalProperties and propertyNames.
    every: tuple[Members, ...] = ()
    some: tuple[Members, ...] = ()  # negated rules: for each, some member must satisfy both its key and its value
    declares: bool = False  # the schema lists properties, so a key that it does not mention is not offered


Typed = Number | Text | Array | Object  # as a clause, each accepts every value of the other JSON types
Case = Values | Typed
Clause = Subschema | Either | Not | Kinds | Case
# A value's JSON type and a hashable form of it. Two are equal exactly when JSON Schema calls the values equal.
FrozenValue = tuple[str, Any]

NOTHING: Term = (Either(()),)
KIND_OF: dict[type, str] = {Number: "number", Text: "string", Array: "array", Object: "object"}


class Pairs(tuple[tuple[str, FrozenValue], ...]):
    """An object's members, in order but compared without it."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pairs) and set(self) == set(other)

    def __hash__(self) -> int:
        return hash(frozenset(self))


def freeze(value: Any) -> FrozenValue:
    match value:
        case str():
            return "string", value
        case bool():
            return "boolean", value
        case int() | float():
            return "number", exact(value)
        case list():
            return "array", tuple(map(freeze, value))
        case dict():
            return "object", Pairs((name, freeze(member)) for name, member in value.items())
    return "null", None


def exact(number: int | float) -> Fraction:
    """The decimal that was written, not the binary fraction nearest to it.

    A large float is the integer that it equals, since that is what Python compares other integers with.
    """
    if isinstance(number, float) and not math.isfinite(number):
        raise ValueError(f"holds {number}, which is not a JSON number")
    return Fraction(number if number % 1 == 0 else repr(number))


def both(first: Term, second: Term) -> Term:
    return tuple(dict.fromkeys(first + second)) if first and second else first or second


def either(*options: Term) -> Term:
    return options[0] if len(options) == 1 else (Either(options),)


def negated(term: Term) -> Term:
    if len(term) == 1 and isinstance(term[0], Not):
        return term[0].term
    return ANY if term == NOTHING else (Not(term),) if term else NOTHING


def only(case: Typed) -> Term:
    """The term for exactly this case's values, which excludes the other JSON types."""
    return Kinds(frozenset([KIND_OF[type(case)]])), case


def clauses_within(term: Term) -> list[Clause]:
    """Every clause about the term's own value, not its children's, under any and, or or not; outermost first."""
    found = list(term)
    seen = set(found)
    for clause in found:
        match clause:
            case Subschema() | Not():
                inner = list(clause.term)
            case Either(options):
                inner = [part for option in options for part in option]
            case _:
                continue
        found += [part for part in dict.fromkeys(inner) if part not in seen]
        seen.update(inner)
    return found
