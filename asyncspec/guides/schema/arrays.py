"""Array cases as a guide can offer them: a term for each place, and bounds on the length."""

from collections.abc import Iterator
from itertools import combinations, islice

from msgspec.structs import replace

from asyncspec.guides.schema.listing import few_values
from asyncspec.guides.schema.problems import OnNarrow
from asyncspec.guides.schema.solver import SubsetSolver
from asyncspec.guides.schema.terms import ANY, Array, Contains, Values, both, negated

MAX_LAYOUTS = 128
MAX_PLACES = 64  # places that `contains` can add to the schema's own prefix, besides SPARE_PLACES
SPARE_PLACES = 4  # extra places, beyond the earliest ones, where an item that `contains` asks for may stand


def layouts(array: Array, solver: SubsetSolver, on_narrow: OnNarrow) -> list[Array]:
    needs_rewriting = array.contains or array.unique or array.has_duplicates
    is_empty = solver.superset.is_empty_case(array) if needs_rewriting else not array.fits(array.least)
    if is_empty:
        return []
    if array.has_duplicates:
        on_narrow(("uniqueItems",), "cannot be negated")
        return []
    array = replace(array, contains=tuple(count for count in array.contains if count.least or count.most is not None))
    if not all(count.fits(count.least) for count in array.contains):
        return []
    if counted := _counted(array):
        [count] = counted.contains
        pool = few_values(count.term, count.least, solver) if array.unique else None
        return [counted] if pool is None or len(pool) >= count.least else []
    found = [replace(array, contains=())]
    for count in array.contains:
        placed = (part for layout in found for part in _place(layout, count, on_narrow))
        found = _limited((part for part in placed if not solver.superset.is_empty_case(part)), "contains", on_narrow)
    if array.unique:
        found = _limited((part for layout in found for part in _never_short(layout, solver)), "uniqueItems", on_narrow)
    return found


def _limited(layouts: Iterator[Array], keyword: str, on_narrow: OnNarrow) -> list[Array]:
    found = list(islice(layouts, MAX_LAYOUTS + 1))
    if len(found) > MAX_LAYOUTS:
        on_narrow((keyword,), f"is met in the first {MAX_LAYOUTS} ways")
    return found[:MAX_LAYOUTS]


def _counted(array: Array) -> Array | None:
    """The case as a shape that counts its matching items wherever they stand, if nothing else depends on a place."""
    if len(array.contains) != 1 or array.prefix or array.most is not None:
        return None
    [count] = array.contains
    if count.start or array.least > count.least or (count.most or count.least) > MAX_PLACES:
        return None
    others = array.rest if count.most is None else both(array.rest, negated(count.term))
    return replace(array, rest=others, contains=(replace(count, term=both(array.rest, count.term)),))


def _place(array: Array, count: Contains, on_narrow: OnNarrow) -> Iterator[Array]:
    """A case for each choice of places for the items that `contains` counts.

    With a `maxContains`, the items in all other places must fail its term.
    """
    end = max(len(array.prefix), count.start) + min(count.least, MAX_PLACES) + SPARE_PLACES
    if array.most is not None and array.most <= (MAX_PLACES if (count.most or count.least) == 1 else end):
        end = array.most
    elif count.least or count.most:
        on_narrow(("contains",), f"is met within the first {end} items")
    others = ANY if count.most is None else negated(count.term)
    for number in range(count.least, 1 + min(end, count.least if count.most is None else count.most)):
        for places in islice(combinations(range(count.start, end), number), MAX_LAYOUTS + 1):
            length = places[-1] + 1 if places else 0
            added = [
                count.term if index in places else others if index >= count.start else ANY
                for index in range(max(length, len(array.prefix), count.start))
            ]
            prefix = tuple(both(array.item(index), term) for index, term in enumerate(added))
            yield replace(array, least=max(array.least, length), prefix=prefix, rest=both(array.rest, others))


def _never_short(array: Array, solver: SubsetSolver) -> Iterator[Array]:
    """Splits a case with `uniqueItems` until earlier items cannot use up the values of a place that must be filled.

    The guide compares only the item that is being written, so it would not see that coming.
    """
    solver.work_limit.spend()
    rest = few_values(array.rest, array.least, solver) if array.least > len(array.prefix) + 1 else None
    if rest is not None and len(rest) < array.least - len(array.prefix):
        return
    for place in range(1, array.least if array.prefix else 0):
        pool = few_values(array.item(place), place, solver)
        if pool is None:
            continue
        earlier = [array.item(index) for index in range(place)]
        if len(pool) > sum(any(solver.accepts(term, frozen) for frozen in pool) for term in earlier):
            continue
        for frozen in pool:  # each value in turn is kept for this place
            value = (Values((frozen,)),)
            others = [both(term, negated(value)) for term in earlier]
            split = replace(array, prefix=(*others, value, *array.prefix[place + 1 :]))
            if not solver.superset.is_empty_case(split):
                yield from _never_short(split, solver)
        return
    yield array
