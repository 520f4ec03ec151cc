"""Makes a reply finish within its budget, by keeping at every position an ending that still fits.

A token after which no ending fits is taken back (`retry`). Once the ending needs every token that is left, it is
forced. Until then the masks are the plain guide's, so a reply that fits is unchanged.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

from asyncspec.guides.budget.search import EndingSearch
from asyncspec.guides.positions.base import Position
from asyncspec.guides.positions.markers import BeforeMarker, Either, Expected
from asyncspec.guides.positions.matcher import MatcherPosition
from asyncspec.guides.positions.retry import RetryingGuide
from asyncspec.guides.positions.vocabulary import Vocabulary
from asyncspec.guides.values.position import JsonPosition
from asyncspec.types.errors import GuideError, RequestError
from asyncspec.types.guide import Steering
from asyncspec.types.mask import Mask

_MAX_ENDING_BYTES = 8192
_FIRST_STEPS = 20_000  # search steps allowed before the reply starts
_LATER_STEPS = 4_000  # search steps allowed after each token; fewer, because other replies wait meanwhile


@dataclass(frozen=True, slots=True)
class Ending:
    """Text that validly closes the reply from some position."""

    text: bytes
    tokens: list[int] | None = None  # None while the budget has room for a token for each byte

    @property
    def cost(self) -> int:
        """An upper bound on the tokens that it takes, EOS included."""
        return 1 + len(self.text if self.tokens is None else self.tokens)


class EndingFinder:
    """Finds endings for one request, from positions in the byte vocabulary."""

    def __init__(self, vocabulary: Vocabulary, samples: list[bytes], raw_endings: list[bytes]) -> None:
        self.vocabulary = vocabulary
        self._new_search = partial(EndingSearch, samples, raw_endings)
        self._after_marker: dict[Position, bytes | None] = {}

    def first(self, in_bytes: Position, budget: int) -> Ending:
        """The ending of a reply that has not begun. Raises RequestError."""
        ending = self.find(in_bytes, b"", budget, _FIRST_STEPS)
        if ending is None:
            raise RequestError("No way to end a reply under this constraint was found.", "finish_within_budget")
        if ending.cost > budget:
            message = f"finish_within_budget needs at least {ending.cost} tokens for this constraint, but has {budget}."
            raise RequestError(message, "max_tokens")
        return ending

    def find(self, in_bytes: Position, hint: bytes, left: int, steps: int) -> Ending | None:
        """An ending that costs less than `left` tokens if one is found, and otherwise the cheapest found."""
        found = self._search(in_bytes, hint, steps)
        if found is None or len(found) + 1 < left:
            return None if found is None else Ending(found)
        ending = self._tokenized(found)
        grammar = in_bytes.grammar if isinstance(in_bytes, JsonPosition) else in_bytes
        if ending.cost >= left and isinstance(grammar, MatcherPosition):
            shorter = self._tokenized(self._new_search(steps // 5).shorten(grammar, found))
            if shorter.cost <= ending.cost and in_bytes.can_end_after(shorter.text):
                return shorter
        return ending

    def _tokenized(self, text: bytes) -> Ending:
        return Ending(text, self.vocabulary.tokenize(text))

    def _search(self, in_bytes: Position, hint: bytes, steps: int) -> bytes | None:
        if in_bytes.can_end:
            return b""
        search = self._new_search(steps)
        if isinstance(in_bytes, MatcherPosition):
            return search.find(in_bytes, hint, _MAX_ENDING_BYTES)
        if isinstance(in_bytes, JsonPosition):
            return _without_repeats(in_bytes, hint, search)
        if isinstance(in_bytes, BeforeMarker):
            return self._through(in_bytes.marker.text[len(in_bytes.seen) :], in_bytes.marker.then)
        if isinstance(in_bytes, Expected):
            return self._through(min(in_bytes.texts, key=len), in_bytes.then)
        assert isinstance(in_bytes, Either)
        found = (self._shortest(way, hint, steps) for way in (in_bytes.plain, in_bytes.special))
        valid = [ending for ending in found if ending is not None and in_bytes.can_end_after(ending)]
        return min(valid, key=len, default=None)

    def _through(self, marker: bytes, then: Position) -> bytes | None:
        if then not in self._after_marker:
            self._after_marker[then] = self._shortest(then, b"", _FIRST_STEPS)
        rest = self._after_marker[then]
        return None if rest is None else marker + rest

    def _shortest(self, in_bytes: Position, hint: bytes, steps: int) -> bytes | None:
        ending = self.find(in_bytes, hint, 0, steps)
        return ending.text if ending else None


def _without_repeats(position: JsonPosition, hint: bytes, search: EndingSearch) -> bytes | None:
    """Follows the grammar's ending up to its first repeat, steps around that, and searches again."""
    done = b""
    while (found := search.find(position.grammar, hint, _MAX_ENDING_BYTES - len(done))) is not None:
        if position.can_end_after(found):
            return done + found
        good = 0
        while moved := position.read(found[good : good + 1]):
            position, good = moved, good + 1
        if not (way_out := position.way_out()) or not (moved := position.read(way_out)):
            break
        position, done, hint = moved, done + found[:good] + way_out, found[good:]
    return None


