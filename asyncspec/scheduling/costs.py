"""How long a step takes: a curve over its rows, plus terms for logits and attention, fitted to measurements."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from operator import mul

import numpy as np
from msgspec import Struct

from asyncspec.types.plan import Run


class RunSize(Struct, frozen=True, gc=False):
    """What the cost of one run depends on."""

    rows: int
    logits: int  # rows that need them
    context: int  # tokens before the first row

    @classmethod
    def of(cls, run: Run) -> "RunSize":
        logits = len(run.rows)
        for row in run.rows if run.sampling.logprobs is None else ():
            logits -= row.forced is not None
        return cls(len(run.tokens), logits, run.start)


# The curve is linear between these row counts. Its form is otherwise free, since matrix products have steps and
# plateaus; it only never falls.
KNOTS = (0, 1, 2, 4, 8, 16, 32, 64, 256, 1 << 30)
_SPANS = [high - low for low, high in pairwise(KNOTS)]
_FEATURES = len(_SPANS) + 4

_REFIT_EVERY = 32  # steps
_MEMORY = 0.95  # of earlier steps' weight, at each refit
_PACE_RATE = 0.1
_OUTLIER = 1.5  # a step counts as no more than this factor away from its forecast: the machine has other work


class CostModel:
    """Non-negative least squares on relative error.

    `pace` follows the machine's speed of the moment. Without it, a slow spell would bend the curve at whichever row
    counts happened to be in use, and the planner would avoid them for good.
    """

    def __init__(self, profile: Sequence[tuple[Sequence[RunSize], float]]) -> None:
        """`profile` holds steps and their seconds from start-up. Unlike live steps, they are never forgotten."""
        self.pace = 1.0
        self._profile = _moments([_relative(_features(sizes), seconds) for sizes, seconds in profile])
        self._live = np.zeros_like(self._profile)
        self._samples: list[list[float]] = []
        self._weights = [0.0] * _FEATURES
        self._floors = [min(seconds for _, seconds in profile) / 10] + [0.0] * (_FEATURES - 1)  # no step is free
        self._fit(sweeps=200)

    def seconds(self, sizes: Sequence[RunSize]) -> float:
        return self._forecast(_features(sizes))

    def curve(self, rows: int) -> float:
        """The part of a step's seconds that depends on its number of rows alone."""
        span = bisect_right(KNOTS, rows) - 1
        return self.pace * (self._heights[span] + self._weights[span] * (rows - KNOTS[span]))

    def row_seconds(self, context: int) -> float:
        """What a row with logits adds to a run, beside the curve."""
        return self.pace * (self._per_logits + self._per_pair * context)

    def rows_within(self, seconds: float, beside: int, context: int) -> int:
        """How many rows of prefill at `context` add no more than `seconds` to a step of `beside` rows."""
        limit = self.curve(beside) + seconds
        per_row = self.pace * self._per_pair * context
        return bisect_right(range(1, 1 << 16), limit, key=lambda rows: self.curve(beside + rows) + rows * per_row)

    def observe(self, sizes: Sequence[RunSize], seconds: float) -> None:
        features = _features(sizes)
        forecast = self._forecast(features)
        surprise = min(max(seconds / forecast, 1 / _OUTLIER), _OUTLIER)
        self._samples.append(_relative(features, forecast / self.pace, surprise))
        self.pace *= surprise**_PACE_RATE
        if len(self._samples) == _REFIT_EVERY:
            self._live = _MEMORY * self._live + _moments(self._samples)
            self._samples.clear()
            self._fit(sweeps=6)

    def _forecast(self, features: list[float]) -> float:
        return self.pace * float(sum(map(mul, self._weights, features)))

    def _fit(self, sweeps: int) -> None:
        """Coordinate descent on the normal equations, from the last solution."""
        equations = (self._profile + self._live)[:_FEATURES].tolist()
        weights = self._weights
        for _ in range(sweeps):
            for index, (*row, target) in enumerate(equations):
                if row[index]:
                    residual = target - sum(map(mul, row, weights))
                    weights[index] = max(self._floors[index], weights[index] + residual / row[index])
        for span in range(1, len(_SPANS)):
            if not equations[span][span]:  # never measured: go on as the curve was going
                weights[span] = weights[span - 1]
        self._heights = [0.0, *accumulate(weight * span for weight, span in zip(weights, _SPANS, strict=False))]
        self._per_logits, self._per_pair = weights[-2:]


def _features(sizes: Sequence[RunSize]) -> list[float]:
    """The rows that fall in each span of the curve; then runs, keys read, rows with logits, and query-key pairs."""
    total = keys = logit_rows = pairs = 0
    for size in sizes:
        rows, context = size.rows, size.context
        total += rows
        keys += context
        logit_rows += size.logits
        pairs += rows * (context + rows // 2)
    span = bisect_right(KNOTS, total) - 1
    ramps = [*_SPANS[:span], total - KNOTS[span], *[0] * (len(_SPANS) - span - 1)]
    return [*ramps, len(sizes), keys, logit_rows, pairs]


def _relative(features: list[float], seconds: float, target: float = 1.0) -> list[float]:
    return [*(feature / seconds for feature in features), target]


def _moments(samples: list[list[float]]) -> np.ndarray:
    matrix = np.array(samples)
    moments: np.ndarray = np.einsum("si,sj->ij", matrix, matrix)  # not BLAS, whose threads would spin on our cores
    return moments
