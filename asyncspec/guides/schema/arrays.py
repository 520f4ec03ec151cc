"""Array shapes as llguidance can enforce them: a term for each place, and bounds on the length."""

from collections.abc import Iterator
from itertools import combinations, islice, permutations
from math import perm

from msgspec.structs import replace

from asyncspec.guides.schema import numbers
from asyncspec.guides.schema.losses import Lose
from asyncspec.guides.schema.solver import Inner
from asyncspec.guides.schema.terms import ANY, Array, Contains, Key, Number, Term, Values, both, negated

MAX_LAYOUTS = 128
MAX_PLACES = 64  # that get a term of their own, beyond the schema's prefix
SPARE_PLACES = 4  # where an item that `contains` asks for may stand, beyond the earliest


def layouts(shape: Array, solver: Inner, lose: Lose) -> list[Array]:
    """Parts of the shape that need no `contains`, `unique` or `repeats`."""
    if solver.outer.is_void(shape) if shape.contains or shape.unique or shape.repeats else not shape.fits(shape.least):
        return []
    found = [replace(shape, contains=())]
    for count in shape.contains:
        placed = (part for layout in found for part in _place(layout, count, lose))
        found = list(islice((part for part in placed if not solver.outer.is_void(part)), MAX_LAYOUTS))
    if shape.repeats:
        lose(("uniqueItems",), "cannot be negated")
        return []
    if shape.unique:
        found = list(islice((part for layout in found for part in _distinct(layout, solver, lose)), MAX_LAYOUTS))
    return found


def _place(shape: Array, count: Contains, lose: Lose) -> Iterator[Array]:
    """Each choice of places for the counted items. Under a maximum, no other item may be one."""
    end = max(len(shape.prefix), count.start) + min(count.least, MAX_PLACES) + SPARE_PLACES
    if shape.most is not None and shape.most <= end:
        end = shape.most
    elif count.least or count.most:
        lose(("contains",), f"is met within the first {end} items")
    others = ANY if count.most is None else negated(count.term)
    for number in range(count.least, 1 + min(end, count.least if count.most is None else count.most)):
        for places in islice(combinations(range(count.start, end), number), MAX_LAYOUTS):
            length = places[-1] + 1 if places else 0
            added = [
                count.term if index in places else others if index >= count.start else ANY
                for index in range(max(length, len(shape.prefix), count.start))
            ]
            prefix = tuple(both(shape.item(index), term) for index, term in enumerate(added))
            yield replace(shape, least=max(shape.least, length), prefix=prefix, rest=both(shape.rest, others))


def _distinct(shape: Array, solver: Inner, lose: Lose) -> Iterator[Array]:
    """No grammar can compare two items. So list the orders of a few values, or else stop after one item."""
    longest = _longest(shape, solver)
    pools = [_listed(term, solver) for term in (*shape.prefix, shape.rest)]
    if longest is not None and longest <= 1:
        yield shape
    elif None in pools:
        if shape.least > 1:
            lose(("uniqueItems",), "needs to compare items that have too many possible values")
        else:
            lose(("uniqueItems",), "is met by limiting the length to 1")
            yield replace(shape, most=1)
    else:
        values = list(dict.fromkeys(key for pool in pools for key in pool or ()))
        yield from _orders(shape, values, len(values) if longest is None else min(longest, len(values)), lose)


def _orders(shape: Array, values: list[Key], longest: int, lose: Lose) -> Iterator[Array]:
    """An order stands for its beginnings too, and its last place takes any value that is left."""
    if longest < shape.least:
        return
    length = next((size for size in range(longest) if perm(len(values), size) > MAX_LAYOUTS), longest)
    if length < longest:
        lose(("uniqueItems",), f"is met by limiting the length to {max(length, shape.least)}")
    if length < shape.least:  # too many orders, so each place gets its own share of the values
        choices = [[tuple(values[place :: shape.least]) for place in range(shape.least)]]
    else:
        starts = permutations(values, max(length - 1, 0))
        choices = [[*((key,) for key in start), tuple(key for key in values if key not in start)] for start in starts]
    for places in choices:
        prefix = tuple(both(shape.item(index), (Values(keys),)) for index, keys in enumerate(places))
        yield replace(shape, prefix=prefix, most=max(length, shape.least))


def _longest(shape: Array, solver: Inner) -> int | None:
    ends = [index for index in range(len(shape.prefix) + 1) if solver.outer.is_empty(shape.item(index))]
    return min(ends + ([] if shape.most is None else [shape.most]), default=None)


def _listed(term: Term, solver: Inner) -> list[Key] | None:
    """Every value of the term, if they can be listed."""
    keys: list[Key] = []
    for shape in solver.cases(term):
        if isinstance(shape, Values):
            keys += shape.keys
        elif isinstance(shape, Number) and (values := numbers.listed(shape, MAX_LAYOUTS)) is not None:
            keys += [("number", value) for value in values]
        else:
            return None
    return keys