@dataclass(frozen=True, slots=True)
class BudgetPosition:
    """A guide's position, together with an ending that fits in the tokens that are left."""

    finder: EndingFinder
    guide: RetryingGuide
    in_bytes: Position  # the same position as `guide`, in the byte vocabulary
    ending: Ending
    left: int  # tokens left in the budget, EOS included
    arrived: tuple[Steering, ...] = ()  # what the last token steered
    was_cut: bool = False  # the ending has been forced on the reply
    second_try: bool = False  # a token was taken back here, so the ending's first token is forced
    retry: "BudgetPosition | None" = None

    @property
    def steered(self) -> tuple[Steering, ...]:
        cuts = not (self.was_cut or self.second_try) and self._restricts
        return (*self.arrived, self.in_bytes.steering("budget")) if cuts else self.arrived

    @property
    def _restricts(self) -> bool:
        return self.second_try or (self._forcing and self.forced() != self.guide.forced())

    @property
    def _forcing(self) -> bool:
        return self.second_try or self.ending.cost == self.left

    def forced(self) -> int | None:
        if not self._forcing:
            return self.guide.forced()
        vocabulary, ending = self.finder.vocabulary, self.ending
        return [*(ending.tokens or vocabulary.tokenize(ending.text)), vocabulary.eos_token_id][0]

    def expected(self) -> int | None:
        return self.guide.expected()

    def allows(self, token: int) -> bool:
        return token == self.forced() if self._forcing else self.guide.allows(token)

    def mask(self) -> Mask | None:
        token = self.forced()
        return self.guide.mask() if token is None else self.finder.vocabulary.mask_forcing(token)

    def can_end_after(self, data: bytes) -> bool:
        return self.guide.can_end_after(data)

    def after(self, token: int) -> "BudgetPosition":
        guide, left = self.guide.after(token), self.left - 1
        if guide.retry and not self._forcing:
            return replace(self, retry=replace(self, guide=guide.retry, arrived=guide.retry.steered))
        piece = self.finder.vocabulary.tokens[token]
        in_bytes = None if self.retry or guide.retry else self.in_bytes.read(piece)
        ending = self._next_ending(token, piece, in_bytes) if in_bytes else None
        if in_bytes is None or ending is None or ending.cost > left:
            # If even the forced token leaves no ending, another try would force it again, for ever.
            if self.second_try and not self.retry and token == self.forced():
                raise GuideError("The guide cannot continue: the ending that it had found does not hold.")
            return replace(self, guide=guide, retry=self.retry or self._second_try(piece))
        restricts = self._restricts
        dictated = _dictated(self.in_bytes, piece) if restricts or self.was_cut else ()
        steered = (*guide.steered, *dictated)
        was_cut = self.was_cut or (restricts and not self.second_try)
        return BudgetPosition(self.finder, guide, in_bytes, ending, left, steered, was_cut)

    def _second_try(self, refused: bytes) -> "BudgetPosition":
        """The known ending may be an old one, with a digit to spare that would now change a finished number."""
        found = self.finder.find(self.in_bytes, self.ending.text, 0, _LATER_STEPS)
        ending = found if found and found.cost <= self.left else self.ending
        shared = sum(takewhile(bool, map(int.__eq__, refused, ending.text)))
        parting = self.in_bytes.read(refused[:shared]) or self.in_bytes
        return replace(self, ending=ending, arrived=(parting.steering("budget"),), second_try=True)

    def _next_ending(self, token: int, piece: bytes, in_bytes: Position) -> Ending | None:
        known, left = self.ending, self.left - 1
        hint = known.text.removeprefix(piece)
        if known.tokens and known.tokens[0] == token:
            return Ending(hint, known.tokens[1:])
        still_valid = hint != known.text or (
            isinstance(in_bytes, MatcherPosition | JsonPosition) and in_bytes.can_end_after(hint)
        )
        if still_valid and len(hint) + 1 < left:
            return Ending(hint)
        return self.finder.find(in_bytes, hint, left, _LATER_STEPS)


def _dictated(in_bytes: Position, data: bytes) -> Iterator[Steering]:
    """The values that begin in text which the budget has dictated, and the containers that it closes early."""
    for byte in (data[at : at + 1] for at in range(len(data))):
        before, in_bytes = in_bytes, in_bytes.read(byte) or in_bytes
        if isinstance(in_bytes, JsonPosition) and isinstance(before, JsonPosition):
            if in_bytes.reader.values > before.reader.values:
                yield in_bytes.steering("budget")
            elif byte in b"]}" and not before.in_string and (longer := before.read(b",")):
                yield longer.steering("budget")
