"""Guesses from the client's own draft of the reply."""

from collections.abc import Iterator
from functools import lru_cache, reduce
from typing import NamedTuple

from asyncspec.decoding.choice import Choice
from asyncspec.drafters.original import Original, Place, Spelling
from asyncspec.drafters.protocol import Allows, Guess


class PredictionDrafter:
    def __init__(self, spelling: Spelling) -> None:
        # Cached for a request's other choices.
        self._original = lru_cache(4)(lambda rules: Original(spelling, rules.request.prediction))

    def start(self, choice: Choice) -> "PredictionCursor | None":
        if not choice.rules.request.prediction:
            return None
        start = Place(self._original(choice.rules), 0, matched=2)
        return PredictionCursor(reduce(Place.after, choice.tokens[choice.prompt_length :], start))


class PredictionCursor(NamedTuple):
    place: Place

    def guess(self, allows: Allows) -> Iterator[Guess]:
        matched = min(self.place.matched, 12)
        yield Guess(self.place.original.token_at(self.place.offset), "prediction", 1 - 0.8 / (matched + 1), matched)

    def after(self, token: int) -> "PredictionCursor":
        return PredictionCursor(self.place.after(token))

    def learn(self, token: int) -> None:
        """A prediction never changes."""
