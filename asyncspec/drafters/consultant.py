"""Decides when the draft model runs: only while its guesses are expected to bring more than its time would."""

import time
from collections import defaultdict
from collections.abc import Sequence

from asyncspec.decoding.rules import Sort
from asyncspec.drafters.draft import Draft
from asyncspec.drafters.model import DraftModel
from asyncspec.drafters.panel import report_failure
from asyncspec.scheduling.costs import Shape
from asyncspec.scheduling.planner import Planner

_HOPE = 0.7  # the accuracy that a draft model is presumed to have
_ACCURACY_SPAN = 32  # guesses
_TRIAL_SHARE = 0.005  # of decoding time, for trying a model that does not pay, in case that has changed
_USUAL_LAG = 3  # rows; a guess needs the tokens committed since the last one, and that cost comes back every step


class Consultant:
    def __init__(self, model: DraftModel, *, always: bool) -> None:
        self._model = model
        self._always = always
        self._accuracy: dict[Sort, float] = defaultdict(lambda: _HOPE)  # recent, by sort of reply
        self._reply_length = 64.0  # a recent mean, in tokens
        self._trial_seconds = 0.0

    def fill(self, drafts: Sequence[Draft], planner: Planner) -> None:
        """In rounds: cheap guesses as far as they are as good as the model's, then one pass of the model for all."""
        self._trial_seconds += _TRIAL_SHARE * planner.seconds
        if not self._always and planner.price(0) >= max([_HOPE, *self._accuracy.values()]):
            return
        while drafts:
            planner.fill(drafts, _HOPE, free=self._always)
            lags = {draft: lag for draft in drafts if draft.open and (lag := self._model.lag(draft))}
            drafts = list(lags) if self._always else self._paying(lags, planner) or self._trial(lags, planner)
            if not drafts:
                return
            started = time.perf_counter()
            guessed = self._ask(drafts)
            planner.spend(time.perf_counter() - started)
            drafts = [draft for draft in guessed if (self._always or planner.pays(draft)) and planner.take(draft)]

    def learn(self, draft: Draft, committed: list[int]) -> None:
        self._model.learn(draft.choice)
        sort = draft.choice.rules.sort
        for slot, token in zip(draft.slots, committed, strict=False):
            for guess in slot.guesses or ():
                if guess.source == "draft_model":
                    self._accuracy[sort] += ((guess.token == token) - self._accuracy[sort]) / _ACCURACY_SPAN
        if draft.choice.ending:
            self._reply_length += (draft.choice.written - self._reply_length) / 8

    def _ask(self, drafts: Sequence[Draft]) -> list[Draft]:
        """Returns those that got a guess. A model that fails is as one that is always wrong."""
        try:
            guesses = self._model.guess(drafts)
            for draft, guess in guesses.items():
                draft.offer([guess] if draft.allows(guess.token) else [])
        except Exception:
            report_failure(self._model)
            self._accuracy |= {draft.choice.rules.sort: 0.0 for draft in drafts}
            return []
        return list(guesses)

    def _paying(self, lags: dict[Draft, Shape], planner: Planner) -> list[Draft]:
        """The drafts that gain more than they add to a pass, if together they pay for the pass."""
        costs, rate = self._model.costs, planner.rate
        row_seconds = (costs.curve(64) - costs.curve(32)) / 32  # once weights are being read anyway
        paying: list[Draft] = []
        shapes, total = [], 0.0
        for draft, lag in lags.items():
            chance = self._accuracy[draft.choice.rules.sort]
            gain = draft.survival * chance - max(planner.price(draft.context), draft.survival * draft.next_chance())
            usual = min(lag.rows, _USUAL_LAG)
            gain -= rate * (lag.rows - usual) * row_seconds / self._steps_left(draft)  # a catch-up serves them all
            if gain > 0 and gain > rate * usual * row_seconds * bool(paying):
                paying.append(draft)
                shapes.append(Shape(usual, 1, lag.context + lag.rows))
                total += gain
        return paying if paying and total > rate * costs.seconds(shapes) else []

    def _trial(self, lags: dict[Draft, Shape], planner: Planner) -> list[Draft]:
        """One draft, if the time has been saved up and its guess could be worth a row."""
        draft = min(lags, key=lambda draft: lags[draft].rows, default=None)
        if not draft or planner.price(draft.context) > _HOPE * draft.survival:
            return []
        seconds = self._model.costs.seconds([lags[draft]])
        if seconds > self._trial_seconds:
            return []
        self._trial_seconds = min(self._trial_seconds - seconds, seconds)
        return [draft]

    def _steps_left(self, draft: Draft) -> float:
        choice = draft.choice
        tokens = min(choice.rules.budget - choice.written, max(self._reply_length - choice.written, choice.written / 2))
        return max(1.0, tokens / _USUAL_LAG)
