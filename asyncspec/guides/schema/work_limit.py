"""Work is counted in steps, not seconds, so that a schema is served or refused alike on every machine."""

from asyncspec.guides.schema.patterns.tree import TooComplexError
from asyncspec.guides.schema.terms import Term

MAX_STEPS = 500_000  # a step is about one thread of a pattern moved by one character
MAX_AUTOMATON_STEPS = 250_000  # a separate limit, because reaching it narrows the schema instead of refusing it
CASE_STEPS = 10  # the cost of one operation on a case


class WorkLimitError(Exception):
    term: Term = ()  # the term that was being solved; the emitter sets it as the error passes


class WorkLimit:
    def __init__(self) -> None:
        self.steps = 0
        self.automaton_steps = 0

    def spend(self, steps: int = CASE_STEPS) -> None:
        self.steps += steps
        if self.steps > MAX_STEPS:
            raise WorkLimitError

    def spend_on_automaton(self, steps: int) -> None:
        self.automaton_steps += steps
        if self.automaton_steps > MAX_AUTOMATON_STEPS:
            raise TooComplexError
