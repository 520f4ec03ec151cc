"""Guesses from the client's own draft of the reply."""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple
from weakref import WeakKeyDictionary

from asyncspec.decoding.choice import Choice
from asyncspec.drafters.cursors import Allows, Guess
from asyncspec.drafters.drafter import Drafter
from asyncspec.drafters.sources.reference import Alignment, Reference, TokenBytes
from asyncspec.scheduling.sequence import Group


class PredictionDrafter(Drafter):
    source = "prediction"

    def __init__(self, token_bytes: TokenBytes) -> None:
        self._token_bytes = token_bytes
        self._references: WeakKeyDictionary[Group, Reference] = WeakKeyDictionary()

    def read(self, group: Group) -> None:
        if group.prediction and group not in self._references:
            self._references[group] = Reference(self._token_bytes, group.prediction)

    def start(self, choice: Choice) -> "PredictionCursor | None":
        if not choice.group.prediction:
            return None
        self.read(choice.group)
        start = Alignment(self._references[choice.group], 0, matched=2)
        return PredictionCursor(reduce(Alignment.after, choice.tokens[choice.prompt_length :], start))

    def expected_chance(self, choice: Choice) -> float:
        """A client that sends a prediction expects it to be tried, whatever the load."""
        return float(bool(choice.group.prediction))


class PredictionCursor(NamedTuple):
    alignment: Alignment

    def guess(self, allows: Allows) -> Iterator[Guess]:
        matched = min(self.alignment.matched, 12)
        yield Guess(self.alignment.reference.token_at(self.alignment.offset), 1 - 0.8 / (matched + 1), matched)

    def after(self, token: int) -> "PredictionCursor":
        return PredictionCursor(self.alignment.after(token))

    def learn(self, token: int) -> None:
        """A prediction never changes."""
