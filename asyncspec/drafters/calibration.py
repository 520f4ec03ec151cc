"""Turns the guesses for one position into each token's chance, learning online from what is committed.

It is a multinomial logistic model. Each kind of guess has a weight, a token's score is the sum over the guesses that
name it, and "none of these" scores 0. So guesses that agree add up, and ones that disagree share the chance.
"""

import math
from collections.abc import Hashable

from asyncspec.types.events import Source

_BASE = -2.5  # the score of a token with no evidence for it
_FIRST_RATE, _LAST_RATE = 0.6, 0.04  # learning rates: high for a new kind, and later still enough to follow a change
_MAX_SCORE = 7.0  # only a forced token is certain
_MAX_KINDS = 4096  # so that a faulty drafter cannot fill memory


class Weight:
    __slots__ = ("rate", "value")

    def __init__(self, chance: float) -> None:
        chance = min(max(chance, 0.01), 0.99)
        self.value = math.log(chance / (1 - chance)) - _BASE
        self.rate = _FIRST_RATE


Vote = tuple[int, Weight, Source]  # a guess that has been checked: its token, the weight of its kind, and its source


class Forecast:
    """The chance of each guessed token at one position."""

    __slots__ = ("_votes", "chances")

    def __init__(self, votes: list[Vote]) -> None:
        self._votes = votes
        scores: dict[int, float] = {}
        for token, weight, _ in votes:
            scores[token] = scores.get(token, _BASE) + weight.value
        odds = {token: math.exp(min(score, _MAX_SCORE)) for token, score in scores.items()}
        total = 1 + sum(odds.values())
        self.chances = {token: share / total for token, share in odds.items()}

    def score(self, committed: int) -> None:
        for token, weight, _ in self._votes:
            weight.value += weight.rate * ((token == committed) - self.chances[token])
            weight.rate += (_LAST_RATE - weight.rate) / 16


class Calibration:
    """The weights for replies of one category."""

    def __init__(self) -> None:
        self._weights: dict[tuple[Source, Hashable], Weight] = {}

    def weight(self, source: Source, kind: Hashable, chance: float) -> Weight:
        """A new kind of guess starts from `chance`, the drafter's own estimate."""
        weight = self._weights.get((source, kind))
        if weight is None:
            weight = Weight(float(chance))
            if len(self._weights) < _MAX_KINDS:
                self._weights[source, kind] = weight
        return weight
