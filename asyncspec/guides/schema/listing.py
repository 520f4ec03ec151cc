"""Lists a term's values where they are few, since an array with `uniqueItems` can run out of them."""

import math
from collections.abc import Iterable, Iterator
from itertools import count, product, takewhile

from asyncspec.guides.schema import numbers
from asyncspec.guides.schema.solver import SubsetSolver
from asyncspec.guides.schema.terms import Array, Case, FrozenValue, Number, Object, Pairs, Term, Text, Values

_MAX_DEPTH = 4
_SPARE = 256  # candidates beyond the limit, since the rest of the term may rule many out


class _ManyError(Exception):
    pass


def few_values(term: Term, limit: int, solver: SubsetSolver) -> list[FrozenValue] | None:
    """Every value of the term, or None if there are more than `limit`, or too many candidates to tell."""
    try:
        found = _Lister(solver, limit + _SPARE).values(term, 0)
    except _ManyError:
        return None
    return found if len(found) <= limit else None


class _Lister:
    def __init__(self, solver: SubsetSolver, limit: int) -> None:
        self.solver = solver
        self.limit = limit

    def values(self, term: Term, depth: int) -> list[FrozenValue]:
        found: dict[FrozenValue, None] = {}
        for case in self.solver.cases(term):
            found |= dict.fromkeys(v for v in self._candidates(case, depth + 1) if self.solver.accepts((case,), v))
        return list(found)

    def _candidates(self, case: Case, depth: int) -> Iterable[FrozenValue]:
        match case:
            case Values(allowed):
                return allowed
            case Number() if (listed := numbers.listed(case, self.limit)) is not None:
                return [("number", number) for number in listed]
            case Text() if (texts := self.solver.strings.listed(case, self.limit)) is not None:
                return [("string", text) for text in texts]
            case Array() if depth <= _MAX_DEPTH:
                return self._arrays(case, depth)
            case Object() if depth <= _MAX_DEPTH:
                return self._objects(case, depth)
        raise _ManyError

    def _arrays(self, case: Array, depth: int) -> Iterator[FrozenValue]:
        pools: list[list[FrozenValue]] = []
        for size in takewhile(lambda size: case.most is None or size <= case.most, count()):
            pools += [self.values(case.item(size - 1), depth)] if size else []
            if not all(pools) or (case.unique and size > len({frozen for pool in pools for frozen in pool})):
                return
            if size > self.limit or math.prod(map(len, pools)) > self.limit:
                raise _ManyError
            yield from (("array", items) for items in product(*pools))

    def _objects(self, case: Object, depth: int) -> Iterator[FrozenValue]:
        if case.most != len(case.required) and self.solver.superset.key_groups(case, closed=case.declares):
            raise _ManyError
        pools = []
        for name in case.properties | dict.fromkeys(case.required):
            members = [((name, frozen),) for frozen in self.values(self.solver.member_term(case, name), depth)]
            pools.append(members if name in case.required else [*members, ()])
        if math.prod(map(len, pools)) > self.limit:
            raise _ManyError
        return (("object", Pairs(sum(members, ()))) for members in product(*pools))
