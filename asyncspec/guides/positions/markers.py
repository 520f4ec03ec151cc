"""Positions that wait for a marker, or that keep two kinds of reply open."""

import numpy as np

from asyncspec.guides.positions.base import Position, Unconstrained
from asyncspec.guides.positions.vocabulary import Vocabulary
from asyncspec.types.guide import Cause, Steering
from asyncspec.types.mask import Mask, mask_of


class Marker:
    """Text after which a guide starts to apply. It is found in the reply's bytes, wherever tokens begin and end."""

    def __init__(self, vocabulary: Vocabulary, text: bytes, then: Position, *, required: bool) -> None:
        self.vocabulary = vocabulary
        self.text = text
        self.then = then
        self.required = required  # the reply cannot end before it
        self._waiting: dict[bytes, BeforeMarker] = {}

    def waiting(self, seen: bytes = b"") -> "BeforeMarker":
        """The position where the text so far ends with `seen`, a start of the marker."""
        if seen not in self._waiting:
            self._waiting[seen] = BeforeMarker(self, seen)
        return self._waiting[seen]

    def read(self, seen: bytes, data: bytes) -> Position | None:
        before, found, rest = (seen + data).partition(self.text)
        if found:
            return self.then.read(rest)
        size = next(size for size in reversed(range(len(self.text))) if before.endswith(self.text[:size]))
        return self.waiting(self.text[:size])


class LeadingMarker(Marker):
    """Counts only at the start of the reply, whitespace aside."""

    def read(self, seen: bytes, data: bytes) -> Position | None:
        for end in range(1, len(data) + 1):
            seen += data[end - 1 : end].strip()
            if seen == self.text:
                return self.then.read(data[end:])
            if not self.text.startswith(seen):
                return Unconstrained()
        return self.waiting(seen)


class BeforeMarker(Position):
    """Free text before a marker.

    It forbids only the tokens that complete the marker and go on with bytes that may not follow it, and EOS if the
    marker is required.
    """

    def __init__(self, marker: Marker, seen: bytes) -> None:
        self.marker = marker
        self.seen = seen
        self._forbidden: list[int] | None = None
        self._mask: Mask | None = None

    @property
    def can_end(self) -> bool:
        return not self.marker.required

    def mask(self) -> Mask | None:
        if self._forbidden is None:
            vocabulary = self.marker.vocabulary
            overshooting = vocabulary.tokens_running_past(self.marker.text[-1])
            self._forbidden = [token for token in overshooting if self.read(vocabulary.tokens[token]) is None]
            self._forbidden += [] if self.can_end else vocabulary.eos_ids
            if self._forbidden:
                self._mask = vocabulary.full_mask & ~mask_of(self._forbidden, vocabulary.size)
        return self._mask

    def after(self, token: int) -> Position | None:
        return self.read(self.marker.vocabulary.tokens[token])

    def read(self, data: bytes) -> Position | None:
        return self.marker.read(self.seen, data)


class CallsOrValue(Position):
    """The start of a reply that may be either tool calls or a value, with both followed at once.

    It becomes calls as soon as the text has a call's head: everything before the arguments.
    """

    def __init__(
        self, vocabulary: Vocabulary, calls: Position, value: Position, heads: tuple[bytes, ...], seen: bytes = b""
    ) -> None:
        self._vocabulary = vocabulary
        self.calls = calls
        self.value = value
        self._heads = heads  # these and `seen` are without whitespace
        self._seen = seen

    @property
    def can_end(self) -> bool:
        return self.value.can_end

    @property
    def steered(self) -> tuple[Steering, ...]:
        return self.value.steered

    @property
    def in_string(self) -> bool:
        return self.value.in_string

    def steering(self, cause: Cause) -> Steering:
        return self.value.steering(cause)

    def mask(self) -> Mask | None:
        calls, value = self.calls.mask(), self.value.mask()
        return None if calls is None or value is None else np.bitwise_or(calls, value)

    def after(self, token: int) -> Position | None:
        piece = self._vocabulary.tokens[token]
        calls, value = (
            branch.after(token) if branch.allows(token) else branch.read(piece) for branch in (self.calls, self.value)
        )
        return self._join(calls, value, piece)

    def read(self, data: bytes) -> Position | None:
        return self._join(self.calls.read(data), self.value.read(data), data)

    def _join(self, calls: Position | None, value: Position | None, data: bytes) -> Position | None:
        seen = self._seen + b"".join(data.split())
        if calls is None or value is None or seen.startswith(self._heads):
            return calls or value
        return CallsOrValue(self._vocabulary, calls, value, self._heads, seen)
