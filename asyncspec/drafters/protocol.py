"""A drafter gives hints. Whatever it returns or raises, the answer is the same."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple, Protocol

from asyncspec.decoding.choice import Choice
from asyncspec.events import Source


class Guess(NamedTuple):
    token: int
    source: Source
    chance: float  # of being right: the drafter's own estimate, which calibration corrects
    kind: Hashable  # guesses of one kind are calibrated together; there must be few kinds


class Tip(Protocol):
    """The end of a draft: the position to guess."""

    @property
    def choice(self) -> Choice: ...

    @property
    def tokens(self) -> list[int]:
        """The draft so far, which follows the choice's tokens."""

    def allows(self, token: int) -> bool:
        """Whether the guide allows the token here."""


class Drafter(Protocol):
    def guess(self, tip: Tip) -> Iterable[Guess]:
        """Candidates for the next token. Called for every guess of every draft, so it must be cheap."""

    def learn(self, choice: Choice) -> None:
        """The choice has committed more tokens."""

    def forget(self, choice: Choice) -> None:
        """The choice has ended, if it ever began."""
