"""One choice's chain of guesses, from any mix of sources. It lives for one step, on guide positions of its own."""

from contextlib import suppress
from itertools import takewhile

from asyncspec.decoding.choice import Choice
from asyncspec.drafters.calibration import Calibration, Forecast
from asyncspec.drafters.panel import Panel
from asyncspec.drafters.protocol import Guess
from asyncspec.types.events import Source
from asyncspec.types.guide import Guide
from asyncspec.types.mask import Mask


class Slot:
    """A position at which the step picks a token, and what was guessed for it."""

    __slots__ = ("allowed", "chance", "error", "forced", "forecast", "guesses", "guide", "panel", "survival", "token")

    def __init__(self, guide: Guide, forced: int | None, panel: Panel, survival: float) -> None:
        self.guide = guide
        self.forced = forced
        self.panel = panel
        self.survival = survival  # the chance that the step gets here
        self.allowed: dict[int, bool] = {}
        self.guesses: list[Guess] | None = None  # None: the drafters have not been asked
        self.forecast: Forecast | None = None
        self.token, self.chance = -1, 0.0  # the best guess
        self.error: Exception | None = None  # from the guide, when asked for its mask


class Draft:
    def __init__(self, choice: Choice, limit: int, panel: Panel, calibration: Calibration) -> None:
        self.choice = choice
        self.limit = limit
        self.context = len(choice.tokens)
        self.tokens: list[int] = []
        self.sources: list[Source] = []
        self.slots = [Slot(choice.guide, choice.forced, panel, 1.0)]  # one more than tokens
        self._calibration = calibration

    @property
    def survival(self) -> float:
        return self.slots[-1].survival

    @property
    def open(self) -> bool:
        """Whether a guess would be of use here."""
        return len(self.tokens) < self.limit and self.slots[-1].forced is None

    @property
    def promising(self) -> bool:
        """Whether anything could give the next guess."""
        slot = self.slots[-1]
        return bool(slot.panel or slot.chance) or slot.forced is not None

    def allows(self, token: int) -> bool:
        slot = self.slots[-1]
        allowed = slot.allowed.get(token)
        if allowed is None or type(token) is not int:
            known = type(token) is int and 0 <= token < self.choice.rules.vocab_size
            allowed = slot.allowed[token] = known and slot.guide.allows(token)
        return allowed

    def next_chance(self) -> float:
        if len(self.tokens) == self.limit:
            return 0.0
        slot = self.slots[-1]
        if slot.guesses is None:
            self.offer(slot.panel.guess(self.allows) if slot.forced is None else [])
        return slot.chance

    def offer(self, guesses: list[Guess]) -> None:
        """Adds guesses, all of them allowed, for the next token."""
        slot = self.slots[-1]
        slot.guesses = (slot.guesses or []) + guesses
        if slot.forced is not None:
            slot.token, slot.chance = slot.forced, 1.0
        elif guesses:
            slot.forecast = self._calibration.forecast(slot.guesses)
            chances = slot.forecast.chances
            slot.token = max(chances, key=chances.__getitem__)
            slot.chance = chances[slot.token]
        if slot.token in self.choice.rules.eos_ids:  # the row before picks it, and nothing follows: it needs no row
            slot.chance = 0.0

    def extend(self) -> bool:
        slot = self.slots[-1]
        token, chance = slot.token, slot.chance
        with suppress(Exception):  # plain decoding might never come here; if it does, the commit fails
            if chance and not (guide := slot.guide.after(token)).retry:
                self.slots.append(Slot(guide, guide.forced(), slot.panel.after(token), slot.survival * chance))
        if self.slots[-1] is slot:
            slot.chance = 0.0
            return False
        self.tokens.append(token)
        self.sources.append(next((guess.source for guess in slot.guesses or () if guess.token == token), "forced"))
        return True

    def retract(self) -> None:
        self.slots.pop()
        self.tokens.pop()
        self.sources.pop()

    def mask(self, index: int) -> Mask | None:
        slot = self.slots[index]
        try:
            return self.choice.rules.mask(slot.guide, self.choice.written + index)
        except Exception as error:
            slot.error = error
            return None

    def sound(self, picks: list[int]) -> list[int]:
        """The picks before any whose mask failed. That is an error only where plain decoding would meet it."""
        if error := self.slots[0].error:
            raise error
        return [pick for pick, _ in zip(picks, takewhile(lambda slot: not slot.error, self.slots), strict=False)]
