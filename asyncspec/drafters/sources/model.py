"""Guesses from a draft model, which runs only while they are expected to bring more than its time would."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from asyncspec.decoding.choice import Choice
from asyncspec.decoding.rules import Category
from asyncspec.drafters.cursors import Allows, Guess
from asyncspec.drafters.draft import Draft
from asyncspec.drafters.drafter import Drafter
from asyncspec.drafters.sources.model_passes import DraftModel
from asyncspec.scheduling.costs import RunSize
from asyncspec.scheduling.planner import Planner

_PRESUMED_ACCURACY = 0.7
_ACCURACY_SPAN = 32  # guesses that the accuracy is averaged over
_TRIAL_SHARE = 0.005  # of decoding time, for trying a model that does not pay, in case that has changed
_USUAL_ROWS = 3  # of a pass for one draft: it must first read the tokens that were committed since its last guess


class ModelDrafter(Drafter):
    source = "draft_model"

    def __init__(self, model: DraftModel) -> None:
        self.model = model
        self._guesses: dict[Choice, dict[int, Guess]] = {}  # by position in the choice's tokens
        self._accuracy: dict[Category, float] = defaultdict(lambda: _PRESUMED_ACCURACY)  # a recent mean
        self._reply_length = 64.0  # a recent mean, in tokens
        self._trial_seconds = 0.0  # saved up for the next trial

    def start(self, choice: Choice) -> "ModelCursor":
        return ModelCursor(self, choice.rules.category, self._guesses.setdefault(choice, {}), len(choice.tokens))

    def expected_chance(self, choice: Choice) -> float:
        return self._accuracy[choice.rules.category]

    def prepare(self, drafts: Sequence[Draft], planner: Planner) -> None:
        """In rounds: the other drafters' guesses while they are as good as the model's, then one pass of the model."""
        self._trial_seconds += _TRIAL_SHARE * planner.seconds
        drafts = [draft for draft in drafts if draft.choice in self._guesses]
        for draft in drafts:  # those at committed positions stay until they have been scored
            guesses = self._guesses[draft.choice]
            for position in [position for position in guesses if position >= draft.context]:
                del guesses[position]
        if not planner.fixed:
            if planner.price(0) >= max([_PRESUMED_ACCURACY, *self._accuracy.values()]):
                return
            drafts = [draft for draft in drafts if draft.choice.reported]  # a first token does not wait for the model
        for draft in drafts:
            self.model.rewind(draft.choice)
        while drafts:
            planner.fill(drafts, _PRESUMED_ACCURACY)
            runs = {draft: run for draft in drafts if draft.needs_guess and (run := self.model.next_run(draft))}
            drafts = list(runs) if planner.fixed else self._paying(runs, planner) or self._trial(runs, planner)
            drafts = [draft for draft in self._run(drafts, planner) if planner.pays(draft) and planner.take(draft)]

    def forget(self, choice: Choice) -> None:
        self._guesses.pop(choice, None)
        self.model.forget(choice)
        if choice.finish_reason:
            self._reply_length += (choice.written - self._reply_length) / 8

    def score(self, category: Category, right: bool) -> None:
        self._accuracy[category] += (right - self._accuracy[category]) / _ACCURACY_SPAN

    def _run(self, drafts: Sequence[Draft], planner: Planner) -> list[Draft]:
        """One pass of the model. Returns the drafts that got a guess."""
        if not drafts:
            return []
        started = time.perf_counter()
        try:
            guesses = self.model.guess(drafts)
        except Exception:  # it counts as always wrong, so that only trials run it again
            self._accuracy |= {draft.choice.rules.category: 0.0 for draft in drafts}
            raise
        finally:
            planner.spend(time.perf_counter() - started)
        for draft, guess in guesses.items():
            self._guesses[draft.choice][draft.context + len(draft.tokens)] = guess
            draft.ask_cursors()
        return list(guesses)

    def _paying(self, runs: dict[Draft, RunSize], planner: Planner) -> list[Draft]:
        """The drafts that gain more than they add to a pass, if together they pay for the pass."""
        costs, rate = self.model.costs, planner.rate
        row_seconds = (costs.curve(64) - costs.curve(32)) / 32  # of one more row in a pass that runs anyway
        paying: list[Draft] = []
        sizes, total = [], 0.0
        for draft, run in runs.items():
            chance = self.expected_chance(draft.choice)
            gain = draft.survival * chance - max(planner.price(draft.context), draft.survival * draft.next_chance())
            usual = min(run.rows, _USUAL_ROWS)
            # Rows beyond the usual, such as the prompt, are read once and serve every later step of the reply.
            gain -= rate * (run.rows - usual) * row_seconds / self._steps_left(draft.choice)
            if gain > 0 and gain > rate * usual * row_seconds * bool(paying):
                paying.append(draft)
                sizes.append(RunSize(usual, 1, run.context + run.rows))
                total += gain
        return paying if paying and total > rate * costs.seconds(sizes) else []

    def _trial(self, runs: dict[Draft, RunSize], planner: Planner) -> list[Draft]:
        """The cheapest draft, if the time has been saved up and its guess could be worth a row."""
        draft = min(runs, key=lambda draft: runs[draft].rows, default=None)
        if not draft or planner.price(draft.context) > _PRESUMED_ACCURACY * draft.survival:
            return []
        seconds = self.model.costs.seconds([runs[draft]])
        if seconds > self._trial_seconds:
            return []
        self._trial_seconds = min(self._trial_seconds - seconds, seconds)
        return [draft]

    def _steps_left(self, choice: Choice) -> float:
        tokens = min(choice.rules.budget - choice.written, max(self._reply_length - choice.written, choice.written / 2))
        return max(1.0, tokens / _USUAL_ROWS)


class ModelCursor(NamedTuple):
    """Has a guess only where the model has run in this step."""

    drafter: ModelDrafter
    category: Category
    guesses: dict[int, Guess]
    position: int

    def guess(self, allows: Allows) -> list[Guess]:
        return [self.guesses[self.position]] if self.position in self.guesses else []

    def after(self, token: int) -> "ModelCursor":
        return ModelCursor(self.drafter, self.category, self.guesses, self.position + 1)

    def learn(self, token: int) -> None:
        if guess := self.guesses.pop(self.position, None):
            self.drafter.score(self.category, guess.token == token)
