"""Finds a short way to end a reply, by searching the bytes that its grammar allows.

llguidance's states are opaque, so the search tells them apart by the bytes that each allows. It can miss an ending
or find a longer one than exists, but what it returns is always valid. No clock affects what it finds.
"""

import string
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from asyncspec.guides.positions.matcher import MatcherPosition
from asyncspec.guides.positions.track import DeadEndError
from asyncspec.guides.signals import Signal
from asyncspec.types.errors import GuideError

_END = 256  # the byte vocabulary's EOS
_REQUIRED = _END + 1 + Signal.REQUIRED
_CLOSERS = b'"}])'
_PUNCTUATION = _CLOSERS + b",:"  # where these are allowed, they nearly always lead towards an ending
_LIKELY = _PUNCTUATION + f"0a@{string.digits}{string.ascii_letters}{string.punctuation}".encode().replace(b"\\", b"")
_OPEN_TEXT = 60  # with this many bytes allowed, the position is in free text and not in syntax
_FILLERS = [char * 4096 for char in (b"a", b"0", b"A")]  # moves that meet a minimum length in one go
_FIRST_PROBE = 32  # bytes of a long move that are read before its ambiguity is first tested
_REJOIN_TRIES = 6  # tails of the hint that are tested at one position
_DETOURS = 12  # other bytes that `shorten` tries at one position
_BYTES_PER_STEP = 256  # testing this much of an ending counts as a step


@lru_cache(maxsize=1024)
def _ranked_bytes(bitmask: bytes) -> bytes:
    allowed = np.unpackbits(np.frombuffer(bitmask, np.uint8), bitorder="little").tobytes()
    first = b'"a0@' if sum(allowed) >= _OPEN_TEXT else b""
    return bytes(byte for byte in dict.fromkeys([*first, *_LIKELY, *b" \n", *range(256)]) if allowed[byte])


def _is_too_ambiguous(position: MatcherPosition, data: bytes) -> bool:
    """Only a mask applies the limit on ambiguity. With none on the way, reading a filler could take hours."""
    done, size = 0, _FIRST_PROBE
    try:
        while size < len(data) and position.admits(part := list(data[done:size])):
            position = position.moved(part)
            position.bitmask()
            done, size = size, size * 2
    except GuideError as error:
        return not isinstance(error, DeadEndError)
    return False


