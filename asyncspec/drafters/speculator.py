"""Makes a step's drafts: asks the drafters for what the planner wants, and learns from what was committed."""

import time
from collections import defaultdict, deque
from collections.abc import Sequence

from asyncspec.decoding.choice import Choice
from asyncspec.decoding.rules import Category
from asyncspec.drafters.calibration import Calibration
from asyncspec.drafters.cursors import CursorSet, report_failure
from asyncspec.drafters.draft import Draft
from asyncspec.drafters.drafter import Drafter
from asyncspec.scheduling.planner import Planner
from asyncspec.scheduling.sequence import Group
from asyncspec.types.config import EngineConfig

_NO_CURSORS = CursorSet([])
_EXPLORE_EVERY = 64  # steps
_PRICE_SPAN = 16  # steps that the price is averaged over, so that a brief dip does not start a whole batch's cursors
_READ_IN_A_STEP = 16384  # tokens of context; the cursors of further choices start in later steps
_RECENT = 256  # positions by which a category of reply is judged
_TIME_OVER_LEARNING = 4  # only learning a token can be timed on its own; guessing and learning take this much longer


class Speculator:
    def __init__(self, config: EngineConfig, drafters: Sequence[Drafter]) -> None:
        self.drafters = drafters  # when several guess one token, the first gets the credit
        self.fixed = config.speculation == "fixed"
        self._limit = 0 if config.speculation == "off" else config.num_speculative_tokens
        self._cursors: dict[Choice, CursorSet] = {}  # after each choice's committed tokens
        self._with_all_cursors: set[Choice] = set()  # only these show how well a category is guessed
        self._calibrations: dict[Category, Calibration] = defaultdict(Calibration)
        self._chances: dict[Category, deque[float]] = defaultdict(lambda: deque([0.5], _RECENT))  # of the best guess
        self._steps = 0
        self._price = 0.0  # of a row, recently
        self._seconds = 0.0  # that the cursors have recently taken for one token

    def read(self, group: Group) -> None:
        """Any thread may call this one."""
        for drafter in self.drafters if self._limit else ():
            try:
                drafter.read(group)
            except BaseException:
                report_failure(drafter)

    def draft(self, choices: list[Choice], planner: Planner) -> dict[Choice, Draft]:
        """A draft, perhaps empty, for each choice."""
        limits = {choice: self._limit_of(choice) for choice in choices}
        self._start_cursors([choice for choice in choices if limits[choice]], planner)
        cursors, calibrations = self._cursors, self._calibrations
        drafts = {
            choice: Draft(choice, limit, cursors.get(choice, _NO_CURSORS), calibrations[choice.rules.category])
            for choice, limit in limits.items()
        }
        active = [draft for draft in drafts.values() if draft.limit and draft.may_grow]
        for drafter in self.drafters if active else ():
            try:
                drafter.prepare(active, planner)
            except BaseException:
                report_failure(drafter)
        planner.fill(active)
        self._steps += bool(active)
        if self._steps % _EXPLORE_EVERY == 0:
            planner.explore(active)
        elif not self.fixed:
            planner.trim()
        return drafts

    def learn(self, draft: Draft, committed: list[int]) -> None:
        """Scores every guess whose position was reached, whether or not it was verified."""
        if (cursors := self._cursors.get(draft.choice)) is None:
            return
        for slot, token in zip(draft.slots, committed, strict=False):
            if slot.forecast:
                slot.forecast.score(token)

        started = time.perf_counter()
        for token in committed:
            cursors.learn(token)
            cursors = cursors.after(token)
        self._cursors[draft.choice] = cursors
        if draft.choice not in self._with_all_cursors:
            return
        self._chances[draft.choice.rules.category].extend(slot.chance for slot in draft.slots[: len(committed)])
        seconds = _TIME_OVER_LEARNING * (time.perf_counter() - started) / max(1, len(committed))
        self._seconds += (min(seconds, 2 * self._seconds + 1e-6) - self._seconds) / 32  # a stall counts for little

    def forget(self, choice: Choice) -> None:
        self._cursors.pop(choice, None)
        self._with_all_cursors.discard(choice)
        for drafter in self.drafters:
            try:
                drafter.forget(choice)
            except BaseException:
                report_failure(drafter)

    def _limit_of(self, choice: Choice) -> int:
        off = choice.rules.request.params.speculation == "off" or (choice.group.has_slow_guide and not self.fixed)
        return 0 if off else min(self._limit, choice.rules.budget - choice.written - 1)

    def _start_cursors(self, choices: list[Choice], planner: Planner) -> None:
        """Under load few guesses are worth a row, and looking for them costs more than they bring.

        So a choice gets every drafter's cursor only once replies of its category repay them. Until then it gets those
        of the drafters that expect to pay. One choice of each category has them all, to keep its record fresh.
        """
        if not choices:
            return
        price = planner.price(choices[0].computed)
        self._price += (price - self._price) / _PRICE_SPAN
        if not (choices := [choice for choice in choices if choice not in self._with_all_cursors]):
            return
        price, cost = max(price, self._price), planner.rate * self._seconds
        paying = {category for category, chances in self._chances.items() if _surplus(chances, price) > cost}
        watched = {choice.rules.category for choice in self._with_all_cursors}
        read = 0
        for choice in choices:
            category = choice.rules.category
            if read < _READ_IN_A_STEP and (self.fixed or category in paying or category not in watched):
                read += len(choice.tokens)
                self._cursors[choice] = _start(self.drafters, choice)
                self._with_all_cursors.add(choice)
                watched.add(category)
            elif choice not in self._cursors and (drafters := _expecting(self.drafters, choice, min(price, 1))):
                self._cursors[choice] = _start(drafters, choice)


def _expecting(drafters: Sequence[Drafter], choice: Choice, chance: float) -> list[Drafter]:
    """Those that expect their guesses for this choice to have at least this chance."""
    found = []
    for drafter in drafters:
        try:
            if drafter.expected_chance(choice) >= chance:
                found.append(drafter)
        except BaseException:
            report_failure(drafter)
    return found


def _start(drafters: Sequence[Drafter], choice: Choice) -> CursorSet:
    cursors = []
    for drafter in drafters:
        try:
            if (cursor := drafter.start(choice)) is not None:
                cursors.append((drafter.source, cursor))
        except BaseException:
            report_failure(drafter)
    return CursorSet(cursors)


def _surplus(chances: deque[float], price: float) -> float:
    """The tokens that guessing brings at a position, on average, beyond the price of their rows."""
    return sum(chance - price for chance in chances if chance > price) / len(chances)
