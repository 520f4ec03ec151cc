"""Finds a short way to end a reply, by searching the bytes that its grammar allows.

llguidance's states are opaque, so the search tells them apart by the bytes that each allows. It can miss an ending
or find a longer one than exists, but what it returns is always valid. No clock affects what it finds.
"""

import string
import time
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher

from asyncspec.guides.positions.matcher import raise_if_failed
from asyncspec.types.errors import GuideError

_END = 256  # the byte vocabulary's EOS
_CLOSERS = b'"}])'
_PUNCTUATION = _CLOSERS + b",:"  # where these are allowed, they nearly always lead towards an ending
_LIKELY = _PUNCTUATION + f"0a@{string.digits}{string.ascii_letters}{string.punctuation}".encode().replace(b"\\", b"")
_OPEN_TEXT = 60  # with this many bytes allowed, the position is in free text and not in syntax
_FILLERS = [char * 4096 for char in (b"a", b"0", b"A")]  # moves that meet a minimum length in one go
_REJOIN_TRIES = 6  # tails of the hint that are tested at one position
_DETOURS = 12  # other bytes that `shorten` tries at one position
_MAX_SECONDS = 2  # of CPU time, for a grammar whose every step is slow


@lru_cache(maxsize=1024)
def _ranked_bytes(bitmask: bytes) -> bytes:
    allowed = np.unpackbits(np.frombuffer(bitmask, np.uint8), bitorder="little").tobytes()
    first = b'"a0@' if sum(allowed) >= _OPEN_TEXT else b""
    return bytes(byte for byte in dict.fromkeys([*first, *_LIKELY, *b" \n", *range(256)]) if allowed[byte])