class EndingSearch:
    """One search, with a limit on its steps. Its positions are in the byte vocabulary."""

    def __init__(self, samples: list[bytes], raw_endings: list[bytes], steps: int) -> None:
        # No single byte shows the way to the tag that ends a raw string, nor that its pattern has been met.
        self._raw_endings = [sample + ending for sample in (b"", *samples) for ending in raw_endings]
        self._samples = samples + _FILLERS
        self._steps = steps

    def find(self, position: MatcherPosition, hint: bytes, limit: int) -> bytes | None:
        """An ending of at most `limit` bytes, or None.

        `hint` is the ending of an earlier position. The search is quick if it can rejoin a tail of that one.
        """
        ending = self._walk(position, hint, limit, optimistic=True)
        return self._walk(position, hint, limit, optimistic=False) if ending is None else ending

    def shorten(self, position: MatcherPosition, ending: bytes) -> bytes:
        """Goes along an ending, and at each choice looks for a part to skip or a shorter branch."""
        done = b""
        while ending and self._steps > 0:
            options = self._options(position)
            if position.can_end:
                return done
            if len(options) > 1 and ending[:1] != done[-1:]:
                ending = self._shorter(position, options, ending)
            position = position.moved([ending[0]])
            done, ending = done + ending[:1], ending[1:]
        return done + ending

    def _shorter(self, position: MatcherPosition, options: bytes, ending: bytes) -> bytes:
        tails = (ending[start:] for start in range(len(ending) - 1, 0, -1) if ending[start] in options)
        ending = next((tail for tail in tails if self._ends(position, tail)), ending)
        for byte in options[:_DETOURS] if len(options) < _OPEN_TEXT else b"":
            if byte != ending[0] and len(ending) > 1:
                rest = self._walk(position.moved([byte]), ending[1:], len(ending) - 2, optimistic=True)
                ending = ending if rest is None else bytes([byte]) + rest
        return ending

    def _walk(self, position: MatcherPosition, hint: bytes, limit: int, *, optimistic: bool) -> bytes | None:
        """Takes the most promising move at each position, preferring those least tried with the same options.

        An `optimistic` walk repeats punctuation freely, tries unlikely bytes only when no likely one makes progress,
        and stops when half of the steps are spent.
        """
        path = b""
        tried: Counter[tuple[bytes, int]] = Counter()
        options = self._options(position)
        give_up = self._steps // 2 if optimistic else 0
        while len(path) <= limit and self._steps > give_up:
            if position.can_end:
                return path
            if not options:
                return None
            tail = self._rejoin_hint(position, options, hint, limit - len(path))
            if tail is not None:
                return path + tail
            if position.in_bitmask(_REQUIRED):
                position = position.moved([_REQUIRED])
                options = self._options(position)
            move, position, next_options = self._choose(position, options, self._moves(options, tried, optimistic))
            if not (optimistic and move in _PUNCTUATION):
                tried[options, move[0]] += 1
            path, options = path + move, next_options
        return None

    def _rejoin_hint(self, position: MatcherPosition, options: bytes, hint: bytes, limit: int) -> bytes | None:
        """A tail of `hint` that is a valid ending from here, if one of the first few tested is."""
        entries = options if len(options) < _OPEN_TEXT else options[:1]
        first = max(len(hint) - limit, 0)
        starts = [start for start, byte in enumerate(hint[first : first + 64], first) if byte in entries]
        return next((hint[start:] for start in starts[:_REJOIN_TRIES] if self._test(position, hint[start:])), None)

    def _choose(
        self, position: MatcherPosition, options: bytes, moves: Iterator[bytes]
    ) -> tuple[bytes, MatcherPosition, bytes]:
        """The first move that seems to make progress, with the position and the options after it."""
        if len(options) == 1:
            move = position.forced_bytes() or options
            moved = position.moved(list(move))
            return move, moved, self._options(moved)
        for move in self._raw_endings:
            if position.admits(list(move)) and (after := self._options(moved := position.moved(list(move)))) != options:
                return move, moved, after
        fallback = None
        for candidate in moves:
            is_escape = len(candidate) == 2 and candidate.startswith(b"\\") and position.admits(list(candidate))
            move = candidate if len(candidate) == 1 or is_escape else self._useful_part(position, options, candidate)
            moved = position.moved(list(move))
            choice = move, moved, self._options(moved)
            # Closing a nested bracket is progress even though it leaves the options unchanged.
            closes = move in _CLOSERS and len(options) < _OPEN_TEXT
            if choice[2] != options or closes or moved.can_end:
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

    def _useful_part(self, position: MatcherPosition, options: bytes, candidate: bytes) -> bytes:
        """The candidate up to where the options first change, found by bisection."""

        def changes(size: int) -> bool:
            moved = position.moved(list(candidate[:size]))
            return self._options(moved) != options or moved.can_end

        if _is_too_ambiguous(position, candidate):
            self._samples = [sample for sample in self._samples if sample != candidate]
            return candidate[:1]
        low, high = 0, position.admitted(list(candidate))
        if not changes(high):
            return candidate[:1]
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if changes(middle) else (middle, high)
        return candidate[:high]

    def _options(self, position: MatcherPosition) -> bytes:
        """The bytes that may come next, the most promising first."""
        self._steps -= 1
        try:
            return _ranked_bytes(position.bitmask()[:32])
        except DeadEndError:
            return b""

    def _ends(self, position: MatcherPosition, data: bytes) -> bool:
        self._steps -= 1
        return self._steps > 0 and self._test(position, data)

    def _test(self, position: MatcherPosition, data: bytes) -> bool:
        self._steps -= len(data) // _BYTES_PER_STEP
        return position.admits([*data, _END])
