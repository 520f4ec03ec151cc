"""Makes a step's drafts: asks the drafters for what the planner wants, and learns from what was committed."""

import logging
from collections.abc import Sequence
from itertools import islice

from asyncspec.config import EngineConfig
from asyncspec.decoding.choice import Choice
from asyncspec.drafters.calibration import Calibration
from asyncspec.drafters.consultant import Consultant
from asyncspec.drafters.draft import Draft
from asyncspec.drafters.model import DraftModel
from asyncspec.drafters.protocol import Drafter, Guess, Tip
from asyncspec.scheduling.planner import Planner

logger = logging.getLogger(__name__)

_MAX_GUESSES = 8  # from one drafter for one position


class Speculator:
    """The one place that calls drafters, so the one place that has to distrust them."""

    def __init__(self, config: EngineConfig, drafters: Sequence[Drafter], model: DraftModel | None = None) -> None:
        self.drafters = drafters  # when several guess one token, the first gets the credit
        self.model = model
        self._fixed = config.speculation == "fixed"
        self._limit = 0 if config.speculation == "off" else config.num_speculative_tokens
        self._calibration = Calibration()
        self._consultant = model and Consultant(model, always=self._fixed)
        self._keepers = [*drafters, model] if model else drafters
        self._warned: set[object] = set()

    def start(self, choice: Choice) -> Draft:
        """An empty draft."""
        limit = min(self._limit, choice.rules.budget - choice.written - 1) if self._speculates(choice) else 0
        return Draft(choice, limit, self._ask, self._calibration)

    def fill(self, drafts: Sequence[Draft], planner: Planner) -> None:
        if self._consultant:
            try:
                self._consultant.fill(drafts, planner)
            except Exception:
                self._blame(self.model)
        planner.fill(drafts, free=self._fixed)
        if not self._fixed:
            planner.settle()

    def learn(self, draft: Draft, committed: list[int]) -> None:
        """Scores every guess whose position was reached, whether or not it was verified."""
        if not self._speculates(draft.choice):
            return
        for slot, token in zip(draft.slots, committed, strict=False):
            for candidate in slot.ranked:
                self._calibration.score(candidate.kind, candidate.token == token)
        if self._consultant:
            self._consultant.learn(draft, committed)
        for keeper in self._keepers:
            try:
                keeper.learn(draft.choice)
            except Exception:
                self._blame(keeper)

    def forget(self, choice: Choice) -> None:
        for keeper in self._keepers:
            try:
                keeper.forget(choice)
            except Exception:
                self._blame(keeper)

    def _speculates(self, choice: Choice) -> bool:
        return self._limit > 0 and choice.rules.request.params.speculation != "off"

    def _ask(self, tip: Tip) -> list[Guess]:
        guesses = []
        for drafter in self.drafters:
            try:
                offered = islice(drafter.guess(tip), _MAX_GUESSES)
                guesses += [guess for guess in offered if 0 <= guess.chance <= 1 and tip.allows(guess.token)]
            except Exception:
                self._blame(drafter)
        return guesses

    def _blame(self, drafter: object) -> None:
        """Once for each drafter, since one that fails may do so at every step."""
        if drafter not in self._warned:
            self._warned.add(drafter)
            logger.exception("%s failed. Replies are unaffected, but may be slower.", type(drafter).__name__)
