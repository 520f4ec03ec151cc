"""How often each kind of guess has recently been right."""

from collections.abc import Hashable

_PRIOR_WEIGHT = 4.0  # in guesses
_MEMORY = 0.99  # of a kind's earlier guesses, at each new one


class Calibration:
    def __init__(self) -> None:
        self._tallies: dict[Hashable, tuple[float, float]] = {}  # hits, guesses

    def chance(self, kind: Hashable, prior: float) -> float:
        hits, guesses = self._tallies.get(kind, (0.0, 0.0))
        return (hits + _PRIOR_WEIGHT * prior) / (guesses + _PRIOR_WEIGHT)

    def score(self, kind: Hashable, hit: bool) -> None:
        hits, guesses = self._tallies.get(kind, (0.0, 0.0))
        self._tallies[kind] = _MEMORY * hits + hit, _MEMORY * guesses + 1
