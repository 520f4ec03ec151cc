"""Turns a term into its cases: a list of shapes whose union it is.

Where that list would grow too long, the two solvers part ways. `Outer` skips a clause, so its cases hold every valid
value, and it can prove a term empty. `Inner` drops cases, so its cases hold only valid values, and they are served.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from asyncspec.guides.schema import numbers
from asyncspec.guides.schema.budget import Budget
from asyncspec.guides.schema.judge import Judge
from asyncspec.guides.schema.shapes import complement, meet, shape_of
from asyncspec.guides.schema.strings import Strings
from asyncspec.guides.schema.terms import (
    KIND_OF,
    Array,
    Clause,
    Either,
    Key,
    Kinds,
    Members,
    Not,
    Number,
    Object,
    Shape,
    Subschema,
    Term,
    Text,
    Typed,
    Values,
    both,
    key_of,
    negated,
    only,
)

MAX_CASES = 256  # of one value
EVERYTHING: list[Shape] = [Object(), Array(), Text(), Number(), Values(tuple(map(key_of, [True, False, None])))]
_RANKS: dict[type, int] = {Kinds: 0, Either: 2, Not: 3}

Tags = dict[str | None, set[Key]]  # the few values that a required member can have; under None, the value itself


class Solver(Judge, ABC):
    outer: "Outer"

    def __init__(self, budget: Budget, strings: Strings) -> None:
        super().__init__(budget, strings)
        self._cases: dict[Term, list[Shape]] = {}
        self._differences: dict[tuple[Shape, Term], list[Shape]] = {}

    @abstractmethod
    def _limit(self, before: list[Shape], after: Iterator[Shape]) -> list[Shape]:
        """At most MAX_CASES shapes, given those before a clause and, lazily, those after it."""

    def cases(self, term: Term) -> list[Shape]:
        if term not in self._cases:
            self._cases[term] = self._restrict(EVERYTHING, term)
        return self._cases[term]

    def _restrict(self, shapes: list[Shape], term: Term) -> list[Shape]:
        for clause in sorted(self._flatten(term, {}), key=_rank):
            self.budget.spend(3)
            if isinstance(clause, Either | Not):
                shapes = self._each(shapes, self._branch, clause)
            else:
                shapes = [found for shape in shapes if (found := self._meet(shape, clause)) is not None]
        return shapes

    def _flatten(self, term: Term, found: dict[Clause, bool]) -> list[Clause]:
        """A schema that is its own part, with no member or item between, raises RecursionError."""
        clauses: list[Clause] = []
        for clause in term:
            if clause not in found:
                clauses += self._flatten(clause.term, found) if isinstance(clause, Subschema) else [clause]
                found[clause] = True
        return clauses

    def _each(self, shapes: list[Shape], apply: Callable[[Shape, Any], Iterable[Shape]], to: Any) -> list[Shape]:
        return self._limit(shapes, _distinct(chain.from_iterable(apply(shape, to) for shape in shapes)))

    def _branch(self, shape: Shape, clause: Either | Not) -> list[Shape]:
        if isinstance(shape, Values):
            return self._filter(shape, (clause,))
        if isinstance(clause, Not):
            return self._subtract(shape, clause.term)
        found = (case for option in self.outer.branches(clause, shape) for case in self._restrict([shape], option))
        return self._gather(shape, found)

    def _gather(self, shape: Shape, parts: Iterator[Shape]) -> list[Shape]:
        """Parts of a shape, without the empty ones, and as one if one is the whole."""
        found = self._limit([shape], (part for part in _distinct(parts) if not self.outer.is_void(part)))
        return [shape] if shape in found else found

    def _meet(self, shape: Shape, clause: Clause) -> Shape | None:
        if isinstance(shape, Values):
            return next(iter(self._filter(shape, (clause,))), None)
        if isinstance(clause, Values):
            return next(iter(self._filter(clause, only(shape))), None)
        if isinstance(clause, Kinds):
            return shape if KIND_OF[type(shape)] in clause.names else None
        if isinstance(clause, type(shape)):
            self.budget.spend()
            self.budget.spend(len(shape.properties) // 4 if isinstance(shape, Object) else 0)
            return meet(shape, clause)
        return shape

    def _subtract(self, shape: Shape, term: Term) -> list[Shape]:
        if isinstance(shape, Values):
            return self._filter(shape, negated(term))
        if (shape, term) not in self._differences:
            if self.outer.are_disjoint(shape, term):
                found: list[Shape] = [shape]
            else:
                parts = (part for clause in self._flatten(term, {}) for part in self._violate(shape, clause))
                found = self._prefer(shape, self._gather(shape, parts))
            self._differences[shape, term] = found
        return self._differences[shape, term]

    def _violate(self, shape: Typed, clause: Clause) -> list[Shape]:
        """The parts of the shape that break the clause."""
        self.budget.spend()
        kind = KIND_OF[type(shape)]
        match clause:
            case Not(term):
                return self._restrict([shape], term)
            case Kinds(names):
                return [] if kind in names else [shape]
            case Either():
                return self._restrict([shape], tuple(map(Not, self.outer.branches(clause, shape))))
            case Values(keys) if isinstance(shape, Number | Text):
                return [meet(shape, type(shape)(never=tuple(content for name, content in keys if name == kind)))]
            case Values(keys):
                return self._restrict([shape], tuple(Not((shape_of(key),)) for key in keys if key[0] == kind))
        if not isinstance(clause, type(shape)):
            return []
        return [part for way in complement(clause) if (part := self._meet(shape, way)) is not None]

    def _prefer(self, shape: Shape, parts: list[Shape]) -> list[Shape]:
        return parts

    def _filter(self, values: Values, term: Term) -> list[Shape]:
        keys = tuple(key for key in values.keys if self.accepts(term, key))
        return [Values(keys)] if keys else []


class Outer(Solver):
    """Its proofs are sound, and False only means that none was found."""

    def __init__(self, budget: Budget, strings: Strings) -> None:
        super().__init__(budget, strings)
        self.outer = self
        self._empty: dict[Term, bool] = {}
        self._void: dict[Shape, bool] = {}

    def _limit(self, before: list[Shape], after: Iterator[Shape]) -> list[Shape]:
        found = list(islice(after, MAX_CASES + 1))
        return found if len(found) <= MAX_CASES else before

    def cases(self, term: Term) -> list[Shape]:
        if term in self._cases:
            return self._cases[term]
        self._cases[term] = EVERYTHING  # what a recursive schema may assume of itself meanwhile
        self._cases[term] = self._restrict(EVERYTHING, term)
        return self._cases[term]

    def is_empty(self, term: Term) -> bool:
        if term not in self._empty:
            self._empty[term] = False
            self._empty[term] = all(map(self.is_void, self.cases(term)))
        return self._empty[term]

    def are_disjoint(self, shape: Shape, term: Term) -> bool:
        shared = (case for other in self.cases(term) for case in self._overlap(shape, other))
        return all(map(self.is_void, shared))

    def branches(self, clause: Either, shape: Typed) -> Sequence[Term]:
        """Terms whose plain union is the clause, among values of the shape's type."""
        if not clause.exclusive:
            return clause.options
        branches = [(option, self._tags(option, type(shape))) for option in clause.options]
        live = [(option, tags) for option, tags in branches if tags is not None]
        self.budget.spend(len(live) ** 2 // 8)
        return [
            option + tuple(Not(rival) for rival, its in live if its is not tags and not _differ(tags, its))
            for option, tags in live
        ]

    def _tags(self, term: Term, kind: type[Typed]) -> Tags | None:
        """What tells most branches apart at a glance, or None if the term has no value of this type."""
        cases = [case for other in self.cases(term) for case in self._overlap(kind(), other)]
        if not cases:
            return None
        listed: dict[str | None, set[Key] | None] = {None: _listed(cases)}
        if len(cases) == 1 and isinstance(shape := cases[0], Object):
            listed |= {name: _listed(self.cases(self.member(shape, name))) for name in shape.required}
        return {name: keys for name, keys in listed.items() if keys is not None}

    def _overlap(self, a: Shape, b: Shape) -> list[Shape]:
        found = self._meet(a, b) if isinstance(b, Values | type(a)) else None
        return [] if found is None else [found]

    def is_void(self, shape: Shape) -> bool:
        self.budget.spend(3)
        if shape not in self._void:
            self._void[shape] = self._prove_void(shape)
        return self._void[shape]

    def _prove_void(self, shape: Shape) -> bool:
        match shape:
            case Values():
                return False
            case Number():
                return numbers.is_empty(shape)
            case _ if not shape.fits(shape.least):
                return True
            case Text():
                return self.strings.is_empty(shape)
            case Array():
                needed = map(shape.item, range(min(shape.least, len(shape.prefix) + 1)))
                missing = (self._lacks_item(shape, c.start, c.term) for c in shape.contains if c.least)
                return (shape.unique and shape.repeats) or any(map(self.is_empty, needed)) or any(missing)
        return (
            (shape.most is not None and len(shape.required) > shape.most)
            or any(self.is_empty(self.member(shape, name)) for name in shape.required)
            or any(self._lacks_member(shape, rule) for rule in shape.some)
        )

    def _lacks_item(self, shape: Array, start: int, term: Term) -> bool:
        return all(self.is_empty(both(item, term)) for item in (*shape.prefix[start:], shape.rest))

    def _lacks_member(self, shape: Object, wanted: Members) -> bool:
        terms = [self.member(shape, name) for name in shape.properties if self.names(wanted, name)]
        terms += [group.value for group in self.key_groups(shape, wanted.key)]
        return all(self.is_empty(both(term, wanted.value)) for term in terms)

    def key_groups(self, shape: Object, among: Term = (), *, closed: bool = False) -> list[Members]:
        """Splits the keys that are not properties into groups to which the same rules apply.

        `closed` leaves out the group to which none does.
        """
        unruled = both(only(Text(never=tuple(shape.properties))), among)
        groups: list[Members] = []
        for rule in shape.every:
            inside = [
                Members(both(g.key, rule.key), both(g.value, rule.value)) for g in [*groups, Members(unruled, ())]
            ]
            outside = [Members(both(g.key, negated(rule.key)), g.value) for g in groups]
            groups = [g for g in inside + outside if not (self.is_empty(g.value) or self.is_empty(g.key))]
            unruled = both(unruled, negated(rule.key))
        return groups if closed or self.is_empty(unruled) else [*groups, Members(unruled, ())]


class Inner(Solver):
    def __init__(self, budget: Budget) -> None:
        super().__init__(budget, Strings(budget))
        self.outer = Outer(budget, self.strings)
        self.cut: set[Term] = set()  # those that lost cases to the limit
        self._solving: Term = ()

    def cases(self, term: Term) -> list[Shape]:
        self._solving = term
        return super().cases(term)

    def _limit(self, before: list[Shape], after: Iterator[Shape]) -> list[Shape]:
        found = list(islice(after, MAX_CASES + 1))
        if len(found) > MAX_CASES:
            self.cut.add(self._solving)
        return found[:MAX_CASES]

    def _prefer(self, shape: Shape, parts: list[Shape]) -> list[Shape]:
        """An object that declares its keys gets no others just to break a rule, if there is another way."""
        if not isinstance(shape, Object) or not shape.declares:
            return parts
        known = {*shape.properties, *shape.required}
        return [part for part in parts if isinstance(part, Object) and known.issuperset(part.required)] or parts


def _rank(clause: Clause) -> int:
    """Clauses that branch come last, when the most is known. The order of the rest is that of the properties."""
    return _RANKS.get(type(clause), 1)


def _distinct(shapes: Iterable[Shape]) -> Iterator[Shape]:
    """Each shape once, and all the listed values as one shape."""
    seen = set()
    keys: list[Key] = []
    for shape in shapes:
        if isinstance(shape, Values):
            keys += shape.keys
        elif shape not in seen:
            seen.add(shape)
            yield shape
    if keys:
        yield Values(tuple(dict.fromkeys(keys)))


def _listed(cases: list[Shape]) -> set[Key] | None:
    listed = [case for case in cases if isinstance(case, Values)]
    return {key for case in listed for key in case.keys} if len(listed) == len(cases) else None


def _differ(a: Tags, b: Tags) -> bool:
    return any(name in b and keys.isdisjoint(b[name]) for name, keys in a.items())
