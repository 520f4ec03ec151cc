"""Array cases as llguidance can enforce them: a term for each place, and bounds on the length."""

from collections.abc import Iterator
from itertools import combinations, islice, permutations
from math import perm

from msgspec.structs import replace

from asyncspec.guides.schema import numbers
from asyncspec.guides.schema.problems import OnNarrow
from asyncspec.guides.schema.solver import SubsetSolver
from asyncspec.guides.schema.terms import ANY, Array, Contains, FrozenValue, Number, Term, Values, both, negated

MAX_LAYOUTS = 128
MAX_PLACES = 64  # places that `contains` can add to the schema's own prefix, besides SPARE_PLACES
SPARE_PLACES = 4  # extra places, beyond the earliest ones, where an item that `contains` asks for may stand


def layouts(array: Array, solver: SubsetSolver, on_narrow: OnNarrow) -> list[Array]:
    """Subsets of the case that llguidance can enforce without `contains`, `unique` or `has_duplicates`."""
    needs_rewriting = array.contains or array.unique or array.has_duplicates
    is_empty = solver.superset.is_empty_case(array) if needs_rewriting else not array.fits(array.least)
    if is_empty:
        return []
    found = [replace(array, contains=())]
    for count in array.contains:
        placed = (part for layout in found for part in _place(layout, count, on_narrow))
        found = list(islice((part for part in placed if not solver.superset.is_empty_case(part)), MAX_LAYOUTS))
    if array.has_duplicates:
        on_narrow(("uniqueItems",), "cannot be negated")
        return []
    if array.unique:
        found = list(islice((part for layout in found for part in _distinct(layout, solver, on_narrow)), MAX_LAYOUTS))
    return found


def _place(array: Array, count: Contains, on_narrow: OnNarrow) -> Iterator[Array]:
    """A case for each choice of places for the items that `contains` counts.

    With a `maxContains`, the items in all other places must fail its term.
    """
    end = max(len(array.prefix), count.start) + min(count.least, MAX_PLACES) + SPARE_PLACES
    if array.most is not None and array.most <= end:
        end = array.most
    elif count.least or count.most:
        on_narrow(("contains",), f"is met within the first {end} items")
    others = ANY if count.most is None else negated(count.term)
    for number in range(count.least, 1 + min(end, count.least if count.most is None else count.most)):
        for places in islice(combinations(range(count.start, end), number), MAX_LAYOUTS):
            length = places[-1] + 1 if places else 0
            added = [
                count.term if index in places else others if index >= count.start else ANY
                for index in range(max(length, len(array.prefix), count.start))
            ]
            prefix = tuple(both(array.item(index), term) for index, term in enumerate(added))
            yield replace(array, least=max(array.least, length), prefix=prefix, rest=both(array.rest, others))


def _distinct(array: Array, solver: SubsetSolver, on_narrow: OnNarrow) -> Iterator[Array]:
    """Enforces `uniqueItems`, although no grammar can compare two items.

    If the items have few possible values, it lists their permutations. Otherwise it allows only one item.
    """
    longest = _longest(array, solver)
    pools = [_listed(term, solver) for term in (*array.prefix, array.rest)]
    if longest is not None and longest <= 1:
        yield array
    elif None in pools:
        if array.least > 1:
            on_narrow(("uniqueItems",), "needs to compare items that have too many possible values")
        else:
            on_narrow(("uniqueItems",), "is met by limiting the length to 1")
            yield replace(array, most=1)
    else:
        values = list(dict.fromkeys(frozen for pool in pools for frozen in pool or ()))
        longest = len(values) if longest is None else min(longest, len(values))
        yield from _permutations(array, values, longest, on_narrow)


def _permutations(array: Array, values: list[FrozenValue], longest: int, on_narrow: OnNarrow) -> Iterator[Array]:
    """A case for each permutation of the values.

    Each case also allows its own prefixes, and its last place allows any unused value, so fewer cases are needed.
    """
    if longest < array.least:
        return
    length = next((size for size in range(longest) if perm(len(values), size) > MAX_LAYOUTS), longest)
    if length < longest:
        on_narrow(("uniqueItems",), f"is met by limiting the length to {max(length, array.least)}")
    if length < array.least:  # too many permutations, so each place gets its own share of the values
        choices = [[tuple(values[place :: array.least]) for place in range(array.least)]]
    else:
        starts = permutations(values, max(length - 1, 0))
        choices = [
            [*((frozen,) for frozen in start), tuple(frozen for frozen in values if frozen not in start)]
            for start in starts
        ]
    for places in choices:
        prefix = tuple(both(array.item(index), (Values(allowed),)) for index, allowed in enumerate(places))
        yield replace(array, prefix=prefix, most=max(length, array.least))


def _longest(array: Array, solver: SubsetSolver) -> int | None:
    ends = [index for index in range(len(array.prefix) + 1) if solver.superset.is_empty(array.item(index))]
    return min(ends + ([] if array.most is None else [array.most]), default=None)


def _listed(term: Term, solver: SubsetSolver) -> list[FrozenValue] | None:
    """Every value of the term, if they can be listed."""
    allowed: list[FrozenValue] = []
    for case in solver.cases(term):
        if isinstance(case, Values):
            allowed += case.allowed
        elif isinstance(case, Number) and (values := numbers.listed(case, MAX_LAYOUTS)) is not None:
            allowed += [("number", value) for value in values]
        else:
            return None
    return allowed
