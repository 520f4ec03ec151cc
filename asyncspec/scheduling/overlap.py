"""Times steps that overlap the host's work, and decides between drafting and launching ahead.

A draft needs the previous step's tokens, so the device is idle while the host commits those and launches. A step
without drafts can be launched ahead, and wastes none of that time. So drafts must gain more than the idle time costs.
"""

import math
import time
from collections.abc import Sequence

from msgspec import Struct

from asyncspec.scheduling.costs import CostModel, RunSize

_SPAN = 16  # steps that the advantage of drafting is averaged over
_PRESUMED_ADVANTAGE = 1.1
_TRIAL_SHARE = 0.01  # of the time, for trying drafts that do not pay, in case that has changed
_SURPRISE_SPAN, _SURPRISING = 4, 0.15  # a trial goes on while guesses beat their chances by this much
_MOST_AWAY = 0.1  # of a step
_LEAST_WAIT = 0.02  # of a step; a shorter wait means that the device had finished already


class Timing(Struct):
    """Moments of one step, by `time.perf_counter`."""

    began: float
    launched: float = 0.0
    drafting: float = 0.0  # seconds, on drafters' forward passes
    gain: float | None = None  # the factor by which its drafts raise the rate, if the next step could have done without
    resumed: float = 0.0  # when the host turned to its masks
    waited: float = 0.0  # seconds, for the picks
    read: float = 0.0


class Overlap:
    def __init__(self, costs: CostModel) -> None:
        self._costs = costs
        self._last_read = -math.inf
        self._left = -math.inf
        self._surprise = 0.0
        self._advantage = _PRESUMED_ADVANTAGE  # of drafting over launching ahead, recently
        self._rest = 0  # steps until drafts are tried again

    def rests(self) -> bool:
        """Whether the step that is being planned goes without drafts. Ask once a step."""
        self._rest -= 1
        return self._rest >= 0

    def leave(self) -> None:
        """Notes that the host turns to other work. A step that ends meanwhile cannot be timed."""
        self._left = time.perf_counter()

    def observe(self, timing: Timing, sizes: Sequence[RunSize], pacing: float, surprise: float) -> None:
        """Call it after the commit. The cost model learns what the step would take with nothing ahead of it.

        `pacing` is the seconds that slow guides took. `surprise` is by how much the guesses beat their chances.
        """
        ahead = self._last_read > timing.launched
        running = timing.read - max(timing.launched, self._last_read)
        away = timing.resumed - self._left if self._left > timing.launched else 0.0
        host = timing.launched - timing.began - timing.drafting + time.perf_counter() - timing.read
        self._last_read = timing.read
        if away <= _MOST_AWAY * running and (not ahead or timing.waited > _LEAST_WAIT * running):
            self._costs.observe(sizes, host + running - pacing)
        if timing.gain is not None:
            idle = min(host, timing.waited) / (host + running)
            self._advantage += (timing.gain * (1 - idle) - self._advantage) / _SPAN
            self._surprise += (surprise - self._surprise) / _SURPRISE_SPAN
            resting = self._advantage < 1 and self._surprise < _SURPRISING  # nothing is learnt about guesses in a rest
            self._rest = math.ceil(2 * idle / _TRIAL_SHARE) if resting else 0  # a trial idles before and after
