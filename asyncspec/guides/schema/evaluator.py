"""Whether one known value satisfies a term. Listed values and named keys are decided this way, always exactly."""

from asyncspec.guides.schema import numbers
from asyncspec.guides.schema.strings import StringSolver
from asyncspec.guides.schema.terms import (
    Array,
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
    Values,
    both,
)
from asyncspec.guides.schema.work_limit import WorkLimit


class Evaluator:
    def __init__(self, work_limit: WorkLimit, strings: StringSolver) -> None:
        self.work_limit = work_limit
        self.strings = strings

    def accepts(self, term: Term, frozen: FrozenValue) -> bool:
        self.work_limit.spend(1)
        return all(self._holds(clause, frozen) for clause in term)

    def _holds(self, clause: Clause, frozen: FrozenValue) -> bool:
        kind, content = frozen
        match clause:
            case Kinds(names):
                return kind in names
            case Values():
                return frozen in clause.allowed_set
            case Subschema():
                return self.accepts(clause.term, frozen)
            case Not(term):
                return not self.accepts(term, frozen)
            case Either(options, exclusive):
                met = (self.accepts(option, frozen) for option in options)
                return sum(met) == 1 if exclusive else any(met)
            case Number() if kind == "number":
                return numbers.holds(clause, content)
            case Text() if kind == "string":
                return self.strings.holds(clause, content)
            case Array() if kind == "array":
                return self._array_holds(clause, content)
            case Object() if kind == "object":
                return self._object_holds(clause, dict(content))
        return True

    def _array_holds(self, case: Array, items: tuple[FrozenValue, ...]) -> bool:
        unique = len(set(items)) == len(items)
        return (
            case.fits(len(items))
            and not (case.has_duplicates if unique else case.unique)
            and all(self.accepts(case.item(index), item) for index, item in enumerate(items))
            and all(c.fits(sum(self.accepts(c.term, item) for item in items[c.start :])) for c in case.contains)
        )

    def _object_holds(self, case: Object, members: dict[str, FrozenValue]) -> bool:
        def has_member(rule: Members) -> bool:
            return any(
                self.rule_applies(rule, name) and self.accepts(rule.value, frozen) for name, frozen in members.items()
            )

        return (
            case.fits(len(members))
            and members.keys() >= set(case.required)
            and all(self.accepts(self.member_term(case, name), frozen) for name, frozen in members.items())
            and all(map(has_member, case.some))
        )

    def rule_applies(self, rule: Members, name: str) -> bool:
        """Whether the rule covers the member with this name."""
        return self.accepts(rule.key, ("string", name))

    def member_term(self, case: Object, name: str) -> Term:
        """Everything that the case asks of the value under this key."""
        term = case.properties.get(name, ())
        for rule in case.every:
            if self.rule_applies(rule, name):
                term = both(term, rule.value)
        return term
