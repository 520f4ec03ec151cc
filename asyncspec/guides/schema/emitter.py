"""Turns a term's cases into shapes, and keeps those that some value satisfies."""

from collections.abc import Callable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from asyncspec.guides.schema import arrays, numbers
from asyncspec.guides.schema.objects import ObjectPlanner
from asyncspec.guides.schema.problems import OnNarrow
from asyncspec.guides.schema.shapes import Layout, Listed, Shape, children
from asyncspec.guides.schema.solver import MAX_CASES, SubsetSolver
from asyncspec.guides.schema.terms import (
    NOTHING,
    Array,
    Case,
    FrozenValue,
    Number,
    Object,
    Term,
    Text,
    Values,
    clauses_within,
)
from asyncspec.guides.schema.work_limit import WorkLimitError

MAX_DEPTH = 100  # levels of members and items, also through references; a recursive schema counts once
MAX_LOOSE = 24  # keys of one layout; each takes a bit of a rule's parameter
WRITE_STEPS = 10  # the cost of writing one shape, or one of its children

_MAY_BE_TYPED: Term = (Array(),)  # says nothing of a value, but makes `_may_ask_for_integers` hold


class Narrowing(Struct, frozen=True):
    """A record that some valid values of a term are not offered, with the keywords that may be the cause."""

    term: Term
    keywords: tuple[str, ...]
    reason: str


class Emitter:
    def __init__(self, solver: SubsetSolver) -> None:
        self.solver = solver
        self.narrowings: list[Narrowing] = []
        self._options: dict[Term, list[Shape]] = {}
        self._satisfiable: dict[Term, bool] = {}

    def emit(self, root: Term) -> dict[Term, list[Shape]]:
        """The shapes of a satisfiable root and of all that it may hold. Raises RecursionError past MAX_DEPTH."""
        found: dict[Term, list[Shape]] = {}

        def visit(term: Term, depth: int) -> None:
            self.solver.work_limit.spend(WRITE_STEPS)
            if term not in found:
                if depth > MAX_DEPTH:
                    raise RecursionError
                possible = [shape for shape in self.options(term) if _is_possible(shape, self.is_satisfiable)]
                found[term] = [_pruned(shape, self.is_satisfiable) for shape in possible]
                self.solver.work_limit.spend(WRITE_STEPS * (len(possible) - 1))
                for shape in found[term]:
                    for child in children(shape):
                        visit(child, depth + 1)

        visit(root, 0)
        return found

    def narrowed(self) -> set[Term]:
        """The terms that lost values: by a narrowing of their own, or with a child that one left without any."""
        found = {narrowing.term for narrowing in self.narrowings}
        while lost := {term for term in found if not self._satisfiable.get(term)}:
            parents = {t for t, shapes in self._options.items() if any(lost & {*children(s)} for s in shapes)}
            if parents <= found:
                break
            found |= parents
        return found

    def is_satisfiable(self, term: Term, pending: tuple[Term, ...] = ()) -> bool:
        """Whether some value of finite depth satisfies the term.

        `pending` holds the terms being decided further up the stack. They count as unsatisfiable meanwhile, so a False
        that may depend on one of them is not cached.
        """
        if term in self._satisfiable or term in pending:
            return self._satisfiable.get(term, False)

        def holds_if(satisfiable: Callable[[Term], bool]) -> bool:
            def counted(child: Term) -> bool:
                self.solver.work_limit.spend(3)
                return satisfiable(child)

            return any(_is_possible(shape, counted) for shape in self.options(term))

        found = holds_if(lambda child: self.is_satisfiable(child, (*pending, term)))
        if found or not pending or not holds_if(lambda child: self._satisfiable.get(child, True)):
            self._satisfiable[term] = found
        return found

    def path_to_cause(self, term: Term) -> list[Term]:
        """The terms from an unsatisfiable one down to the descendant that makes it so."""
        path: list[Term] = []
        while term not in path:
            path.append(term)
            needs = (child for shape in self.options(term) for child in _needs(shape))
            term = next((child for child in needs if not self.is_satisfiable(child)), term)
        return path

    def options(self, term: Term) -> list[Shape]:
        def on_narrow(keywords: tuple[str, ...], reason: str) -> None:
            self.narrowings.append(Narrowing(term, keywords, reason))

        if term not in self._options:
            try:
                cases = self.solver.cases(term)
                shapes = [shape for case in cases for shape in self._shapes(term, case, on_narrow)]
                self._options[term] = _with_loose_keys(shapes)
            except WorkLimitError as error:
                error.term = error.term or term
                raise
            if term in self.solver.truncated:
                on_narrow((), f"has more than {MAX_CASES} cases, and only that many are offered")
        return self._options[term]

    def _shapes(self, term: Term, case: Case, on_narrow: OnNarrow) -> Iterator[Shape]:
        match case:
            case Values(allowed):
                yield from _listed_shapes(allowed, _may_ask_for_integers(term))
            case Number():
                yield from numbers.shapes(case, on_narrow)
            case Text():
                yield from self.solver.strings.shapes(case, on_narrow)
            case Array():
                yield from arrays.layouts(case, self.solver, on_narrow)
            case Object():
                yield from ObjectPlanner(self.solver, on_narrow).layouts(case)


