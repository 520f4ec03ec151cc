"""Reads JSON text a byte at a time. The grammar has already judged its syntax."""

import json
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import blake2b
from operator import attrgetter
from typing import NamedTuple, Protocol

from asyncspec.guides.signals import MANTISSA_DIGITS, Signal
from asyncspec.types.guide import Cause, Steering

_STARTS = frozenset(b'{["-0123456789tfn')
_IN_WORD = frozenset(b"+-.0123456789Eabcdefghijklmnopqrstuvwxyz")
_TEXT = attrgetter("text")
_LITERALS = (b"true", b"false", b"null")
_QUOTE, _BACKSLASH = b'"\\'
_FEWEST_CAPPED = 15  # characters; no cap ends a shorter number


class Grammar(Protocol):
    """The grammar, just before the byte that is being read."""

    def signals_before(self, signal: Signal) -> bool:
        """Whether the signal and then the byte may come next."""

    def takes_after(self, more: Signal | bytes) -> bool:
        """Whether the byte and then this may come next."""

    def write(self, signal: Signal, *, after_byte: bool) -> bool:
        """Writes the signal if it may come there."""


class Value(NamedTuple):
    """A finished value. Two have the same text exactly when JSON Schema calls them equal."""

    text: bytes  # a string's is a quote and its characters, and a container's is its bracket and a digest
    members: Mapping[int | bytes, "Value"] = {}  # by index, or by the key's text


class Member(NamedTuple):
    earlier: "Member | None"
    place: int | bytes
    value: Value


class Container(NamedTuple):
    """An array or object that is still open."""

    parent: "Container | None"
    bracket: bytes
    place: int | bytes | None  # of the current member; None until its key is complete
    used: tuple[Value, ...] | None  # its items or keys so far in the order of their texts, if they must differ
    rivals: tuple[Value, ...]  # the earlier values that it could still come to equal, and make a repeat of some item
    is_kept: bool  # it is within an item that must be distinct, so `last` has its members
    last: Member | None = None


