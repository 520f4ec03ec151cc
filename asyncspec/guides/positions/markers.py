"""Positions that wait for a marker, or that keep two kinds of reply open."""

import codecs
from collections.abc import Callable, Collection, Iterable

import numpy as np

from asyncspec.guides.calls.triggers import Triggers, squeezed
from asyncspec.guides.positions.base import Position
from asyncspec.guides.positions.vocabulary import Vocabulary
from asyncspec.types.guide import Cause, Steering
from asyncspec.types.mask import Mask, all_but, mask_of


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

    def overshooting(self, seen: bytes) -> Iterable[int]:
        """Among these are all the tokens that complete the marker and go on."""
        return self.vocabulary.tokens_running_past(self.text[-1])


class CallStarts(Triggers):
    """The triggers of one constraint, with what all its requests would otherwise work out again."""

    def __init__(self, spellings: dict[bytes, bytes], vocabulary: Vocabulary) -> None:
        super().__init__(spellings)
        self.spellings = spellings
        self._vocabulary = vocabulary
        self._overshooting: dict[bytes, list[int]] = {}

    def overshooting(self, seen: bytes) -> list[int]:
        if seen not in self._overshooting:
            vocabulary, last_bytes = self._vocabulary, {text[-1] for text in self.texts}
            tokens = {token for byte in last_bytes for token in vocabulary.tokens_running_past(byte)}
            self._overshooting[seen] = [t for t in tokens if self.scan(seen, vocabulary.tokens[t][:-1])[1] is not None]
        return self._overshooting[seen]


class CallMarker(Marker):
    """Whichever text first begins calls."""

    def __init__(self, vocabulary: Vocabulary, starts: CallStarts, calls: Position) -> None:
        super().__init__(vocabulary, b"", calls, required=False)
        self._starts = starts

    def read(self, seen: bytes, data: bytes) -> Position | None:
        seen, end = self._starts.scan(seen, data)
        return self.waiting(seen) if end is None else self.then.read(self._starts.spellings[seen] + data[end:])

    def overshooting(self, seen: bytes) -> Iterable[int]:
        return self._starts.overshooting(seen)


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
            overshooting = self.marker.overshooting(self.seen)
            self._forbidden = [token for token in overshooting if self.read(vocabulary.tokens[token]) is None]
            self._forbidden += [] if self.can_end else vocabulary.eos_ids
            if self._forbidden:
                self._mask = all_but(self._forbidden, vocabulary.size)
        return self._mask

    def after(self, token: int) -> Position | None:
        return self.read(self.marker.vocabulary.tokens[token])

    def read(self, data: bytes) -> Position | None:
        return self.marker.read(self.seen, data)


class Countdown(Position):
    """Free text with a number of tokens left, after which its marker is forced, though not within a character."""

    def __init__(
        self, free: BeforeMarker, left: int, lead: bytes, unfinished: bytes = b"", closing: Collection[int] = ()
    ) -> None:
        """`lead` is forced before the marker."""
        self._free = free
        self._lead = lead
        self._vocabulary = free.marker.vocabulary
        self._left = left
        self._unfinished = unfinished
        is_due = left <= (-3 if unfinished else 0)
        self._closing = list(closing) or (self._vocabulary.tokenize(lead + free.marker.text) if is_due else [])

    @property
    def can_end(self) -> bool:
        return self._free.can_end

    def forced(self) -> int | None:
        return self._closing[0] if self._closing else None

    def mask(self) -> Mask | None:
        return self._vocabulary.mask_forcing(self._closing[0]) if self._closing else self._free.mask()

    def after(self, token: int) -> Position | None:
        return self._moved(self._vocabulary.tokens[token], self._closing[1:] if token == self.forced() else ())

    def read(self, data: bytes) -> Position | None:
        return self._moved(data, ()) if data else self

    def _moved(self, data: bytes, closing: Collection[int]) -> Position | None:
        moved = self._free.read(data)
        if not isinstance(moved, BeforeMarker) or moved.marker is not self._free.marker:
            return moved
        text = self._unfinished + data
        return Countdown(moved, self._left - 1, self._lead, text[codecs.utf_8_decode(text, "replace")[1] :], closing)


class Expected(Position):
    """One of some texts, none of which starts another, and then a position."""

    can_end = False

    def __init__(self, vocabulary: Vocabulary, texts: list[bytes], then: Position) -> None:
        self._vocabulary = vocabulary
        self.texts = texts
        self.then = then
        self._mask: Mask | None = None

    def mask(self) -> Mask:
        if self._mask is None:
            vocabulary = self._vocabulary
            tokens = {token for text in self.texts for token in vocabulary.tokens_along(text)}
            self._mask = mask_of([token for token in tokens if self.after(token)], vocabulary.size)
        return self._mask

    def after(self, token: int) -> Position | None:
        return self.read(self._vocabulary.tokens[token])

    def read(self, data: bytes) -> Position | None:
        for text in self.texts:
            if data.startswith(text):
                return self.then.read(data[len(text) :])
        rests = [text[len(data) :] for text in self.texts if text.startswith(data)]
        return Expected(self._vocabulary, rests, self.then) if rests else None


class Either(Position):
    """The start of a reply that may go two ways, with both followed at once.

    It goes the `special` way as soon as that has taken one of the `signs`: a call's head, or a marker.
    """

    def __init__(
        self, vocabulary: Vocabulary, special: Position, plain: Position, signs: list[bytes], seen: bytes = b""
    ) -> None:
        self._vocabulary = vocabulary
        self.special = special
        self.plain = plain
        self._signs = signs  # these and `seen` are without whitespace
        self._seen = seen

    @property
    def can_end(self) -> bool:
        return self.plain.can_end

    @property
    def steered(self) -> tuple[Steering, ...]:
        return self.plain.steered

    @property
    def in_string(self) -> bool:
        return self.plain.in_string

    def steering(self, cause: Cause) -> Steering:
        return self.plain.steering(cause)

    def mask(self) -> Mask | None:
        special, plain = self.special.mask(), self.plain.mask()
        return None if special is None or plain is None else np.bitwise_or(special, plain)

    def after(self, token: int) -> Position | None:
        piece = self._vocabulary.tokens[token]
        return self._moved(piece, lambda way: way.after(token) if way.allows(token) else way.read(piece))

    def read(self, data: bytes) -> Position | None:
        return self._moved(data, lambda way: way.read(data))

    def _moved(self, data: bytes, move: Callable[[Position], Position | None]) -> Position | None:
        special, plain, seen = move(self.special), move(self.plain), self._seen + squeezed(data)
        if special is None or plain is None or any(sign in seen for sign in self._signs):
            return special or plain
        return Either(self._vocabulary, special, plain, self._signs, seen)