def _may_ask_for_integers(term: Term) -> bool:
    """Whether a listed 2, or one inside a listed value, may be typed as an integer. Many clients then refuse 2.0."""
    return any(isinstance(c, Array | Object) or (isinstance(c, Number) and c.step) for c in clauses_within(term))


def _listed_shapes(allowed: tuple[FrozenValue, ...], integers: bool) -> Iterator[Shape]:
    def only(frozen: FrozenValue) -> Term:
        return Values((frozen,)), *_MAY_BE_TYPED * integers

    if scalars := tuple(content for kind, content in allowed if kind not in ("array", "object")):
        yield Listed(scalars, integers)
    for kind, content in allowed:
        if kind == "array":
            yield Array(least=len(content), most=len(content), prefix=tuple(map(only, content)))
        elif kind == "object":
            yield Layout({name: only(member) for name, member in content}, tuple(name for name, _ in content))


def _with_loose_keys(shapes: list[Shape]) -> list[Shape]:
    """A key that one layout requires and another does not, as under `dependentRequired`, is optional to the writer."""
    optional = {name for shape in shapes if isinstance(shape, Layout) for name in shape.optional}

    def loosened(layout: Layout) -> Layout:
        loose = tuple(name for name in layout.required if name in optional)[:MAX_LOOSE]
        return replace(layout, required=tuple(name for name in layout.required if name not in loose), loose=loose)

    return [loosened(shape) if isinstance(shape, Layout) else shape for shape in shapes]


def _needs(shape: Shape) -> list[Term]:
    """The children that every value of the shape has."""
    match shape:
        case Array(contains=(count,)):
            return [count.term] if count.least else []
        case Array():
            return list(map(shape.item, range(min(shape.least, len(shape.prefix) + 1))))
        case Layout():
            return [
                *map(shape.named.__getitem__, shape.required + shape.loose),
                *(group.value for group in shape.wanted),
            ]
    return []


def _is_possible(shape: Shape, satisfiable: Callable[[Term], bool]) -> bool:
    if not all(map(satisfiable, _needs(shape))):
        return False
    if not isinstance(shape, Layout) or not shape.least:
        return True
    free = sum(group.size for group in shape.free if satisfiable(group.value)) - len(shape.wanted)
    return max(free, 0) + sum(satisfiable(shape.named[name]) for name in shape.optional) >= shape.least


def _pruned(shape: Shape, satisfiable: Callable[[Term], bool]) -> Shape:
    """A possible shape, without the children that no value satisfies."""
    match shape:
        case Array(contains=(count,)):
            if not satisfiable(count.term):
                return _pruned(replace(shape, contains=()), satisfiable)
            if not satisfiable(shape.rest):
                return Array(rest=count.term, least=count.least, most=count.most, unique=shape.unique)
        case Array():
            for place in range(len(shape.prefix) + 1):
                if place == shape.most or not satisfiable(shape.item(place)):
                    return replace(shape, prefix=shape.prefix[:place], rest=NOTHING, most=place)
        case Layout():
            named = {name: term for name, term in shape.named.items() if satisfiable(term)}
            return replace(shape, named=named, free=tuple(group for group in shape.free if satisfiable(group.value)))
    return shape
