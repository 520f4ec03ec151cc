"""Positions in a Lark grammar, followed by llguidance."""

import json
import time
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from llguidance import LLMatcher, LLParserLimits

from asyncspec.guides.positions.base import Position
from asyncspec.guides.positions.vocabulary import Vocabulary, byte_vocabulary
from asyncspec.types.errors import GuideError
from asyncspec.types.mask import Mask

# These count work, not time, so they stop a grammar at the same place on any machine.
_LIMITS = LLParserLimits(
    initial_lexer_fuel=4_000_000,
    step_lexer_fuel=1_000_000,
    step_max_items=200_000,
    max_lexer_states=100_000,
    verbose_errors=False,
)
_SECONDS_PER_QUESTION = 0.005
_RESERVE_SECONDS = 0.5

Answer = TypeVar("Answer")


def new_matcher(lark: str, vocabulary: Vocabulary) -> LLMatcher:
    """Releases the GIL. Copies share one lexer, and fail together, so no two requests share a matcher."""
    if vocabulary is byte_vocabulary():  # bytes can be spelled in one way only
        lark += '\n%llguidance {"no_forcing": true}\n'
    grammar = json.dumps({"grammars": [{"lark_grammar": lark}]})
    return LLMatcher(vocabulary.llguidance, grammar, log_level=0, limits=_LIMITS)


def raise_if_failed(matcher: LLMatcher) -> None:
    if matcher.is_error():
        cause = matcher.get_error().strip().partition("\n")[0].rstrip(".")
        raise GuideError(f"The guide cannot continue: {cause}.")


class Allowance:
    """CPU time for one request's grammar. Other replies wait for it, and an ambiguous one grows ever slower."""

    def __init__(self) -> None:
        self._seconds = _RESERVE_SECONDS

    def spend(self, question: Callable[[], Answer]) -> Answer:
        started = time.thread_time()
        answer = question()
        self._seconds = min(self._seconds + _SECONDS_PER_QUESTION - (time.thread_time() - started), _RESERVE_SECONDS)
        if self._seconds < 0:
            raise GuideError("The guide cannot continue: its grammar is too slow to follow.")
        return answer


class Matched(Position):
    """Holds an earlier position's matcher and the tokens since, and copies it only when it has to be asked.

    So a run of forced tokens costs one copy, and the end of a rejected draft costs none.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        matcher: LLMatcher,
        allowance: Allowance,
        unread: tuple[int, ...] = (),
        run: list[int] | None = None,
    ) -> None:
        self._vocabulary = vocabulary
        self._matcher = matcher
        self._allowance = allowance
        self._unread = unread
        self._run = run  # the tokens forced from here on; None until known
        self._mask: Mask | None = None

    @property
    def matcher(self) -> LLMatcher:
        """For questions only: other positions share it."""
        if self._unread:
            matcher = self._matcher.deep_copy()
            matcher.consume_tokens(list(self._unread))
            self._matcher, self._unread = matcher, ()
        raise_if_failed(self._matcher)
        return self._matcher

    @property
    def can_end(self) -> bool:
        return self.matcher.is_accepting()

    def forced(self) -> int | None:
        if self._run is None:
            matcher, eos = self.matcher, self._vocabulary.eos_token_id
            run = [eos] if matcher.is_stopped() else self._allowance.spend(matcher.compute_ff_tokens)
            raise_if_failed(matcher)
            self._run = run
        return self._run[0] if self._run else None

    def allows(self, token: int) -> bool:
        vocabulary = self._vocabulary
        if token in vocabulary.eos_ids:
            return self.can_end
        if (forced := self.forced()) is not None:
            return token == forced
        if not 0 <= token < vocabulary.size or not vocabulary.tokens[token]:
            return False
        return self.matcher.validate_tokens([token]) == 1

    def mask(self) -> Mask:
        if self._mask is None:
            forced = self.forced()
            if forced is None:
                bitmask = self._allowance.spend(self.matcher.compute_bitmask)
                raise_if_failed(self.matcher)
                self._mask = np.frombuffer(bitmask, np.uint32, len(self._vocabulary.eos_mask))
            else:
                self._mask = self._vocabulary.forcing(forced)
        return self._mask

    def after(self, token: int) -> "Matched":
        # Asking first makes the run that a position inherits independent of what its parent was asked.
        rest = self._run[1:] if self.forced() == token and self._run else None
        return Matched(self._vocabulary, self._matcher, self._allowance, (*self._unread, token), rest or None)

    def read(self, data: bytes) -> "Matched | None":
        if not data:
            return self
        if self._vocabulary is byte_vocabulary():
            self.mask()  # only a mask refills the lexer's fuel, without which it silently refuses every byte
        tokens = self._vocabulary.spell_by_byte(data)
        if self.matcher.validate_tokens(tokens) < len(data):
            return None
        return Matched(self._vocabulary, self.matcher, self._allowance, tuple(tokens))
