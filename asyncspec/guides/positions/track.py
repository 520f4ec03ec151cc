"""Brings llguidance's matchers, which change as they read, to positions, which never do.

A copy of a matcher costs as much as the reply is long. So only a short reply has a copy for each position, and the
positions of a long one share a matcher that moves between them. Either way, what was asked at one position leaves no
trace in the answers at another.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from llguidance import LLMatcher

from asyncspec.types.errors import GuideError
from asyncspec.types.mask import Mask

_SHORT_TOKENS = 512  # up to here a copy costs less than moving back does
_MOVES_PER_REFILL = 1000  # only a mask refills the lexer's fuel, so a long replay needs some

Answer = TypeVar("Answer")


class DeadEndError(GuideError):
    """The text so far fits the grammar, but can neither go on nor end."""


class Path:
    """The tokens that lead to a position, as a chain of moves."""

    __slots__ = ("before", "length", "tokens")

    def __init__(self, before: "Path | None" = None, tokens: Sequence[int] = ()) -> None:
        self.before: Path = before or self
        self.tokens = tokens
        self.length: int = len(tokens) + (before.length if before else 0)


class Origin:
    """One request's matcher at the start of its grammar. All its copies share a lexer, which grows as it is used."""

    def __init__(self, make: Callable[[], LLMatcher], eos_mask: Mask) -> None:
        self._make = make
        self.path = Path()
        mask = self.renew()
        allowed = np.frombuffer(mask, np.uint32, len(eos_mask)) & ~eos_mask
        # A probe needs a token that is accepted, because a refusal may take the time to capture a backtrace.
        self._first_token = int(np.unpackbits(allowed.view(np.uint8), bitorder="little").argmax())

    def renew(self) -> bytes:
        """Starts again with an empty lexer. Returns the first mask, which sets the lexer's limits."""
        self.matcher = self._make()
        self.matcher.compute_ff_bytes()
        return self.matcher.compute_bitmask()

    def is_exhausted(self) -> bool:
        """A lexer past its limits silently refuses every byte, and says so only when given a token or a mask."""
        probe = self.matcher.deep_copy()
        return not probe.consume_token(self._first_token) and "lexer error" in probe.get_error()


class Track:
    """A matcher and the path that it has taken. Only one that `moves` is taken to other paths."""

    __slots__ = ("_masked", "_matcher", "_origin", "_source", "moves", "path")

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._source: LLMatcher | None = None  # the origin's matcher that this one descends from
        self._matcher = origin.matcher
        self._masked: list[Path] = []  # the places on the path at which llguidance has cached a mask
        self.path = origin.path
        self.moves = False

    def branch(self) -> "Track":
        """A copy, for a path that continues this one."""
        track = Track(self._origin)
        track._source, track._matcher, track.path = self._source, self._matcher.deep_copy(), self.path
        track.moves = self.path.length > _SHORT_TOKENS
        return track

    def ask(self, path: Path, question: Callable[[LLMatcher], Answer], trusted: Callable[[Answer], object]) -> Answer:
        """`trusted` tells the answers that an exhausted lexer cannot have given. Raises GuideError.

        Rejected guesses and other choices fill the lexer too. So its limits count only if a new one meets them.
        """
        for last_try in False, True:
            matcher = self._reach(path)
            answer = question(matcher)
            failed = matcher.is_error()
            if (trusted(answer) and not failed) or not self._origin.is_exhausted():
                break
            if last_try:
                raise GuideError("The guide cannot continue: its patterns are too complex to follow.")
            self._origin.renew()
        if failed:
            raise _explained(matcher.get_error())
        return answer

    def bitmask(self, matcher: LLMatcher) -> bytes:
        """A question for `ask`. llguidance caches a mask wherever it forces nothing."""
        if self.moves and not matcher.is_stopped() and not matcher.compute_ff_bytes():
            self._masked.append(self.path)
        return matcher.compute_bitmask()

    def _reach(self, path: Path) -> LLMatcher:
        if self._source is not self._origin.matcher or self._matcher.is_error():  # an error is for ever
            self._restart()
        if path is self.path:
            return self._matcher
        fork = _fork(self.path, path)
        if fork is not self.path and not self._go_back(fork):
            self._restart()
        ahead = []
        while path is not self.path:
            ahead.append(path)
            path = path.before
        for count, self.path in enumerate(reversed(ahead), 1):
            self._matcher.consume_tokens(list(self.path.tokens))
            # The limit on a row's items applies after the forced bytes, so they are worked out on every way here.
            self._matcher.compute_ff_bytes()
            if count % _MOVES_PER_REFILL == 0:
                self.bitmask(self._matcher)
        return self._matcher

    def _go_back(self, fork: Path) -> bool:
        """Goes to `fork` or a little before it, if it can.

        A rollback keeps the cached mask, which llguidance would then take for that of any other text with as many
        lexemes. Computing a mask on the part of the path that stays replaces it.
        """
        masked = self._masked
        stale = bool(masked) and masked[-1].length > fork.length
        while masked and masked[-1].length > fork.length:
            masked.pop()
        if stale and not masked:
            return False
        target = masked[-1] if stale else fork
        self._matcher.rollback(self.path.length - target.length)
        self._matcher.compute_ff_bytes()
        if stale:
            self._matcher.compute_bitmask()
        self.path = target
        return not self._matcher.is_error()

    def _restart(self) -> None:
        self._source = self._origin.matcher
        self._matcher, self._masked, self.path = self._source.deep_copy(), [], self._origin.path


def _fork(one: Path, other: Path) -> Path:
    """The longest path that both continue."""
    while one is not other:
        one, other = (one.before, other) if one.length > other.length else (one, other.before)
    return one


def _explained(error: str) -> GuideError:
    cause = error.strip().partition("\n")[0].rstrip(".")
    if "NoExtension" in cause:
        return DeadEndError("The guide cannot continue: its grammar allows nothing after this text.")
    if "Current row has" in cause or "Too many items" in cause:
        return GuideError("The guide cannot continue: its grammar is too ambiguous, or too deeply right-recursive.")
    return GuideError(f"The guide cannot continue: {cause}.")
