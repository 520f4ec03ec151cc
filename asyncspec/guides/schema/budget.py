"""Work is counted in steps, not seconds, so that a schema is served or refused alike on every machine."""

from asyncspec.guides.schema.terms import Term

MAX_STEPS = 2_000_000  # a step is one thread of a pattern moved by one character
SHAPE_STEPS = 15  # the price of one operation on a shape


class OverBudgetError(Exception):
    term: Term = ()  # what was being solved; filled in on the way out


class Budget:
    def __init__(self) -> None:
        self.left = MAX_STEPS

    def spend(self, steps: int = SHAPE_STEPS) -> None:
        self.left -= steps
        if self.left < 0:
            raise OverBudgetError
