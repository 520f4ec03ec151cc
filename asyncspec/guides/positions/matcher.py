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
_SECONDS_PER_CALL = 0.005
_RESERVE_SECONDS = 0.5

Result = TypeVar("Result")


def new_matcher(lark: str, vocabulary: Vocabulary) -> LLMatcher:
    """Releases the GIL. Each request needs its own matcher, because copies share a lexer and fail together."""
    if vocabulary is byte_vocabulary():  # text has only one tokenization in bytes, so there is none to force
        lark += '\n%llguidance {"no_forcing": true}\n'
    grammar = json.dumps({"grammars": [{"lark_grammar": lark}]})
    return LLMatcher(vocabulary.llguidance, grammar, log_level=0, limits=_LIMITS)


def raise_if_failed(matcher: LLMatcher) -> None:
    if matcher.is_error():
        cause = matcher.get_error().strip().partition("\n")[0].rstrip(".")
        raise GuideError(f"The guide cannot continue: {cause}.")


class CpuTimeLimit:
    """Limits the CPU time of one request's calls to llguidance, which other replies have to wait for.

    An ambiguous grammar gets slower with every token. Each call earns a little time, up to a reserve, and spends what
    it takes. The guide fails when the reserve runs out.
    """

    def __init__(self) -> None:
        self._seconds = _RESERVE_SECONDS

    def timed(self, call: Callable[[], Result]) -> Result:
        started = time.thread_time()
        result = call()
        self._seconds = min(self._seconds + _SECONDS_PER_CALL - (time.thread_time() - started), _RESERVE_SECONDS)
        if self._seconds < 0:
            raise GuideError("The guide cannot continue: its grammar is too slow to follow.")
        return result


class MatcherPosition(Position):
    """Holds an earlier position's matcher and the tokens since, and copies the matcher only when it is needed.

    So a stretch of forced tokens costs one copy, and the end of a rejected draft costs none.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        matcher: LLMatcher,
        time_limit: CpuTimeLimit,
        unconsumed: tuple[int, ...] = (),
        forced_tokens: list[int] | None = None,
    ) -> None:
        self._vocabulary = vocabulary
        self._matcher = matcher
        self._time_limit = time_limit
        self._unconsumed = unconsumed
        self._forced_tokens = forced_tokens  # the tokens forced from here on; None until known
        self._mask: Mask | None = None

    @property
    def matcher(self) -> LLMatcher:
        """The matcher at this position. Never advance it: other positions share it."""
        if self._unconsumed:
            matcher = self._matcher.deep_copy()
            matcher.consume_tokens(list(self._unconsumed))
            self._matcher, self._unconsumed = matcher, ()
        raise_if_failed(self._matcher)
        return self._matcher

    @property
    def can_end(self) -> bool:
        return self.matcher.is_accepting()

    def forced(self) -> int | None:
        if self._forced_tokens is None:
            matcher, eos = self.matcher, self._vocabulary.eos_token_id
            forced_tokens = [eos] if matcher.is_stopped() else self._time_limit.timed(matcher.compute_ff_tokens)
            raise_if_failed(matcher)
            self._forced_tokens = forced_tokens
        return self._forced_tokens[0] if self._forced_tokens else None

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
                bitmask = self._time_limit.timed(self.matcher.compute_bitmask)
                raise_if_failed(self.matcher)
                self._mask = np.frombuffer(bitmask, np.uint32, len(self._vocabulary.eos_mask))
            else:
                self._mask = self._vocabulary.mask_forcing(forced)
        return self._mask

    def after(self, token: int) -> "MatcherPosition":
        # Calling `forced` here means that the next position inherits the same forced tokens whether or not a caller had
        # already asked for them.
        rest = self._forced_tokens[1:] if self.forced() == token and self._forced_tokens else None
        return MatcherPosition(
            self._vocabulary, self._matcher, self._time_limit, (*self._unconsumed, token), rest or None
        )

    def read(self, data: bytes) -> "MatcherPosition | None":
        if not data:
            return self
        if self._vocabulary is byte_vocabulary():
            self.mask()  # only a mask refills the lexer's fuel, without which it silently refuses every byte
        tokens = self._vocabulary.tokenize_by_byte(data)
        if self.matcher.validate_tokens(tokens) < len(data):
            return None
        return MatcherPosition(self._vocabulary, self.matcher, self._time_limit, tuple(tokens))
