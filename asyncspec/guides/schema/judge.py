"""Whether one known value satisfies a term. Listed values and named keys are decided this way, always exactly."""

from asyncspec.guides.schema import numbers
from asyncspec.guides.schema.budget import Budget
from asyncspec.guides.schema.strings import Strings
from asyncspec.guides.schema.terms import (
    Array,
    Clause,
    Either,
    Key,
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


class Judge:
    def __init__(self, budget: Budget, strings: Strings) -> None:
        self.budget = budget
        self.strings = strings

    def accepts(self, term: Term, key: Key) -> bool:
        self.budget.spend(1)
        return all(self._holds(clause, key) for clause in term)

    def _holds(self, clause: Clause, key: Key) -> bool:
        kind, content = key
        match clause:
            case Kinds(names):
                return kind in names
            case Values():
                return key in clause.key_set
            case Subschema():
                return self.accepts(clause.term, key)
            case Not(term):
                return not self.accepts(term, key)
            case Either(options, exclusive):
                met = (self.accepts(option, key) for option in options)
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

    def _array_holds(self, shape: Array, items: tuple[Key, ...]) -> bool:
        unique = len(set(items)) == len(items)
        return (
            shape.fits(len(items))
            and not (shape.repeats if unique else shape.unique)
            and all(self.accepts(shape.item(index), item) for index, item in enumerate(items))
            and all(c.fits(sum(self.accepts(c.term, item) for item in items[c.start :])) for c in shape.contains)
        )

    def _object_holds(self, shape: Object, members: dict[str, Key]) -> bool:
        def shows(rule: Members) -> bool:
            return any(self.names(rule, name) and self.accepts(rule.value, key) for name, key in members.items())

        return (
            shape.fits(len(members))
            and members.keys() >= set(shape.required)
            and all(self.accepts(self.member(shape, name), key) for name, key in members.items())
            and all(map(shows, shape.some))
        )

    def names(self, rule: Members, name: str) -> bool:
        return self.accepts(rule.key, ("string", name))

    def member(self, shape: Object, name: str) -> Term:
        """Everything that the shape asks of the value under this key."""
        term = shape.properties.get(name, ())
        for rule in shape.every:
            if self.names(rule, name):
                term = both(term, rule.value)
        return term
