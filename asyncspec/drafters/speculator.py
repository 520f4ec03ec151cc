"""Makes a step's drafts: asks the drafters for what the planner wants, and learns from what was committed."""

import time
from collections import defaultdict, deque
from collections.abc import Sequence

from asyncspec.decoding.choice import Choice
from asyncspec.decoding.rules import Sort
from asyncspec.drafters.calibration import Calibration
from asyncspec.drafters.consultant import Consultant
from asyncspec.drafters.draft import Draft
from asyncspec.drafters.model import DraftModel
from asyncspec.drafters.panel import Panel
from asyncspec.drafters.protocol import Drafter
from asyncspec.scheduling.planner import Planner
from asyncspec.types.config import EngineConfig

_NOBODY = Panel([])
_EXPLORE_EVERY = 64  # steps
_PRICE_SPAN = 16  # steps, so that a passing dip in the price does not start the drafters of a whole batch
_RECENT = 256  # positions by which a sort of reply is judged
_GUESSING = 4  # the drafters' whole time for a token, over the part spent learning it, which is what can be timed apart


class Speculator:
    def __init__(self, config: EngineConfig, drafters: Sequence[Drafter], model: DraftModel | None = None) -> None:
        self.drafters = drafters  # when several guess one token, the first gets the credit
        self.model = model
        self._fixed = config.speculation == "fixed"
        self._limit = 0 if config.speculation == "off" else config.num_speculative_tokens
        self._consultant = model and Consultant(model, always=self._fixed)
        self._panels: dict[Choice, Panel] = {}  # after each choice's committed tokens
        self._calibrations: dict[Sort, Calibration] = defaultdict(Calibration)
        self._chances: dict[Sort, deque[float]] = defaultdict(lambda: deque([0.5], _RECENT))  # of the best guess
        self._steps = 0
        self._price = 0.0  # of a row, recently
        self._seconds = 0.0  # that the drafters have recently taken for one token

    def draft(self, choices: list[Choice], planner: Planner) -> dict[Choice, Draft]:
        """A draft, perhaps empty, for each choice."""
        limits = {choice: self._limit_of(choice) for choice in choices}
        self._start_panels([choice for choice in choices if limits[choice]], planner)
        drafts = {
            choice: Draft(choice, limit, self._panels.get(choice, _NOBODY), self._calibrations[choice.rules.sort])
            for choice, limit in limits.items()
        }
        active = [draft for draft in drafts.values() if draft.limit]
        if active and self._consultant:
            self._consultant.fill(active, planner)
        active = [draft for draft in active if draft.promising]
        planner.fill(active, free=self._fixed)
        self._steps += bool(active)
        if self._steps % _EXPLORE_EVERY == 0:
            planner.explore(active)
        elif not self._fixed:
            planner.settle()
        return drafts

    def learn(self, draft: Draft, committed: list[int]) -> None:
        """Scores every guess whose position was reached, whether or not it was verified."""
        if self._consultant and draft.limit:
            self._consultant.learn(draft, committed)
        for slot, token in zip(draft.slots, committed, strict=False):
            if slot.forecast:
                slot.forecast.score(token)
        if (panel := self._panels.get(draft.choice)) is None:
            return

        started = time.perf_counter()
        for token in committed:
            panel.learn(token)
            panel = panel.after(token)
        self._panels[draft.choice] = panel
        self._chances[draft.choice.rules.sort].extend(slot.chance for slot in draft.slots[: len(committed)])
        seconds = _GUESSING * (time.perf_counter() - started) / max(1, len(committed))
        self._seconds += (min(seconds, 2 * self._seconds + 1e-6) - self._seconds) / 32  # a stall counts for little

    def forget(self, choice: Choice) -> None:
        self._panels.pop(choice, None)
        if self.model:
            self.model.forget(choice)

    def _limit_of(self, choice: Choice) -> int:
        off = choice.rules.request.params.speculation == "off"
        return 0 if off else min(self._limit, choice.rules.budget - choice.written - 1)

    def _start_panels(self, choices: list[Choice], planner: Planner) -> None:
        """When rows are dear, hardly a guess is taken, and even looking for them is a loss. So a choice's drafters
        start once replies of its sort would repay them. Some choice always has them, to keep that known."""
        if not choices:
            return
        price = planner.price(choices[0].computed)
        self._price += (price - self._price) / _PRICE_SPAN
        if not (choices := [choice for choice in choices if choice not in self._panels]):
            return
        price, cost = max(price, self._price), planner.rate * self._seconds
        repaying = {sort for sort, chances in self._chances.items() if _surplus(chances, price) > cost}
        watched = {choice.rules.sort for choice in self._panels}
        for choice in choices:
            sort = choice.rules.sort
            if self._fixed or choice.rules.request.prediction or sort in repaying or sort not in watched:
                self._panels[choice] = Panel.start(self.drafters, choice)
                watched.add(sort)


def _surplus(chances: deque[float], price: float) -> float:
    """The tokens that guessing brings at a position, on average, beyond the price of their rows."""
    return sum(chance - price for chance in chances if chance > price) / len(chances)
