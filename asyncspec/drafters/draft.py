"""One choice's chain of guesses, from any mix of sources. It lasts one step, and leaves the choice unchanged."""

from contextlib import suppress
from itertools import takewhile

from asyncspec.decoding.choice import Choice
from asyncspec.decoding.rules import Unguided
from asyncspec.drafters.calibration import Calibration, Forecast, Vote
from asyncspec.drafters.cursors import NO_CURSORS, CursorSet
from asyncspec.types.events import Source
from asyncspec.types.guide import Guide
from asyncspec.types.mask import Mask

_EXPECTED_CHANCE = 0.8  # of the token that a guide expects, until calibration knows better


class Slot:
    """A position at which the step picks a token, and what was guessed for it."""

    __slots__ = ("allowed", "chance", "cursors", "error", "forced", "forecast", "guide", "survival", "token", "votes")

    def __init__(self, guide: Guide, forced: int | None, cursors: CursorSet, survival: float) -> None:
        self.guide = guide
        self.forced = forced
        self.cursors = cursors
        self.survival = survival  # the chance that every guess before this position is accepted
        self.allowed: dict[int, bool] = {}
        self.votes: list[Vote] | None = None  # None: the cursors have not been asked
        self.forecast: Forecast | None = None
        self.token, self.chance = -1, 0.0  # the best guess
        self.error: Exception | None = None  # from the guide, when asked for its mask


class Guesses:
    """What a step verifies for one choice."""

    teaches = False  # whether a drafter learns from its rows

    def __init__(self, first: Slot) -> None:
        self.tokens: list[int] = []
        self.sources: list[Source] = []
        self.guides: list[Guide] = []  # after each token
        self.slots = [first]  # one more than tokens

    def masks(self) -> list[Mask | None]:
        return [None]

    def picks_before_error(self, picks: list[int]) -> list[int]:
        return picks


NO_GUESSES = Guesses(Slot(Unguided(), None, NO_CURSORS, 1.0))  # shared by all choices that have no mask either


class Draft(Guesses):
    def __init__(self, choice: Choice, limit: int, cursors: CursorSet, calibration: Calibration) -> None:
        super().__init__(Slot(choice.guide, choice.forced, cursors, 1.0))
        self.choice = choice
        self.limit = limit
        self.context = len(choice.tokens)
        self._calibration = calibration

    @property
    def survival(self) -> float:
        return self.slots[-1].survival

    @property
    def needs_guess(self) -> bool:
        """Whether it has room for another token, and the guide does not force that one."""
        return len(self.tokens) < self.limit and self.slots[-1].forced is None

    @property
    def may_grow(self) -> bool:
        """Whether a cursor or the guide could give the next token."""
        slot = self.slots[-1]
        return bool(slot.cursors) or slot.forced is not None

    def allows(self, token: int) -> bool:
        if type(token) is not int:
            return False
        slot = self.slots[-1]
        allowed = slot.allowed.get(token)
        if allowed is None:
            allowed = slot.allowed[token] = 0 <= token < self.choice.rules.vocab_size and slot.guide.allows(token)
        return allowed

    def next_chance(self) -> float:
        if len(self.tokens) == self.limit:
            return 0.0
        slot = self.slots[-1]
        if slot.votes is None:
            self.ask_cursors()
        return slot.chance

    def ask_cursors(self) -> None:
        """Finds the best guess for the next token. A drafter that has since worked out a new one calls this again."""
        slot = self.slots[-1]
        slot.votes = slot.cursors.votes(self.allows, self._calibration) if slot.forced is None else []
        if slot.forced is None and (expected := self._expected()) is not None:
            slot.votes.append((expected, self._calibration.weight("suffix", "next key", _EXPECTED_CHANCE), "suffix"))
        if slot.forced is not None:
            slot.token, slot.chance = slot.forced, 1.0
        elif slot.votes:
            slot.forecast = Forecast(slot.votes)
            chances = slot.forecast.chances
            slot.token = max(chances, key=chances.__getitem__)
            slot.chance = chances[slot.token]
        if slot.token in self.choice.rules.eos_ids:  # nothing follows EOS, so a row for it would be wasted
            slot.chance = 0.0

    def _expected(self) -> int | None:
        with suppress(Exception):  # as in `extend`
            token = self.slots[-1].guide.expected()
            return token if token is not None and self.allows(token) else None
        return None

    def extend(self) -> bool:
        slot = self.slots[-1]
        token, chance = slot.token, slot.chance
        # A guide that fails on a guess only ends the draft. If the token is really picked, the commit fails too.
        with suppress(Exception):
            if chance and not (guide := slot.guide.after(token)).retry:
                self.slots.append(Slot(guide, guide.forced(), slot.cursors.after(token), slot.survival * chance))
        if self.slots[-1] is slot:
            slot.chance = 0.0
            return False
        self.tokens.append(token)
        self.guides.append(self.slots[-1].guide)
        self.sources.append(next((source for voted, _, source in slot.votes or () if voted == token), "forced"))
        return True

    def retract(self) -> None:
        self.slots.pop()
        self.tokens.pop()
        self.guides.pop()
        self.sources.pop()

    def masks(self) -> list[Mask | None]:
        return [self.mask(index) if slot.forced is None else None for index, slot in enumerate(self.slots)]

    def mask(self, index: int) -> Mask | None:
        slot = self.slots[index]
        try:
            return self.choice.rules.mask(slot.guide, self.choice.tokens, self.tokens[:index])
        except Exception as error:
            slot.error = error
            return None

    def picks_before_error(self, picks: list[int]) -> list[int]:
        """Drops the picks from the first whose mask failed.

        A failure at the first position is raised, as in plain decoding. A later one waits until a step starts there.
        """
        if error := self.slots[0].error:
            raise error
        return [pick for pick, _ in zip(picks, takewhile(lambda slot: not slot.error, self.slots), strict=False)]
