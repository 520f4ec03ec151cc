"""Guesses from the client's own draft of the reply."""

from collections.abc import Iterator
from functools import lru_cache, reduce
from typing import NamedTuple

from asyncspec.decoding.choice import Choice
from asyncspec.drafters.cursors import Allows, Guess
from asyncspec.drafters.drafter import Drafter
from asyncspec.drafters.sources.reference import Alignment, Reference, TokenBytes


class PredictionDrafter(Drafter):
    source = "prediction"

    def __init__(self, token_bytes: TokenBytes) -> None:
        # Cached for a request's other choices.
        self._reference = lru_cache(4)(lambda rules: Reference(token_bytes, rules.request.prediction))

    def start(self, choice: Choice) -> "PredictionCursor | None":
        if not choice.rules.request.prediction:
            return None
        start = Alignment(self._reference(choice.rules), 0, matched=2)
        return PredictionCursor(reduce(Alignment.after, choice.tokens[choice.prompt_length :], start))

    def expected_chance(self, choice: Choice) -> float:
        """A client that sends a prediction expects it to be tried, whatever the load."""
        return float(bool(choice.rules.request.prediction))


class PredictionCursor(NamedTuple):
    alignment: Alignment

    def guess(self, allows: Allows) -> Iterator[Guess]:
        matched = min(self.alignment.matched, 12)
        yield Guess(self.alignment.reference.token_at(self.alignment.offset), 1 - 0.8 / (matched + 1), matched)

    def after(self, token: int) -> "PredictionCursor":
        return PredictionCursor(self.alignment.after(token))

    def learn(self, token: int) -> None:
        """A prediction never changes."""
