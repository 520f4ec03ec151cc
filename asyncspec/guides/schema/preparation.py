"""From a user's schema to one that llguidance enforces: read it, solve it, emit it, and say what was lost."""

from typing import Any

from msgspec import Struct

from asyncspec.guides.schema.budget import MAX_STEPS, Budget, OverBudgetError
from asyncspec.guides.schema.document import Document
from asyncspec.guides.schema.emitter import MAX_DEPTH, Emitter
from asyncspec.guides.schema.losses import LOGIC, Loss, blame
from asyncspec.guides.schema.reader import Place, Reader
from asyncspec.guides.schema.solver import EVERYTHING, Inner
from asyncspec.guides.schema.terms import Kinds, Object, Term
from asyncspec.types.constraint import Schema
from asyncspec.types.errors import RequestError

MAX_NOTES = 20
_DEMANDS = (*LOGIC, "enum", "const", "minimum", "minLength", "minItems", "minProperties", "$ref", "required", "type")


class Prepared(Struct, frozen=True):
    schema: dict[str, Any]  # self-contained; its references have the form #/$defs/NAME
    notes: list[str]  # each keyword that was narrowed or relaxed


def prepare(schema: Schema, *, relax: bool = False) -> Prepared:
    """Every value of the result is valid under `schema`; RequestError names the keyword that prevents this.

    With `relax`, a keyword that cannot be enforced as written is left out instead.
    """
    try:
        return _Preparation(Document(schema), relax).run()
    except RecursionError:
        raise RequestError(
            f'The schema nests more than {MAX_DEPTH} levels deep, or a "$ref" leads back to itself with no member or '
            "item between."
        ) from None


class _Preparation:
    def __init__(self, document: Document, relax: bool) -> None:
        self.document = document
        self.relax = relax
        self.budget = Budget()
        self.refills = int(relax)  # a keyword that used up the budget may be dropped, once
        self.dropped: dict[Place, Loss] = {}

    def run(self) -> Prepared:
        while True:
            dropped = len(self.dropped)
            result = self.attempt()
            if result is not None and len(self.dropped) == dropped:
                schema, losses = result
                notes = [self.describe(loss, ", so it is not enforced") for loss in self.dropped.values()]
                notes += map(self.describe, losses)
                return Prepared(schema, list(dict.fromkeys(notes))[:MAX_NOTES])

    def attempt(self) -> tuple[dict[str, Any], list[Loss]] | None:
        """None after giving up a keyword."""
        self.budget.spend(len(self.dropped))
        emitter = Emitter(Inner(self.budget))
        root = Reader(self.document, set(self.dropped), self.give_up).root()
        try:
            root = _assume_object(root, emitter.solver)
            if not emitter.is_inhabited(root):
                self.give_up(_explain_emptiness(root, emitter), ", so no reply is possible")
                return None
            schema = emitter.emit(root)
        except OverBudgetError as error:
            self.give_up_on_budget(error.term + root)
            return None
        losses = []
        for narrowing in emitter.narrowings:
            loss = blame(narrowing.term, narrowing.keywords, narrowing.reason)
            if loss and self.relax and loss.keyword in narrowing.keywords and loss.keyword not in LOGIC:
                self.give_up(Loss(loss.schema, loss.keyword, "cannot be written as a grammar"))
            elif loss:
                losses.append(loss)
        return schema, losses

    def give_up(self, loss: Loss | None, outcome: str = "") -> None:
        if loss is None:
            raise RequestError("No value satisfies the schema.")
        if not self.relax:
            raise RequestError(self.describe(loss, outcome))
        self.dropped.setdefault((id(loss.schema), loss.keyword), loss)

    def give_up_on_budget(self, term: Term) -> None:
        reason = f"takes more than {MAX_STEPS} steps to prepare"
        loss = blame(term, (*LOGIC, "pattern", "patternProperties", "enum"), reason)
        if loss is None or not self.refills:
            raise RequestError(self.describe(loss) if loss else f"The schema {reason}.")
        self.refills -= 1
        self.budget = Budget()
        self.give_up(loss)

    def describe(self, loss: Loss, outcome: str = "") -> str:
        return f'"{loss.keyword}" at {self.document.pointer(loss.schema, loss.keyword)} {loss.reason}{outcome}.'


def _assume_object(root: Term, solver: Inner) -> Term:
    """A schema that lists properties and forgets `type` allows any string too, but its author wants an object."""
    cases = solver.cases(root)
    objects = [case for case in cases if isinstance(case, Object) and case.declares]
    return (*root, Kinds(frozenset(["object"]))) if objects and all(s in cases for s in EVERYTHING[1:]) else root


def _explain_emptiness(root: Term, emitter: Emitter) -> Loss | None:
    for term in reversed(emitter.culprits(root)):
        causes = [(n.keywords, n.reason) for n in emitter.narrowings if n.term == term]
        for keywords, reason in [*causes, (_DEMANDS, "cannot be met")]:
            if loss := blame(term, keywords, reason):
                return loss
    return None
