"""Turns a term into its cases: a list whose union holds the same values as the term.

The two solvers differ only where that list would grow too long. `SupersetSolver` skips a clause, so its cases hold
every valid value, and it can prove a term empty. `SubsetSolver` drops cases, so its cases hold only valid values, and
those are the ones that a guide offers.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from asyncspec.guides.schema import numbers
from asyncspec.guides.schema.cases import case_of, complement, intersect
from asyncspec.guides.schema.evaluator import Evaluator
from asyncspec.guides.schema.strings import StringSolver
from asyncspec.guides.schema.terms import (
    KIND_OF,
    Array,
    Case,
    Clause,
    Either,
    FrozenValue,
    Kinds,
    Members,
    Not,
    Number,
    Object,
    Subschema,
    Term,
    Text,
    Typed,
    Values,
    both,
    freeze,
    negated,
    only,
)
from asyncspec.guides.schema.work_limit import WorkLimit

MAX_CASES = 256  # of one value
EVERYTHING: list[Case] = [Object(), Array(), Text(), Number(), Values(tuple(map(freeze, [True, False, None])))]
_RANKS: dict[type, int] = {Kinds: 0, Either: 2, Not: 3}

# The possible values of each required member that has a list of them. Under None, those of the value itself.
Discriminators = dict[str | None, set[FrozenValue]]


class Solver(Evaluator, ABC):
    superset: "SupersetSolver"

    def __init__(self, work_limit: WorkLimit, strings: StringSolver) -> None:
        super().__init__(work_limit, strings)
        self._cases: dict[Term, list[Case]] = {}
        self._differences: dict[tuple[Case, Term], list[Case]] = {}

    @abstractmethod
    def _limit(self, before: list[Case], after: Iterator[Case]) -> list[Case]:
        """At most MAX_CASES cases, given those before a clause and, lazily, those after it."""

    def cases(self, term: Term) -> list[Case]:
        if term not in self._cases:
            self._cases[term] = self._restrict(EVERYTHING, term)
        return self._cases[term]

    def _restrict(self, cases: list[Case], term: Term) -> list[Case]:
        for clause in sorted(self._flatten(term, {}), key=_rank):
            self.work_limit.spend(3)
            if isinstance(clause, Either | Not):
                cases = self._each(cases, self._branch, clause)
            else:
                cases = [found for case in cases if (found := self._intersect(case, clause)) is not None]
        return cases

    def _flatten(self, term: Term, found: dict[Clause, bool]) -> list[Clause]:
        """A schema that is its own part, with no member or item between, raises RecursionError."""
        clauses: list[Clause] = []
        for clause in term:
            if clause not in found:
                clauses += self._flatten(clause.term, found) if isinstance(clause, Subschema) else [clause]
                found[clause] = True
        return clauses

    def _each(self, cases: list[Case], apply: Callable[[Case, Any], Iterable[Case]], to: Any) -> list[Case]:
        return self._limit(cases, _distinct(chain.from_iterable(apply(case, to) for case in cases)))

    def _branch(self, case: Case, clause: Either | Not) -> list[Case]:
        if isinstance(case, Values):
            return self._filter(case, (clause,))
        if isinstance(clause, Not):
            return self._subtract(case, clause.term)
        found = (part for option in self.superset.branches(clause, case) for part in self._restrict([case], option))
        return self._gather(case, found)

    def _gather(self, case: Case, parts: Iterator[Case]) -> list[Case]:
        """The parts of a case without the empty ones, or just the case if one of the parts is all of it."""
        found = self._limit([case], (part for part in _distinct(parts) if not self.superset.is_empty_case(part)))
        return [case] if case in found else found

    def _intersect(self, case: Case, clause: Clause) -> Case | None:
        if isinstance(case, Values):
            return next(iter(self._filter(case, (clause,))), None)
        if isinstance(clause, Values):
            return next(iter(self._filter(clause, only(case))), None)
        if isinstance(clause, Kinds):
            return case if KIND_OF[type(case)] in clause.names else None
        if isinstance(clause, type(case)):
            self.work_limit.spend()
            self.work_limit.spend(len(case.properties) // 4 if isinstance(case, Object) else 0)
            return intersect(case, clause)
        return case

    def _subtract(self, case: Case, term: Term) -> list[Case]:
        if isinstance(case, Values):
            return self._filter(case, negated(term))
        if (case, term) not in self._differences:
            if self.superset.are_disjoint(case, term):
                found: list[Case] = [case]
            else:
                parts = (part for clause in self._flatten(term, {}) for part in self._violate(case, clause))
                found = self._prefer(case, self._gather(case, parts))
            self._differences[case, term] = found
        return self._differences[case, term]

    def _violate(self, case: Typed, clause: Clause) -> list[Case]:
        """The parts of the case that violate the clause."""
        self.work_limit.spend()
        kind = KIND_OF[type(case)]
        match clause:
            case Not(term):
                return self._restrict([case], term)
            case Kinds(names):
                return [] if kind in names else [case]
            case Either():
                return self._restrict([case], tuple(map(Not, self.superset.branches(clause, case))))
            case Values(allowed) if isinstance(case, Number | Text):
                return [
                    intersect(case, type(case)(excluded=tuple(content for name, content in allowed if name == kind)))
                ]
            case Values(allowed):
                return self._restrict([case], tuple(Not((case_of(frozen),)) for frozen in allowed if frozen[0] == kind))
        if not isinstance(clause, type(case)):
            return []
        return [part for way in complement(clause) if (part := self._intersect(case, way)) is not None]

    def _prefer(self, case: Case, parts: list[Case]) -> list[Case]:
        return parts

    def _filter(self, values: Values, term: Term) -> list[Case]:
        allowed = tuple(frozen for frozen in values.allowed if self.accepts(term, frozen))
        return [Values(allowed)] if allowed else []


class SupersetSolver(Solver):
    """Proves terms empty or disjoint. True is always right, and False means only that no proof was found."""

    def __init__(self, work_limit: WorkLimit, strings: StringSolver) -> None:
        super().__init__(work_limit, strings)
        self.superset = self
        self._empty: dict[Term, bool] = {}
        self._empty_cases: dict[Case, bool] = {}

    def _limit(self, before: list[Case], after: Iterator[Case]) -> list[Case]:
        found = list(islice(after, MAX_CASES + 1))
        return found if len(found) <= MAX_CASES else before

    def cases(self, term: Term) -> list[Case]:
        if term in self._cases:
            return self._cases[term]
        self._cases[term] = EVERYTHING  # the answer that a recursive reference gets while the term is being solved
        self._cases[term] = self._restrict(EVERYTHING, term)
        return self._cases[term]

    def is_empty(self, term: Term) -> bool:
        if term not in self._empty:
            self._empty[term] = False
            self._empty[term] = all(map(self.is_empty_case, self.cases(term)))
        return self._empty[term]

    def are_disjoint(self, case: Case, term: Term) -> bool:
        shared = (part for other in self.cases(term) for part in self._overlap(case, other))
        return all(map(self.is_empty_case, shared))

    def branches(self, clause: Either, case: Typed) -> Sequence[Term]:
        """The clause's options as a plain union, for values of the case's type.

        Each option of a `oneOf` gets the negation of every other option that it might overlap.
        """
        if not clause.exclusive:
            return clause.options
        branches = [(option, self._discriminators(option, type(case))) for option in clause.options]
        live = [(option, tags) for option, tags in branches if tags is not None]
        self.work_limit.spend(len(live) ** 2 // 8)
        return [
            option + tuple(Not(rival) for rival, its in live if its is not tags and not _differ(tags, its))
            for option, tags in live
        ]

    def _discriminators(self, term: Term, kind: type[Typed]) -> Discriminators | None:
        """Listed values that cheaply tell most branches apart, or None if the term has no value of this type."""
        cases = [part for other in self.cases(term) for part in self._overlap(kind(), other)]
        if not cases:
            return None
        listed: dict[str | None, set[FrozenValue] | None] = {None: _listed(cases)}
        if len(cases) == 1 and isinstance(case := cases[0], Object):
            listed |= {name: _listed(self.cases(self.member_term(case, name))) for name in case.required}
        return {name: allowed for name, allowed in listed.items() if allowed is not None}

    def _overlap(self, a: Case, b: Case) -> list[Case]:
        found = self._intersect(a, b) if isinstance(b, Values | type(a)) else None
        return [] if found is None else [found]

    def is_empty_case(self, case: Case) -> bool:
        self.work_limit.spend(3)
        if case not in self._empty_cases:
            self._empty_cases[case] = self._prove_empty(case)
        return self._empty_cases[case]

    def _prove_empty(self, case: Case) -> bool:
        match case:
            case Values():
                return False
            case Number():
                return numbers.is_empty(case)
            case _ if not case.fits(case.least):
                return True
            case Text():
                return self.strings.is_empty(case)
            case Array():
                needed = map(case.item, range(min(case.least, len(case.prefix) + 1)))
                missing = (self._lacks_item(case, c.start, c.term) for c in case.contains if c.least)
                return (case.unique and case.has_duplicates) or any(map(self.is_empty, needed)) or any(missing)
        return (
            (case.most is not None and len(case.required) > case.most)
            or any(self.is_empty(self.member_term(case, name)) for name in case.required)
            or any(self._lacks_member(case, rule) for rule in case.some)
        )

    def _lacks_item(self, case: Array, start: int, term: Term) -> bool:
        return all(self.is_empty(both(item, term)) for item in (*case.prefix[start:], case.rest))

    def _lacks_member(self, case: Object, wanted: Members) -> bool:
        terms = [self.member_term(case, name) for name in case.properties if self.rule_applies(wanted, name)]
        terms += [group.value for group in self.key_groups(case, wanted.key)]
        return all(self.is_empty(both(term, wanted.value)) for term in terms)

    def key_groups(self, case: Object, among: Term = (), *, closed: bool = False) -> list[Members]:
        """Splits the keys that are not properties into groups to which the same rules apply.

        `closed` leaves out the group to which none does.
        """
        unruled = both(only(Text(excluded=tuple(case.properties))), among)
        groups: list[Members] = []
        for rule in case.every:
            inside = [
                Members(both(g.key, rule.key), both(g.value, rule.value)) for g in [*groups, Members(unruled, ())]
            ]
            outside = [Members(both(g.key, negated(rule.key)), g.value) for g in groups]
            groups = [g for g in inside + outside if not (self.is_empty(g.value) or self.is_empty(g.key))]
            unruled = both(unruled, negated(rule.key))
        return groups if closed or self.is_empty(unruled) else [*groups, Members(unruled, ())]


class SubsetSolver(Solver):
    """Finds the cases that a guide offers. They hold only valid values, but perhaps not all of them."""

    def __init__(self, work_limit: WorkLimit) -> None:
        super().__init__(work_limit, StringSolver(work_limit))
        self.superset = SupersetSolver(work_limit, self.strings)
        self.truncated: set[Term] = set()  # the terms that lost cases to MAX_CASES
        self._solving: Term = ()

    def cases(self, term: Term) -> list[Case]:
        self._solving = term
        return super().cases(term)

    def _limit(self, before: list[Case], after: Iterator[Case]) -> list[Case]:
        found = list(islice(after, MAX_CASES + 1))
        if len(found) > MAX_CASES:
            self.truncated.add(self._solving)
        return found[:MAX_CASES]

    def _prefer(self, case: Case, parts: list[Case]) -> list[Case]:
        """Of the ways to violate a negated schema, prefers those that need no key beyond the declared ones."""
        if not isinstance(case, Object) or not case.declares:
            return parts
        known = {*case.properties, *case.required}
        return [part for part in parts if isinstance(part, Object) and known.issuperset(part.required)] or parts


def _rank(clause: Clause) -> int:
    """Clauses that branch come last, when the most is known. Others keep their order, and so do the properties."""
    return _RANKS.get(type(clause), 1)


def _distinct(cases: Iterable[Case]) -> Iterator[Case]:
    """Each case once, and all the listed values as one case."""
    seen = set()
    allowed: list[FrozenValue] = []
    for case in cases:
        if isinstance(case, Values):
            allowed += case.allowed
        elif case not in seen:
            seen.add(case)
            yield case
    if allowed:
        yield Values(tuple(dict.fromkeys(allowed)))


def _listed(cases: list[Case]) -> set[FrozenValue] | None:
    listed = [case for case in cases if isinstance(case, Values)]
    return {frozen for case in listed for frozen in case.allowed} if len(listed) == len(cases) else None


def _differ(a: Discriminators, b: Discriminators) -> bool:
    return any(name in b and allowed.isdisjoint(b[name]) for name, allowed in a.items())
