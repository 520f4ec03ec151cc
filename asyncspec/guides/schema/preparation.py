"""From a user's schema to the shapes that a guide offers: read it, solve it, emit it, and say what was lost."""

from msgspec import Struct

from asyncspec.guides.schema.document import Document
from asyncspec.guides.schema.emitter import MAX_DEPTH, Emitter
from asyncspec.guides.schema.patterns.tree import render
from asyncspec.guides.schema.problems import COMBINATORS, KeywordProblem, blame
from asyncspec.guides.schema.reader import KeywordId, Reader
from asyncspec.guides.schema.shapes import Layout, Shape, Strings
from asyncspec.guides.schema.solver import EVERYTHING, SubsetSolver
from asyncspec.guides.schema.terms import Clause, Kinds, Object, Subschema, Term, clauses_within
from asyncspec.guides.schema.work_limit import MAX_STEPS, WorkLimit, WorkLimitError
from asyncspec.types.constraint import Schema
from asyncspec.types.errors import RequestError

MAX_NOTES = 20
_RESTRICTING_KEYWORDS = (
    *COMBINATORS,
    "enum",
    "const",
    "minimum",
    "minLength",
    "uniqueItems",
    "minItems",
    "minProperties",
    "$ref",
    "required",
    "type",
)


class Prepared(Struct, frozen=True):
    root: Term
    shapes: dict[Term, list[Shape]]  # of the root and of all that it may hold
    narrowed: set[Term]  # those that lack some of their valid values
    notes: list[str]  # each keyword that was narrowed or relaxed, or a wrapper around the schema
    relaxed: list[str]  # the JSON pointer of each keyword that was left out

    @property
    def patterns(self) -> list[str]:
        """Those of its strings and keys, as regexes."""
        shapes = [shape for shapes in self.shapes.values() for shape in shapes]
        groups = (group for shape in shapes if isinstance(shape, Layout) for group in shape.wanted + shape.free)
        shapes += [key for group in groups for key in group.keys]
        return [render(pattern) for shape in shapes if isinstance(shape, Strings) for pattern in shape.patterns]


def prepare(schema: Schema, *, relax: bool = False, closed: bool = False, arguments: bool = False) -> Prepared:
    """Every value of the result is valid under `schema`; RequestError names the keyword that prevents this.

    With `relax`, a keyword that cannot be enforced as written is left out instead. `closed` is the Reader's. For a
    tool's `arguments`, an empty `properties` at the root means that there are none.
    """
    try:
        return _Preparation(Document(schema), relax, closed, arguments).run()
    except RecursionError:
        raise RequestError(
            f'The schema nests more than {MAX_DEPTH} levels deep, or a "$ref" leads back to itself with no member or '
            "item between."
        ) from None


class _Preparation:
    def __init__(self, document: Document, relax: bool, closed: bool, arguments: bool) -> None:
        self.document = document
        self.relax = relax
        self.closed = closed
        self.arguments = arguments
        self.work_limit = WorkLimit()
        self.retries = int(relax)  # when relaxing, one keyword that reaches the work limit may be dropped
        self.dropped: dict[KeywordId, KeywordProblem] = {}

    def run(self) -> Prepared:
        while True:
            dropped = len(self.dropped)
            prepared = self.attempt()
            if prepared is not None and len(self.dropped) == dropped:
                return prepared

    def attempt(self) -> Prepared | None:
        """If it drops a keyword, another attempt is due."""
        self.work_limit.spend(len(self.dropped))
        emitter = Emitter(SubsetSolver(self.work_limit))
        root = Reader(self.document, set(self.dropped), self.give_up, self.closed).root()
        try:
            if self.arguments and any(_lists_no_properties(clause) for clause in clauses_within(root)):
                root = (*root, Object(declares=True))
            root = _assume_object(root, emitter.solver)
            if not emitter.is_satisfiable(root):
                self.give_up(_explain_emptiness(root, emitter), ", so no reply is possible")
                return None
            shapes = emitter.emit(root)
        except WorkLimitError as error:
            self.give_up_at_work_limit(error.term + root)
            return None
        notes = [self.describe(problem, ", so it is not enforced") for problem in self.dropped.values()]
        for narrowing in emitter.narrowings:
            problem = blame(narrowing.term, narrowing.keywords, narrowing.reason)
            if problem and self.relax and problem.keyword in narrowing.keywords and problem.keyword not in COMBINATORS:
                self.give_up(KeywordProblem(problem.schema, problem.keyword, "cannot be written as a grammar"))
            elif problem:
                notes.append(self.describe(problem))
        top = self.document.schema
        if isinstance(top, dict) and "schema" in top and not any(map(self.document.dialect.knows, top)):
            notes.append('"schema" at #/schema is not a keyword, so nothing is enforced; give the schema unwrapped.')
        relaxed = [self.document.pointer(problem.schema, problem.keyword) for problem in self.dropped.values()]
        return Prepared(root, shapes, emitter.narrowed(), list(dict.fromkeys(notes))[:MAX_NOTES], relaxed)

    def give_up(self, problem: KeywordProblem | None, outcome: str = "") -> None:
        if problem is None:
            raise RequestError("No value satisfies the schema.")
        if not self.relax:
            raise RequestError(self.describe(problem, outcome))
        self.dropped.setdefault((id(problem.schema), problem.keyword), problem)

    def give_up_at_work_limit(self, term: Term) -> None:
        reason = f"takes more than {MAX_STEPS} steps to prepare"
        problem = blame(term, (*COMBINATORS, "pattern", "patternProperties", "enum"), reason)
        if problem is None or not self.retries:
            raise RequestError(self.describe(problem) if problem else f"The schema {reason}.")
        self.retries -= 1
        self.work_limit = WorkLimit()
        self.give_up(problem)

    def describe(self, problem: KeywordProblem, outcome: str = "") -> str:
        pointer = self.document.pointer(problem.schema, problem.keyword)
        return f'"{problem.keyword}" at {pointer} {problem.reason}{outcome}.'


def _lists_no_properties(clause: Clause) -> bool:
    return isinstance(clause, Subschema) and clause.contents.get("properties") == {}


def _assume_object(root: Term, solver: SubsetSolver) -> Term:
    """A schema that lists properties and forgets `type` allows any string too, but its author wants an object."""
    cases = solver.cases(root)
    objects = [case for case in cases if isinstance(case, Object) and case.declares]
    return (*root, Kinds(frozenset(["object"]))) if objects and all(s in cases for s in EVERYTHING[1:]) else root


def _explain_emptiness(root: Term, emitter: Emitter) -> KeywordProblem | None:
    for term in reversed(emitter.path_to_cause(root)):
        causes = [(n.keywords, n.reason) for n in emitter.narrowings if n.term == term]
        for keywords, reason in [*causes, (_RESTRICTING_KEYWORDS, "cannot be met")]:
            if problem := blame(term, keywords, reason):
                return problem
    return None