@dataclass(slots=True)
class Reader:
    """It holds only immutable values, so a shallow copy can go on alone."""

    signals: frozenset[Signal]  # those that the grammar has
    container: Container | None = None
    scalar: bytes = b""  # the string, number or literal that is being written; a string as in Value, if it is needed
    escape: bytes = b""  # the unfinished escape at its end
    rivals: tuple[Value, ...] = ()  # as a container's, for the scalar or key that is being written or is due
    roots: int = 0  # values begun at the top level
    values: int = 0  # values begun at any level
    # Since it was copied:
    steered: tuple[Steering, ...] = ()
    ended_number: bool = False  # the byte after a number showed that it was complete, and nothing was a repeat then

    def copy(self) -> "Reader":
        return Reader(self.signals, self.container, self.scalar, self.escape, self.rivals, self.roots, self.values)

    @property
    def in_string(self) -> bool:
        return self.scalar[:1] == b'"'

    @property
    def at_start_of_key(self) -> bool:
        return self.scalar == b'"' and not self.escape and self.container is not None and self.container.place is None

    @property
    def needs_text(self) -> bool:
        """Whether it matters what the current scalar or key is."""
        container = self.container
        return container is not None and (container.place is None or container.is_kept or container.used is not None)

    @property
    def may_repeat(self) -> bool:
        """Whether all that is written of some item or key agrees with an earlier one that it must differ from."""
        container = self.container
        if container is None or self.rivals:
            return container is not None
        return bool(container.rivals) and (container.place is None or not self.scalar)

    def steering(self, cause: Cause) -> Steering:
        """For the innermost value that is being written."""
        container, places = self.container, []
        if container is None and not self.scalar:
            return Steering(cause)
        if container and (container.place is None or not self.scalar):
            container = container.parent
        while container:
            place = container.place
            places.append(place[1:].decode(errors="replace") if isinstance(place, bytes) else str(place))
            container = container.parent
        pointer = "".join(f"/{place.replace('~', '~0').replace('/', '~1')}" for place in reversed(places))
        return Steering(cause, pointer, self.roots - 1 if Signal.START in self.signals else None)

    def read(self, byte: int, grammar: Grammar) -> bool:
        """False if the byte would finish a repeat."""
        if self.in_string:
            return self._in_string(byte, grammar)
        if self.scalar:
            if byte in _IN_WORD:
                return self._in_word(byte, grammar)
            if not self._finish(Value(_number(self.scalar) if self.needs_text else b""), grammar, False):
                return False
            self.ended_number = not self.may_repeat
        container = self.container
        if byte in _STARTS:
            self._begin(bytes([byte]), grammar)
        elif container and byte == ord(","):
            place = container.place + 1 if isinstance(container.place, int) else None
            self.container, self.rivals = container._replace(place=place), container.used or ()
        elif container and byte in b"]}":
            self.container = container.parent
            return self._finish(_closed(container) if container.is_kept else Value(b""), grammar, True)
        return True

    def _begin(self, first: bytes, grammar: Grammar) -> None:
        def is_signalled(signal: Signal) -> bool:
            return signal in self.signals and grammar.signals_before(signal)

        parent = self.container
        if parent is None:
            if Signal.START in self.signals and not grammar.signals_before(Signal.START):
                return
            self.roots += 1
        elif parent.place is None:
            self.scalar = first
            return
        elif parent.rivals:
            theirs = [rival.members[parent.place] for rival in parent.rivals if parent.place in rival.members]
            self.rivals = tuple(sorted([*self.rivals, *theirs], key=_TEXT))
        self.values += 1
        if first in b"[{":
            is_kept = parent is not None and (parent.is_kept or (parent.used is not None and parent.bracket == b"["))
            used = () if is_signalled(Signal.DISTINCT) else None
            rivals, self.rivals = _starting(self.rivals, first), ()
            self.container = Container(parent, first, 0 if first == b"[" else None, used, rivals, is_kept)
        else:
            self.scalar, self.rivals = first, _starting(self.rivals, b"#" if first in b"-0123456789" else first)
        if is_signalled(Signal.NARROWED):
            self.steered += (self.steering("narrowing"),)

    def _in_string(self, byte: int, grammar: Grammar) -> bool:
        text = bytes([byte])
        if self.escape or byte == _BACKSLASH:
            self.escape += text
            if not _is_whole(self.escape):
                return True
            text, self.escape = json.loads(b'"' + self.escape + b'"').encode(), b""
        elif byte == _QUOTE:
            return self._finish(Value(self.scalar), grammar, True)
        self.extend(text)
        return True

    def extend(self, characters: bytes) -> None:
        """Adds to the current string."""
        if self.needs_text:
            self.scalar += characters
            self.rivals = _starting(self.rivals, self.scalar)

    def _in_word(self, byte: int, grammar: Grammar) -> bool:
        self.scalar += bytes([byte])
        if self.scalar in _LITERALS:
            return self._finish(Value(self.scalar), grammar, True)
        if len(self.scalar) >= _FEWEST_CAPPED and self._is_capped(grammar):
            self.steered += (self.steering("digits"),)
        return True

    def _is_capped(self, grammar: Grammar) -> bool:
        whole, _, fraction = self.scalar.lstrip(b"-").partition(b".")
        is_mantissa = len(whole) == 1 and len(fraction) == MANTISSA_DIGITS - 1 and fraction.isdigit()
        if not (is_mantissa or (Signal.CAPPED in self.signals and grammar.takes_after(Signal.CAPPED))):
            return False
        return not any(grammar.takes_after(bytes([another])) for another in b"0123456789")

    def _finish(self, value: Value, grammar: Grammar, by_its_own_byte: bool) -> bool:
        container, self.scalar, self.rivals = self.container, b"", ()
        if container is None:
            return True
        place, used, rivals = container.place, container.used, container.rivals
        if used is not None and (place is None or container.bracket == b"["):
            at = bisect_left(used, value.text, key=_TEXT)
            if at == len(used) or used[at].text != value.text:
                used = (*used[:at], value, *used[at:])
            elif place is not None and grammar.write(Signal.REPEAT, after_byte=by_its_own_byte):
                used = None
            else:
                return False
        if place is None:
            rivals = tuple(rival for rival in rivals if value.text in rival.members)
            self.container = container._replace(place=value.text, used=used, rivals=rivals)
        elif container.is_kept or container.used is not None:
            rivals = tuple(r for r in rivals if place in r.members and r.members[place].text == value.text)
            last = Member(container.last, place, value) if container.is_kept else None
            self.container = container._replace(used=used, rivals=rivals, last=last)
        return True


def _starting(values: tuple[Value, ...], text: bytes) -> tuple[Value, ...]:
    """Of values in the order of their texts, none of which has the byte FF."""
    return values and values[bisect_left(values, text, key=_TEXT) : bisect_left(values, text + b"\xff", key=_TEXT)]


def _is_whole(escape: bytes) -> bool:
    if escape[1:2] != b"u":
        return len(escape) == 2
    return len(escape) == (12 if b"d8" <= escape[2:4].lower() <= b"db" else 6)


def _number(text: bytes) -> bytes:
    """As a client reads it, so 1.0 equals 1, and two decimals that round to one float are equal."""
    number = json.loads(text)
    return b"#%r" % (int(number) if number % 1 == 0 else number)


def _closed(container: Container) -> Value:
    members, member = {}, container.last
    while member:
        members[member.place] = member.value
        member = member.earlier
    contents = sorted((place, value.text) for place, value in members.items())
    return Value(container.bracket + blake2b(repr(contents).encode(), digest_size=16).hexdigest().encode(), members)
