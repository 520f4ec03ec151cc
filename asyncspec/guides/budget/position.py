"""Makes a reply finish within its budget. The rule: every position knows an ending that still fits.

A token after which none fits is taken back (`retry`), and once the ending needs every token left, it is forced.
Until then the masks are the plain guide's, so a reply that fits is unchanged.
"""

from dataclasses import dataclass, replace

from asyncspec.guides.budget.search import Search, ends_with
from asyncspec.guides.positions.base import Position
from asyncspec.guides.positions.markers import CallsOrValue, Dormant
from asyncspec.guides.positions.matcher import Matched
from asyncspec.guides.positions.vocabulary import Vocabulary
from asyncspec.types.errors import GuideError, RequestError
from asyncspec.types.mask import Mask

_MAX_ENDING_BYTES = 8192
_FIRST_STEPS = 20_000  # of search, before the reply starts
_LATER_STEPS = 4_000  # for one token, which other replies wait for


@dataclass(frozen=True, slots=True)
class Ending:
    text: bytes
    tokens: list[int] | None = None  # worked out only once the budget is less than the text has bytes

    @property
    def cost(self) -> int:
        """At most this many tokens, with EOS."""
        return 1 + len(self.text if self.tokens is None else self.tokens)


class Endings:
    """Finds endings for one request, from positions in the byte vocabulary."""

    def __init__(self, vocabulary: Vocabulary, phrases: list[bytes]) -> None:
        self.vocabulary = vocabulary
        self._phrases = phrases
        self._after_marker: dict[Position, bytes | None] = {}

    def find(self, text: Position, hint: bytes, left: int, steps: int) -> Ending | None:
        """One that costs less than `left` if it can be found, and otherwise the cheapest found."""
        found = self._search(text, hint, Search(self._phrases, steps))
        if found is None or len(found) + 1 < left:
            return None if found is None else Ending(found)
        ending = self._spelled(found)
        if ending.cost >= left and isinstance(text, Matched):
            shorter = self._spelled(Search(self._phrases, steps // 5).shorten(text.matcher, found))
            return min(shorter, ending, key=lambda ending: ending.cost)
        return ending

    def _spelled(self, text: bytes) -> Ending:
        return Ending(text, self.vocabulary.spell(text))

    def _search(self, text: Position, hint: bytes, search: Search) -> bytes | None:
        if text.can_end:
            return b""
        if isinstance(text, Matched):
            return search.find(text.matcher, hint, _MAX_ENDING_BYTES)
        if isinstance(text, Dormant):
            then = text.marker.then
            if then not in self._after_marker:
                self._after_marker[then] = self._shortest(then, b"", _FIRST_STEPS)
            rest = self._after_marker[then]
            return None if rest is None else text.marker.text[len(text.seen) :] + rest
        assert isinstance(text, CallsOrValue)
        found = (self._shortest(branch, hint, _LATER_STEPS) for branch in (text.value, text.calls))
        valid = [ending for ending in found if ending is not None and (end := text.read(ending)) and end.can_end]
        return min(valid, key=len, default=None)

    def _shortest(self, text: Position, hint: bytes, steps: int) -> bytes | None:
        ending = self.find(text, hint, 0, steps)
        return ending.text if ending else None


def within_budget(guide: Position, text: Position, endings: Endings, budget: int) -> "Budgeted":
    """`guide` and `text` are one constraint's first position, in the model's vocabulary and in bytes."""
    ending = endings.find(text, b"", budget, _FIRST_STEPS)
    if ending is None:
        raise RequestError("No way to end a reply under this constraint was found.", "finish_within_budget")
    if ending.cost > budget:
        message = f"finish_within_budget needs at least {ending.cost} tokens for this constraint, but has {budget}."
        raise RequestError(message, "max_tokens")
    return Budgeted(endings, guide, text, ending, budget)


@dataclass(frozen=True, slots=True)
class Budgeted:
    endings: Endings
    guide: Position
    text: Position  # the same place, in bytes
    ending: Ending
    left: int  # tokens, with EOS
    was_steered: bool = False
    second_try: bool = False  # a token was taken back here
    retry: "Budgeted | None" = None

    @property
    def steered(self) -> bool:
        return self.was_steered or self.second_try or (self._forcing and self.forced() != self.guide.forced())

    @property
    def _forcing(self) -> bool:
        return self.second_try or self.ending.cost == self.left

    def forced(self) -> int | None:
        if not self._forcing:
            return self.guide.forced()
        vocabulary, ending = self.endings.vocabulary, self.ending
        return [*(ending.tokens or vocabulary.spell(ending.text)), vocabulary.eos_token_id][0]

    def allows(self, token: int) -> bool:
        return token == self.forced() if self._forcing else self.guide.allows(token)

    def mask(self) -> Mask | None:
        token = self.forced()
        return self.guide.mask() if token is None else self.endings.vocabulary.forcing(token)

    def after(self, token: int) -> "Budgeted":
        guide, left = self.guide.after(token), self.left - 1
        piece = self.endings.vocabulary.tokens[token]
        text = None if self.retry else self.text.read(piece)
        ending = self._next_ending(token, piece, text) if text else None
        if text is None or ending is None or ending.cost > left:
            if self.second_try and not self.retry and token == self.forced():  # a third try would be the same, for ever
                raise GuideError("The guide cannot continue: the ending that it had found does not hold.")
            return replace(self, guide=guide, retry=self.retry or replace(self, second_try=True))
        return Budgeted(self.endings, guide, text, ending, left, self.steered)

    def _next_ending(self, token: int, piece: bytes, text: Position) -> Ending | None:
        known, left = self.ending, self.left - 1
        hint = known.text.removeprefix(piece)
        if known.tokens and known.tokens[0] == token:
            return Ending(hint, known.tokens[1:])
        still_valid = hint != known.text or (isinstance(text, Matched) and ends_with(text.matcher, hint))
        if still_valid and len(hint) + 1 < left:
            return Ending(hint)
        return self.endings.find(text, hint, left, _LATER_STEPS)
