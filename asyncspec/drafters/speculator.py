"""Makes a step's drafts: asks the drafters for what the planner wants, and learns from what was committed."""

from collections import defaultdict
from collections.abc import Sequence

from asyncspec.config import EngineConfig
from asyncspec.decoding.choice import Choice
from asyncspec.drafters.calibration import Calibration
from asyncspec.drafters.consultant import Consultant
from asyncspec.drafters.draft import Draft
from asyncspec.drafters.model import DraftModel
from asyncspec.drafters.panel import Panel
from asyncspec.drafters.protocol import Drafter
from asyncspec.scheduling.planner import Planner

_NOBODY = Panel([])


class Speculator:
    def __init__(self, config: EngineConfig, drafters: Sequence[Drafter], model: DraftModel | None = None) -> None:
        self.drafters = drafters  # when several guess one token, the first gets the credit
        self.model = model
        self._fixed = config.speculation == "fixed"
        self._limit = 0 if config.speculation == "off" else config.num_speculative_tokens
        self._calibrations: dict[tuple[bool, bool], Calibration] = defaultdict(Calibration)
        self._consultant = model and Consultant(model, always=self._fixed)
        self._panels: dict[Choice, Panel] = {}  # after each choice's committed tokens

    def start(self, choice: Choice) -> Draft:
        """An empty draft."""
        rules = choice.rules
        calibration = self._calibrations[rules.sort]
        if not self._limit or rules.request.params.speculation == "off":
            return Draft(choice, 0, _NOBODY, calibration)
        if choice not in self._panels:
            self._panels[choice] = Panel.start(self.drafters, choice)
        return Draft(choice, min(self._limit, rules.budget - choice.written - 1), self._panels[choice], calibration)

    def fill(self, drafts: Sequence[Draft], planner: Planner) -> None:
        drafts = [draft for draft in drafts if draft.limit]
        if not drafts:
            return
        if self._consultant:
            self._consultant.fill(drafts, planner)
        planner.fill(drafts, free=self._fixed)
        if not self._fixed:
            planner.settle()

    def learn(self, draft: Draft, committed: list[int]) -> None:
        """Scores every guess whose position was reached, whether or not it was verified."""
        if not (panel := self._panels.get(draft.choice)):
            return
        for slot, token in zip(draft.slots, committed, strict=False):
            if slot.forecast:
                slot.forecast.score(token)
        for token in committed:
            panel.learn(token)
            panel = panel.after(token)
        self._panels[draft.choice] = panel
        if self._consultant:
            self._consultant.learn(draft, committed)

    def forget(self, choice: Choice) -> None:
        self._panels.pop(choice, None)
        if self.model:
            self.model.forget(choice)
