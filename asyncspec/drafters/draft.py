"""One choice's chain of guesses, from any mix of sources. It lives for one step, on guide positions of its own."""

import logging
from collections.abc import Callable, Hashable, Iterable
from itertools import takewhile
from typing import NamedTuple

from asyncspec.decoding.choice import Choice
from asyncspec.drafters.calibration import Calibration
from asyncspec.drafters.protocol import Guess, Tip
from asyncspec.events import Source
from asyncspec.guides.protocol import Guide
from asyncspec.mask import Mask

logger = logging.getLogger(__name__)

_NEARLY_CERTAIN = 0.999  # only a forced token has chance 1


class Slot:
    """A position at which the step picks a token, and what was guessed for it."""

    __slots__ = ("allowed", "best", "error", "forced", "guesses", "guide", "ranked", "survival")

    def __init__(self, guide: Guide, forced: int | None, survival: float) -> None:
        self.guide = guide
        self.forced = forced
        self.survival = survival  # the chance that the step gets here
        self.guesses: list[Guess] | None = None  # None: the drafters have not been asked
        self.allowed: dict[int, bool] = {}
        self.ranked: list[Candidate] = []
        self.best: Candidate | None = None
        self.error: Exception | None = None  # from the guide, when asked for its mask


class Candidate(NamedTuple):
    """A token that was guessed, with its calibrated chance."""

    chance: float
    token: int
    source: Source
    kind: Hashable


class Draft:
    def __init__(self, choice: Choice, limit: int, ask: Callable[[Tip], list[Guess]], calibration: Calibration) -> None:
        self.choice = choice
        self.context = len(choice.tokens)
        self.tokens: list[int] = []
        self.sources: list[Source] = []
        self.slots = [Slot(choice.guide, choice.forced, 1.0)]  # one more than tokens
        self.limit = limit
        self._ask = ask
        self._calibration = calibration

    @property
    def survival(self) -> float:
        return self.slots[-1].survival

    @property
    def open(self) -> bool:
        """Whether a guess would be of use here."""
        return len(self.tokens) < self.limit and self.slots[-1].forced is None

    def allows(self, token: int) -> bool:
        slot = self.slots[-1]
        if token not in slot.allowed:
            known = isinstance(token, int) and 0 <= token < self.choice.rules.vocab_size
            slot.allowed[token] = known and slot.guide.allows(token)
        return slot.allowed[token]

    def next_chance(self) -> float:
        if len(self.tokens) == self.limit:
            return 0.0
        slot = self.slots[-1]
        if slot.guesses is None:
            self.offer(self._ask(self) if slot.forced is None else ())
        return slot.best.chance if slot.best else 0.0

    def offer(self, guesses: Iterable[Guess]) -> None:
        """Adds guesses, all of them allowed, for the tip."""
        slot = self.slots[-1]
        slot.guesses = [*(slot.guesses or ()), *guesses]
        if slot.forced is None:
            slot.ranked = self._rank(slot.guesses)
            best = max(slot.ranked, key=lambda candidate: candidate.chance, default=None)
        else:
            best = Candidate(1.0, slot.forced, "forced", None)
        # The row before an EOS picks it, and nothing follows it, so it never needs a row of its own.
        slot.best = None if best and best.token in self.choice.rules.eos_ids else best

    def extend(self) -> bool:
        slot = self.slots[-1]
        if not slot.best:
            return False
        chance, token, source, _ = slot.best
        try:
            guide = slot.guide.after(token)
            ahead = None if guide.retry else Slot(guide, guide.forced(), slot.survival * chance)
        except Exception:  # plain decoding might never come here; if it does, the commit fails
            logger.debug("A guide failed on a guess.", exc_info=True)
            ahead = None
        if not ahead:
            slot.best = None
            return False
        self.slots.append(ahead)
        self.tokens.append(token)
        self.sources.append(source)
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

    def _rank(self, guesses: list[Guess]) -> list[Candidate]:
        """One candidate for each token guessed. How many guesses agree with it, and how many don't, is evidence."""
        rules = self.choice.rules
        setting = rules.guide is None, rules.sampling.temperature == 0, len(guesses)
        by_token: dict[int, list[Guess]] = {}
        for guess in guesses:
            by_token.setdefault(guess.token, []).append(guess)

        candidates = []
        for token, votes in by_token.items():
            strongest = max(votes, key=lambda guess: guess.chance)
            kind = strongest.source, strongest.kind, len(votes), setting
            chance = min(self._calibration.chance(kind, strongest.chance), _NEARLY_CERTAIN)
            candidates.append(Candidate(chance, token, votes[0].source, kind))
        return candidates
