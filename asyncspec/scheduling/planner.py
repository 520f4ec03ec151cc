"""Fills a step with the guesses, across all sequences, that give the most expected tokens a second.

A guess is worth its chance of being committed: its own times those before it. It costs a row. So the best step holds
the likeliest guesses, down to where a row earns less than the step's average. On an idle machine rows are nearly
free and long shots pay; under load only near-certain guesses do. Nothing here knows about batch sizes.
"""

from collections.abc import Iterable, Sequence
from heapq import heapify, heappop, heappush
from typing import Protocol

from asyncspec.scheduling.costs import CostModel, RunSize

# Rows. A steep stretch of the curve can be worth crossing for the plateau behind it. A mixture's curve starts with one:
# the first guesses wake more experts, and later ones find theirs awake. `trim` then compares whole draft lengths.
_LOOKAHEAD = (1, 3, 8)
_LEAST_GAIN = 0.03  # tokens; below this, finding the guess costs more than it brings
# In a batch, every guess delays all the sequences, while an accepted one mostly helps only its own. So there a guess
# must do better than break even. This is the margin for a large batch; a single sequence has none.
_MARGIN = 1.0


class Chain(Protocol):
    """One sequence's draft, which grows a guess at a time, on demand."""

    @property
    def context(self) -> int: ...

    @property
    def survival(self) -> float:
        """The chance that every guess so far is accepted."""

    def next_chance(self) -> float:
        """The chance of the next guess if it is reached, or 0 if there is none."""

    def extend(self) -> bool:
        """Takes the next guess. False if it could not."""

    def retract(self) -> None:
        """Gives the last guess back."""


class Planner:
    """Plans one step."""

    def __init__(
        self, costs: CostModel, sizes: Sequence[RunSize], max_rows: int, *, backlog: bool, fixed: bool
    ) -> None:
        """`sizes` are the step without drafts. `backlog` says that prompts will still be waiting after it.

        With `fixed`, every guess counts as paying.
        """
        self.fixed = fixed
        self._costs = costs
        self._max_rows = max_rows
        self.spent = 0.0  # seconds, on drafters' forward passes
        self._margin = _MARGIN * (1 - 1 / len(sizes))
        self._rows = sum(size.rows for size in sizes)
        self._taken: list[tuple[float, float, Chain]] = []  # a guess's gain, and its seconds beside the curve
        if backlog:  # a guess competes with prompt tokens, each of which is certain to be useful
            self._tokens, self.seconds = float(self._rows), costs.seconds(sizes)
        else:  # a token gained now saves part of a later step, which will only decode
            decodes = [RunSize(1, 1, size.context + size.rows) for size in sizes]
            self._tokens, self.seconds = float(len(decodes)), costs.seconds(decodes)

    @property
    def rate(self) -> float:
        """Expected tokens a second of the step as it stands."""
        return self._tokens / self.seconds

    def price(self, context: int) -> float:
        """The expected tokens that one more row at this context must bring."""
        curve, rows = self._costs.curve, self._rows
        here = curve(rows)
        slope = min((curve(rows + ahead) - here) / ahead for ahead in _LOOKAHEAD)
        break_even = self.rate * (slope + self._costs.row_seconds(context))
        return max(_LEAST_GAIN, break_even + self._margin * break_even * max(0.0, 1 - break_even))

    def spend(self, seconds: float) -> None:
        """Counts time that went into drafting."""
        self.spent += seconds
        self.seconds += seconds

    def pays(self, chain: Chain) -> bool:
        """Whether the chain's next guess is worth its row. A certain one needs a row sooner or later anyway."""
        gain = chain.survival * chain.next_chance()
        return self.fixed or gain == 1 or gain > self.price(chain.context)

    def fill(self, chains: Iterable[Chain], least_chance: float = 0.0, *, paying_only: bool = True) -> None:
        """Takes guesses of at least `least_chance`, likeliest first, while they pay."""
        heap = [(-chain.survival * chain.next_chance(), order, chain) for order, chain in enumerate(chains)]
        heapify(heap)
        while heap and self._rows < self._max_rows:
            loss, order, chain = heappop(heap)
            if not loss or (paying_only and not self.pays(chain)):
                return
            if chain.next_chance() >= least_chance and self.take(chain):
                heappush(heap, (-chain.survival * chain.next_chance(), order, chain))

    def take(self, chain: Chain) -> bool:
        if self._rows == self._max_rows or not chain.extend():
            return False
        seconds = self._costs.row_seconds(chain.context)
        self._taken.append((chain.survival, seconds, chain))
        self._tokens += chain.survival
        self.seconds += seconds + self._costs.curve(self._rows + 1) - self._costs.curve(self._rows)
        self._rows += 1
        return True

    def explore(self, chains: Iterable[Chain]) -> None:
        """Instead of `trim`: takes a few guesses that do not pay, so that a curve which is too steep gets corrected."""
        self._max_rows = min(self._max_rows, self._rows + min(self._rows, max(_LOOKAHEAD)))
        self.fill(chains, paying_only=False)

    def trim(self) -> None:
        """Gives back the least likely guesses, as many as leaves the best rate. Certain ones always stay."""
        self._taken.sort(key=lambda taken: -taken[0])
        curve = self._costs.curve
        tokens, seconds = self._tokens, self.seconds - curve(self._rows)
        best, surplus = self.rate, 0
        for dropped, (gain, row_seconds, _) in enumerate(reversed(self._taken), 1):
            if gain == 1:
                break
            tokens -= gain
            seconds -= row_seconds
            if (rate := tokens / (seconds + curve(self._rows - dropped))) > best:
                best, surplus = rate, dropped
        for _ in range(surplus):
            gain, row_seconds, chain = self._taken.pop()
            chain.retract()
            self._rows -= 1
            self._tokens -= gain
            self.seconds -= row_seconds + curve(self._rows + 1) - curve(self._rows)
