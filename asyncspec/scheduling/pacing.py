"""Shares the step's own thread. A guide usually takes microseconds for a token, but an ambiguous grammar takes long.

Sequences with such a guide take turns, and get at most half of the time while any other has work.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from asyncspec.scheduling.sequence import Group, S

_ALLOWANCE = 0.05  # seconds of a step for all slow guides; the last to run may overdraw it
_CUTOFF = 0.25  # seconds in one pass, after which a guide that has suddenly turned slow loses the rest of its picks
_SPAN = 4  # steps that a guide's time is averaged over


class Pacer:
    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.spent = 0.0  # by slow guides in this step
        self._clock = clock
        self._credit = _ALLOWANCE
        self._began = clock()
        self._seconds: dict[Group, float] = defaultdict(float)  # these two are of this step
        self._rows: Counter[Group] = Counter()

    def select(self, chunks: dict[S, int]) -> dict[S, int]:
        """Leaves out the picks whose turn it is not. Each request's oldest sequence comes before any one's second."""
        self._began = self._clock()
        slow = [each for each, count in chunks.items() if each.group.has_slow_guide and count == each.pending]
        if len(slow) == len(chunks):
            self._credit = _ALLOWANCE
        seen: Counter[Group] = Counter()

        def place(sequence: S) -> tuple[int, int, float]:
            seen[sequence.group] += 1
            return sequence.group.priority, seen[sequence.group], sequence.group.guided_at

        credit = self._credit
        for sequence in sorted(slow, key=place):
            if credit <= 0:
                del chunks[sequence]
            credit -= sequence.group.guide_seconds
        return chunks

    def timed(self, rows: dict[S, int]) -> Iterator[S]:
        """One pass over guided sequences, each charged for the loop's body. A request's first is never left out."""
        seconds: dict[Group, float] = defaultdict(float)
        counts: Counter[Group] = Counter()
        for sequence, count in rows.items():
            if seconds[group := sequence.group] < _CUTOFF:
                started = self._clock()
                yield sequence
                seconds[group] += self._clock() - started
                counts[group] += count
        self._rows |= counts
        for group, spent in seconds.items():
            self._seconds[group] += spent

    def end_step(self) -> None:
        now, self.spent = self._clock(), 0.0
        for group, rows in self._rows.items():
            group.guide_seconds += (self._seconds[group] / rows - group.guide_seconds) / _SPAN
            group.guided_at = now
            self.spent += self._seconds[group] * group.has_slow_guide
        self._credit = min(_ALLOWANCE, self._credit + now - self._began - 2 * self.spent)
        self._seconds.clear()
        self._rows.clear()
