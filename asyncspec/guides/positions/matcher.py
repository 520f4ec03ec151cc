"""Positions in a Lark grammar, followed by llguidance."""

import json
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits

from asyncspec.guides.positions.base import Position
from asyncspec.guides.positions.track import Answer, Origin, Path, Track
from asyncspec.guides.positions.vocabulary import Vocabulary, byte_vocabulary
from asyncspec.types.mask import Mask

# These count work, not time, so they stop a grammar at the same place on any machine.
_LIMITS: dict[str, Any] = {
    "initial_lexer_fuel": 4_000_000,
    "step_lexer_fuel": 1_000_000,
    "step_max_items": 200_000,
    "max_lexer_states": 100_000,
}
# A row has an item for each way in which the text so far may go on. In a grammar that we write, the grammar's size
# bounds that. In an ambiguous one the row grows with the reply, and a mask's cost with the cube of the row.
_ROW_ITEMS = 200_000
_USER_ROW_ITEMS = 500  # and one more for each rule, alternative and optional part
_MAX_USER_ROW_ITEMS = 2000


def new_matcher(lark: str, vocabulary: Vocabulary, row_items: int = _ROW_ITEMS) -> LLMatcher:
    """Releases the GIL. Each request needs its own matcher, because copies share a lexer and fail together."""
    if vocabulary is byte_vocabulary():  # text has only one tokenization in bytes, so there is none to force
        lark += '\n%llguidance {"no_forcing": true}\n'
    grammar = json.dumps({"grammars": [{"lark_grammar": lark}]})
    limits = LLParserLimits(max_items_in_row=row_items, verbose_errors=False, **_LIMITS)
    return LLMatcher(vocabulary.llguidance, grammar, log_level=0, limits=limits)


def first_position(lark: str, vocabulary: Vocabulary, *, from_user: bool = False) -> "MatcherPosition":
    """`from_user` says that the grammar may be ambiguous without bound."""
    row_items = _ROW_ITEMS
    if from_user:
        row_items = min(_USER_ROW_ITEMS + sum(map(lark.count, ":|?*")), _MAX_USER_ROW_ITEMS)
    origin = Origin(lambda: new_matcher(lark, vocabulary, row_items), vocabulary.eos_mask)
    return MatcherPosition(vocabulary, Track(origin), origin.path)


class MatcherPosition(Position):
    """Holds its tokens and an earlier position's track, and involves a matcher only when it is asked something.

    So a stretch of forced tokens needs one matcher, and the end of a rejected draft needs none.
    """

    def __init__(
        self, vocabulary: Vocabulary, track: Track, path: Path, forced_tokens: Sequence[int] | None = None
    ) -> None:
        self._vocabulary = vocabulary
        self._track = track
        self._path = path
        self._forced_tokens = forced_tokens  # the tokens forced from here on; None until known
        self._bitmask: bytes | None = None
        self._mask: Mask | None = None

    @property
    def can_end(self) -> bool:
        return self._ask(LLMatcher.is_accepting)

    def forced(self) -> int | None:
        if self._forced_tokens is None:
            eos = [self._vocabulary.eos_token_id]
            tokens = self._ask(lambda matcher: eos if matcher.is_stopped() else matcher.compute_ff_tokens(), _is_empty)
            self._forced_tokens = tokens and memoryview(array("I", tokens))  # its slices copy nothing
        return self._forced_tokens[0] if self._forced_tokens else None

    def forced_bytes(self) -> bytes:
        return self._ask(LLMatcher.compute_ff_bytes, _is_empty)

    def allows(self, token: int) -> bool:
        vocabulary = self._vocabulary
        if token in vocabulary.eos_ids:
            return self.can_end
        if (forced := self.forced()) is not None:
            return token == forced
        return 0 <= token < vocabulary.size and bool(vocabulary.tokens[token]) and self.admits([token])

    def admits(self, tokens: list[int]) -> bool:
        """Whether these tokens may come next, even where others are forced. The last may be EOS."""
        if tokens and tokens[0] in self._vocabulary.eos_ids:  # llguidance refuses even EOS once it has stopped
            return len(tokens) == 1 and self.can_end
        return self._ask(lambda matcher: matcher.validate_tokens(tokens) == len(tokens))

    def admitted(self, tokens: list[int]) -> int:
        """How many of these tokens may come next."""
        return self._ask(lambda matcher: matcher.validate_tokens(tokens), lambda count: count == len(tokens))

    def mask(self) -> Mask:
        if self._mask is None:
            forced = self.forced()
            if forced is None:
                self._mask = np.frombuffer(self.bitmask(), np.uint32, len(self._vocabulary.eos_mask))
            else:
                self._mask = self._vocabulary.mask_forcing(forced)
        return self._mask

    def bitmask(self) -> bytes:
        """The mask as llguidance gives it."""
        if self._bitmask is None:
            self._bitmask = self._ask(lambda matcher: self._track.bitmask(matcher))
        return self._bitmask

    def in_bitmask(self, token: int) -> bool:
        """Unlike `allows`, it knows signals, and asks llguidance once for all tokens."""
        return bool(self.bitmask()[token >> 3] >> (token & 7) & 1)

    def after(self, token: int) -> "MatcherPosition":
        # Calling `forced` here means that the next position inherits the same forced tokens whether or not a caller had
        # already asked for them.
        rest = self._forced_tokens[1:] if self.forced() == token and self._forced_tokens else None
        return MatcherPosition(self._vocabulary, self._track, Path(self._path, (token,)), rest or None)

    def moved(self, tokens: list[int]) -> "MatcherPosition":
        """The position after tokens that this one `admits`, none of them EOS."""
        return MatcherPosition(self._vocabulary, self._track, Path(self._path, tuple(tokens))) if tokens else self

    def read(self, data: bytes) -> "MatcherPosition | None":
        if not data:
            return self
        if self._vocabulary is byte_vocabulary():
            self.bitmask()  # only a mask refills the lexer's fuel
        tokens = self._vocabulary.tokenize_by_byte(data)
        return self.moved(tokens) if len(tokens) == len(data) and self.admits(tokens) else None

    def _ask(self, question: Callable[[LLMatcher], Answer], trusted: Callable[[Answer], object] = bool) -> Answer:
        if not self._track.moves and self._track.path is not self._path:
            self._track = self._track.branch()
        return self._track.ask(self._path, question, trusted)


def _is_empty(forced: Sequence[int]) -> bool:
    """An exhausted lexer can make a byte seem forced. If it hides one, the mask that follows still has only that."""
    return not forced
