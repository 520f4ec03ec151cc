"""A drafter gives hints. Whatever it returns or raises, the answer is the same."""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, Protocol

from asyncspec.decoding.choice import Choice
from asyncspec.types.events import Source

Allows = Callable[[int], bool]  # whether the guide allows a token


class Guess(NamedTuple):
    token: int
    source: Source
    chance: float  # of being right: the drafter's own estimate, which calibration corrects
    kind: Hashable  # guesses of one kind are calibrated together; there must be few kinds


class Cursor(Protocol):
    """A drafter's position in one reply. Like a guide's it never changes, so a rejected draft leaves no trace.

    These run for every token, so each must be cheap, however long the context.
    """

    def guess(self, allows: Allows) -> Iterable[Guess]:
        """Candidates for the token here."""

    def after(self, token: int) -> "Cursor": ...

    def learn(self, token: int) -> None:
        """This is the token that was committed here."""


class Drafter(Protocol):
    def start(self, choice: Choice) -> Cursor | None:
        """The position after the choice's tokens, or None if this drafter has nothing for it."""
