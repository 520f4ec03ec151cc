"""Turns the guesses for one position into each token's chance, learning online from what is committed.

It is a multinomial logistic model. Each kind of guess has a weight, a token's score is the sum over the guesses that
name it, and "none of these" scores 0. So guesses that agree add up, and ones that disagree share the chance.
"""

import math
from collections.abc import Hashable

from asyncspec.drafters.protocol import Guess

_BASE = -2.5  # the score of a token with no evidence for it
_FIRST_RATE, _LAST_RATE = 0.6, 0.04  # of learning: quick for a new kind, and never so slow that it cannot follow
_MAX_SCORE = 7.0  # only a forced token is certain


class Weight:
    __slots__ = ("rate", "value")

    def __init__(self, chance: float) -> None:
        chance = min(max(chance, 0.01), 0.99)
        self.value = math.log(chance / (1 - chance)) - _BASE
        self.rate = _FIRST_RATE


class Forecast:
    """For one position."""

    __slots__ = ("_votes", "chances")

    def __init__(self, votes: list[tuple[int, Weight]]) -> None:
        self._votes = votes
        scores: dict[int, float] = {}
        for token, weight in votes:
            scores[token] = scores.get(token, _BASE) + weight.value
        odds = {token: math.exp(min(score, _MAX_SCORE)) for token, score in scores.items()}
        total = 1 + sum(odds.values())
        self.chances = {token: share / total for token, share in odds.items()}

    def score(self, committed: int) -> None:
        for token, weight in self._votes:
            weight.value += weight.rate * ((token == committed) - self.chances[token])
            weight.rate += (_LAST_RATE - weight.rate) / 16


class Calibration:
    """For replies of one sort."""

    def __init__(self) -> None:
        self._weights: dict[Hashable, Weight] = {}

    def forecast(self, guesses: list[Guess]) -> Forecast:
        votes = []
        for token, source, chance, kind in guesses:
            weight = self._weights.get((source, kind)) or self._weights.setdefault((source, kind), Weight(chance))
            votes.append((token, weight))
        return Forecast(votes)
