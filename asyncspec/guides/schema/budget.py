"""Work is counted in steps, not seconds, so that a schema is served or refused alike on every machine."""

from asyncspec.guides.schema.patterns.tree import TooComplexError
from asyncspec.guides.schema.terms import Term

MAX_STEPS = 500_000  # a step is about one thread of a pattern moved by one character
MAX_AUTOMATON_STEPS = 250_000  # counted apart, since running out only narrows the schema
SHAPE_STEPS = 10  # the price of one operation on a shape


class OverBudgetError(Exception):
    term: Term = ()  # what was being solved; filled in on the way out


class Budget:
    def __init__(self) -> None:
        self.steps = 0
        self.automaton_steps = 0

    def spend(self, steps: int = SHAPE_STEPS) -> None:
        self.steps += steps
        if self.steps > MAX_STEPS:
            raise OverBudgetError

    def spend_on_automaton(self, steps: int) -> None:
        self.automaton_steps += steps
        if self.automaton_steps > MAX_AUTOMATON_STEPS:
            raise TooComplexError