class EndingSearch:
    """One search, with a limit on its steps. It reads matchers of the byte vocabulary and never changes them."""

    def __init__(self, samples: list[bytes], steps: int) -> None:
        self._samples = samples + _FILLERS
        self._steps = steps
        self._deadline = time.thread_time() + _MAX_SECONDS

    def find(self, matcher: LLMatcher, hint: bytes, limit: int) -> bytes | None:
        """An ending of at most `limit` bytes, or None.

        `hint` is the ending of an earlier position. The search is quick if it can rejoin a tail of that one.
        """
        ending = self._walk(matcher, hint, limit, optimistic=True)
        return self._walk(matcher, hint, limit, optimistic=False) if ending is None else ending

    def shorten(self, matcher: LLMatcher, ending: bytes) -> bytes:
        """Goes along an ending, and at each choice looks for a part to skip or a shorter branch."""
        matcher, done = matcher.deep_copy(), b""
        while ending and self._steps > 0:
            options = self._options(matcher)
            if matcher.is_accepting():
                return done
            if len(options) > 1 and ending[:1] != done[-1:]:
                ending = self._shorter(matcher, options, ending)
            matcher.consume_token(ending[0])
            done, ending = done + ending[:1], ending[1:]
        return done + ending

    def _shorter(self, matcher: LLMatcher, options: bytes, ending: bytes) -> bytes:
        tails = (ending[start:] for start in range(len(ending) - 1, 0, -1) if ending[start] in options)
        ending = next((tail for tail in tails if self._ends(matcher, tail)), ending)
        for byte in options[:_DETOURS] if len(options) < _OPEN_TEXT else b"":
            if byte != ending[0] and len(ending) > 1:
                rest = self._walk(_moved(matcher, bytes([byte])), ending[1:], len(ending) - 2, optimistic=True)
                ending = ending if rest is None else bytes([byte]) + rest
        return ending

    def _walk(self, matcher: LLMatcher, hint: bytes, limit: int, *, optimistic: bool) -> bytes | None:
        """Takes the most promising move at each position, preferring those least tried with the same options.

        An `optimistic` walk repeats punctuation freely, tries unlikely bytes only when no likely one makes progress,
        and stops when half of the steps are spent.
        """
        path = b""
        tried: Counter[tuple[bytes, int]] = Counter()
        options = self._options(matcher)
        give_up = self._steps // 2 if optimistic else 0
        while len(path) <= limit and self._steps > give_up:
            if matcher.is_accepting():
                return path
            if not options:
                return None
            tail = self._rejoin_hint(matcher, options, hint, limit - len(path))
            if tail is not None:
                return path + tail
            move, matcher, next_options = self._choose(matcher, options, self._moves(options, tried, optimistic))
            if not (optimistic and move in _PUNCTUATION):
                tried[options, move[0]] += 1
            path, options = path + move, next_options
        return None

    def _rejoin_hint(self, matcher: LLMatcher, options: bytes, hint: bytes, limit: int) -> bytes | None:
        """A tail of `hint` that is a valid ending from here, if one of the first few tested is."""
        entries = options if len(options) < _OPEN_TEXT else options[:1]
        first = max(len(hint) - limit, 0)
        starts = [start for start, byte in enumerate(hint[first : first + 64], first) if byte in entries]
        return next((hint[start:] for start in starts[:_REJOIN_TRIES] if ends_with(matcher, hint[start:])), None)

    def _choose(self, matcher: LLMatcher, options: bytes, moves: Iterator[bytes]) -> tuple[bytes, LLMatcher, bytes]:
        """The first move that seems to make progress, with the matcher and the options after it."""
        if len(options) == 1:
            move = matcher.deep_copy().compute_ff_bytes() or options
            moved = _moved(matcher, move)
            return move, moved, self._options(moved)
        fallback = None
        for candidate in moves:
            move = self._useful_part(matcher, options, candidate) if len(candidate) > 1 else candidate
            moved = _moved(matcher, move)
            choice = move, moved, self._options(moved)
            # Closing a nested bracket is progress even though it leaves the options unchanged.
            closes = move in _CLOSERS and len(options) < _OPEN_TEXT
            if choice[2] != options or closes or moved.is_accepting():
                return choice
            fallback = fallback or choice
        assert fallback
        return fallback

    def _moves(self, options: bytes, tried: Counter[tuple[bytes, int]], optimistic: bool) -> Iterator[bytes]:
        """Spaces, escapes and wide characters come last, since they change the options whether or not they help."""
        plain = len(options) - len(options.translate(None, _LIKELY))
        singles = [options[at : at + 1] for at in range(len(options))]
        likely, unlikely = singles[:plain] + [p for p in self._samples if p[0] in options], singles[plain:]
        for moves in (likely, unlikely) if optimistic else (likely + unlikely,):
            yield from sorted(moves, key=lambda move: tried.get((options, move[0]), 0))

    def _useful_part(self, matcher: LLMatcher, options: bytes, candidate: bytes) -> bytes:
        """The candidate up to where the options first change, found by bisection."""

        def changes(size: int) -> bool:
            moved = _moved(matcher, candidate[:size])
            return self._options(moved) != options or moved.is_accepting()

        low, high = 0, matcher.validate_tokens(list(candidate))
        if not changes(high):
            return candidate[:1]
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if changes(middle) else (middle, high)
        return candidate[:high]

    def _options(self, matcher: LLMatcher) -> bytes:
        """The bytes that may come next, the most promising first."""
        self._steps -= 1
        if time.thread_time() > self._deadline:
            raise GuideError("The guide cannot continue: its grammar is too slow to search for an ending.")
        bitmask = matcher.compute_bitmask()
        if "NoExtension" not in matcher.get_error():  # a dead end is an empty mask, not an error
            raise_if_failed(matcher)
        return _ranked_bytes(bitmask[:32])

    def _ends(self, matcher: LLMatcher, data: bytes) -> bool:
        self._steps -= 1
        return self._steps > 0 and ends_with(matcher, data)


def ends_with(matcher: LLMatcher, data: bytes) -> bool:
    return matcher.validate_tokens([*data, _END]) > len(data) if data else matcher.is_accepting()


def _moved(matcher: LLMatcher, data: bytes) -> LLMatcher:
    moved = matcher.deep_copy()
    moved.consume_tokens(list(data))
    return moved
