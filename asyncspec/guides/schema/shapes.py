"""What a guide offers for one value: a list of shapes, each simple enough to be written as a grammar.

A shape's members and items are terms, and `Prepared.shapes` has the shapes of each of those in turn.
"""

from fractions import Fraction

from msgspec import Struct

from asyncspec.guides.schema.patterns.tree import Node
from asyncspec.guides.schema.terms import Array, Term

Bound = Fraction | float  # a float is an infinity


class Listed(Struct, frozen=True):
    values: tuple[str | Fraction | bool | None, ...]
    integers: bool = False  # a whole number is written as an integer, never as 2.0


class Range(Struct, frozen=True):
    """The multiples of `step` between closed bounds, of which there is at least one."""

    low: Bound
    high: Bound
    step: Fraction | None
    integers: bool  # they are written as integers; otherwise, with a point or an exponent
    clipped: bool = False  # the schema's own bounds are wider


class Strings(Struct, frozen=True):
    patterns: tuple[Node, ...] = ()  # each matches the whole string, and has no assertion or lookahead
    least: int = 0
    most: int | None = None
    excluded: tuple[str, ...] = ()


class Group(Struct, frozen=True):
    """Members whose keys the schema does not name."""

    keys: tuple[Strings, ...]
    value: Term
    size: int  # how many keys there are, counted only as far as the object needs


class Layout(Struct, frozen=True):
    """An object. Its required keys come in order, then one key of each wanted group, then any free keys.

    Any other named key may stand anywhere.
    """

    named: dict[str, Term]
    required: tuple[str, ...]
    wanted: tuple[Group, ...] = ()
    free: tuple[Group, ...] = ()
    least: int = 0  # of the optional and free members together
    most: int | None = None
    loose: tuple[str, ...] = ()  # required too, but in no order

    @property
    def optional(self) -> list[str]:
        required = {*self.required, *self.loose}
        return [name for name in self.named if name not in required]


# An Array has no `has_duplicates`. If it has a `contains`, that is its only one, and it has no prefix and no `most`.
# Each of its items then satisfies either `rest` or, to be counted, the term of the `contains`.
Shape = Listed | Range | Strings | Array | Layout


def children(shape: Shape) -> list[Term]:
    match shape:
        case Array():
            tail = [shape.rest] if shape.most is None or shape.most > len(shape.prefix) else []
            return [*shape.prefix[: shape.most], *tail, *(count.term for count in shape.contains)]
        case Layout():
            return [*shape.named.values(), *(group.value for group in shape.wanted + shape.free)]
    return []
