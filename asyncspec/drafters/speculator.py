"""Makes a step's drafts: asks the drafters for what the planner wants, and learns from what was committed."""

import time
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from functools import reduce

from asyncspec.decoding.choice import Choice
from asyncspec.decoding.rules import Category
from asyncspec.drafters.calibration import Calibration
from asyncspec.drafters.cursors import NO_CURSORS, CursorSet, report_failure
from asyncspec.drafters.draft import NO_GUESSES, Draft, Guesses
from asyncspec.drafters.drafter import Drafter, start_cursors
from asyncspec.scheduling.planner import Planner
from asyncspec.scheduling.sequence import Group
from asyncspec.types.config import EngineConfig
from asyncspec.types.plan import Likeliest

_EXPLORE_EVERY = 64  # steps
_PRICE_SPAN = 16  # steps that the price is averaged over, so that a brief dip does not start a whole batch's cursors
_READ_IN_A_STEP = 16384  # tokens of context; the cursors of further choices start in later steps
_RECENT = 256  # positions by which a category of reply is judged
_STOP_SHARE = 0.5  # of their cost, below which running cursors stop; starting one again reads its reply again
_TIME_OVER_LEARNING = 4  # only learning a token can be timed on its own; guessing and learning take this much longer


class Speculator:
    def __init__(self, config: EngineConfig, drafters: Sequence[Drafter]) -> None:
        self.drafters = drafters  # when several guess one token, the first gets the credit
        self._learners = [drafter for drafter in drafters if drafter.learns_rows]
        self.fixed = config.speculation == "fixed"
        self.off = config.speculation == "off"
        self._limit = 0 if self.off else config.num_speculative_tokens
        self._cursors: dict[Choice, CursorSet] = {}  # after each choice's committed tokens
        self._with_all_cursors: dict[Choice, None] = {}  # only these show how well a category is guessed
        self._calibrations: dict[Category, Calibration] = defaultdict(Calibration)
        self._chances: dict[Category, deque[float]] = defaultdict(lambda: deque([0.5], _RECENT))  # of the best guess
        self._steps = 0
        self._price = 0.0  # of a row, recently
        self._seconds: dict[Category, float] = defaultdict(float)  # that the cursors have recently taken for a token

    def read(self, group: Group) -> None:
        """Any thread may call this one."""
        for drafter in self.drafters if self._limit else ():
            try:
                drafter.read(group)
            except BaseException:
                report_failure(drafter)

    def draft(self, choices: list[Choice], planner: Planner) -> dict[Choice, Draft]:
        """A draft, perhaps empty, for each choice that a cursor or a guide may have guesses for."""
        choices = [
            choice for choice in choices if choice.rules.drafts and (self.fixed or not choice.group.has_slow_guide)
        ]
        self._start_cursors(choices, planner)
        cursors, calibrations = self._cursors, self._calibrations
        drafts = {
            choice: Draft(choice, limit, cursors.get(choice, NO_CURSORS), calibrations[choice.rules.category])
            for choice in choices
            if (choice in cursors or choice.rules.guide)
            and (limit := min(self._limit, choice.rules.budget - choice.written - 1))
        }
        active = [draft for draft in drafts.values() if draft.may_grow]
        for draft in active if self._learners else ():
            draft.teaches = draft.choice.rules.has_free_text and draft.choice in self._with_all_cursors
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

    def without_guesses(self, choices: list[Choice], drafts: Mapping[Choice, Draft] = {}) -> dict[Choice, Guesses]:
        """Each choice's draft, or else an empty one."""
        return {
            choice: drafts.get(choice)
            or (NO_GUESSES if len(choice.tokens) >= choice.rules.masked_until else self._empty(choice))
            for choice in choices
        }

    def follow(self, choice: Choice, committed: list[int]) -> CursorSet | None:
        """Moves the choice's cursors on, as the next draft needs. Returns them as they were, for `learn`."""
        if (cursors := self._cursors.get(choice)) is not None:
            self._cursors[choice] = reduce(CursorSet.after, committed, cursors)
        return cursors

    def learn(
        self, choice: Choice, cursors: CursorSet, draft: Guesses, committed: list[int], rows: list[Likeliest]
    ) -> None:
        """Scores every guess whose position was reached, whether or not it was verified."""
        for slot, token in zip(draft.slots, committed, strict=False):
            if slot.forecast:
                slot.forecast.score(token)

        started = time.perf_counter()
        for token in committed:
            cursors.learn(token)
            cursors = cursors.after(token)
        learnt = time.perf_counter()
        if rows and isinstance(draft, Draft):
            for drafter in self._learners:
                try:
                    drafter.learn_rows(draft, rows)
                except BaseException:
                    report_failure(drafter)
        if choice not in self._with_all_cursors or not draft.slots[0].cursors:
            return
        category = choice.rules.category
        self._chances[category].extend(slot.chance for slot in draft.slots[: len(committed)])
        seconds = (_TIME_OVER_LEARNING * (learnt - started) + time.perf_counter() - learnt) / max(1, len(committed))
        usual = self._seconds[category]
        self._seconds[category] += (min(seconds, 2 * usual + 1e-6) - usual) / 32  # a stall counts for little

    def forget(self, choice: Choice) -> None:
        self._cursors.pop(choice, None)
        self._with_all_cursors.pop(choice, None)
        for drafter in self.drafters:
            try:
                drafter.forget(choice)
            except BaseException:
                report_failure(drafter)

    def _empty(self, choice: Choice) -> Draft:
        return Draft(choice, 0, NO_CURSORS, self._calibrations[choice.rules.category])

    def _start_cursors(self, choices: list[Choice], planner: Planner) -> None:
        """Under load few guesses are worth a row, and looking for them costs more than they bring.

        So a choice gets every drafter's cursor only once replies of its category repay them. Until then it gets those
        of the drafters that expect to pay. One choice of each category has them all, to keep its record fresh.
        """
        if not choices:
            return
        price = planner.price(choices[0].computed)
        self._price += (price - self._price) / _PRICE_SPAN
        price = max(price, self._price)
        paying, losing = set(), set()
        for category, chances in self._chances.items():
            surplus, cost = _surplus(chances, price), planner.rate * self._seconds[category]
            if surplus > cost:
                paying.add(category)
            elif surplus < _STOP_SHARE * cost:
                losing.add(category)
        watched = self._stop_cursors(losing)
        choices = [choice for choice in choices if choice not in self._with_all_cursors]
        read = 0
        for choice in choices:
            category = choice.rules.category
            if read < _READ_IN_A_STEP and (self.fixed or category in paying or category not in watched):
                read += len(choice.tokens)
                self._cursors[choice] = start_cursors(self.drafters, choice)
                self._with_all_cursors[choice] = None
                watched.add(category)
            elif choice not in self._cursors and (drafters := _expecting(self.drafters, choice, min(price, 1))):
                self._cursors[choice] = start_cursors(drafters, choice)

    def _stop_cursors(self, losing: set[Category]) -> set[Category]:
        """Leaves one choice of each losing category with all its cursors. Returns the categories that have any such."""
        watched: set[Category] = set()
        for choice in list(self._with_all_cursors):
            category = choice.rules.category
            if category in watched and category in losing and not self.fixed:
                del self._with_all_cursors[choice], self._cursors[choice]
            watched.add(category)
        return watched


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


def _surplus(chances: deque[float], price: float) -> float:
    """The tokens that guessing brings at a position, on average, beyond the price of their rows."""
    return sum(chance - price for chance in chances if chance > price) / len(chances)
