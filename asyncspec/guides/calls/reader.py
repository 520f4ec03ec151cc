"""Reads calls in a model's own format, a byte at a time, and gives their names and their arguments as JSON.

Whitespace counts only within keys and values. Text that does not fit the format leaves the reader unfinished.
"""

import copy
import json
import re
from collections.abc import Callable
from functools import lru_cache

from msgspec import Struct

from asyncspec.guides.calls.kinds import parameter_kinds
from asyncspec.guides.calls.triggers import squeezed
from asyncspec.guides.calls.values import QuotedValue, RawValue
from asyncspec.types.constraint import ToolCalls
from asyncspec.types.format import ID, INDEX, NAME, CallFormat, Markers, Parameters

PLACEHOLDER = re.compile(f"({'|'.join(map(re.escape, (NAME, ID, INDEX)))})")
NUMBERING = {ID: "[A-Za-z0-9_.:-]{1,40}", INDEX: "[0-9]{1,4}"}


@lru_cache(maxsize=256)
def _pattern(text: str, optional: tuple[str, ...] = ()) -> re.Pattern[bytes]:
    """For one of a format's texts without whitespace, after any of the `optional` ones."""
    regex = b"(?:%s)*" % b"|".join(re.escape(squeezed(marker)) for marker in optional) if optional else b""
    for part in PLACEHOLDER.split(text):
        if part == NAME:
            regex += b"(?P=name)" if b"(?P<name>" in regex else b"(?P<name>.+)"
        else:
            regex += NUMBERING[part].encode() if part in NUMBERING else re.escape(squeezed(part))
    return re.compile(regex)


class CallReader(Struct):
    offered: ToolCalls
    markers: Markers = Markers()
    calls: int = 0  # begun
    name: str = ""  # of the latest
    _format: CallFormat | None = None
    _state: Callable[["CallReader", bytes], bytes] | None = None  # None: outside a call
    _held: bytes = b""
    _value: QuotedValue | RawValue | None = None
    _members: int = 0  # of the current call

    def copy(self) -> "CallReader":
        twin = copy.copy(self)
        twin._value = copy.copy(self._value)
        return twin

    @property
    def finished(self) -> bool:
        """Whether all that was read is one call or more, whole."""
        return self._format is not None and self._state is None and self._held == squeezed(self._format.closing)

    def read(self, byte: bytes) -> bytes:
        """More of the latest call's arguments."""
        return self._state(self, byte) if self._state else self._before_call(byte)

    def _go(self, state: Callable[["CallReader", bytes], bytes] | None) -> None:
        self._state, self._held = state, b""

    def _before_call(self, byte: bytes) -> bytes:
        """A head is known to be whole at the byte after it, since one name may be the start of another."""
        if byte.isspace():
            return b""
        for form in [self._format] if self._format else self.offered.formats:
            before, silent = (form.separator or "", ()) if self.calls else (form.opening, tuple(self.markers.silent))
            found = _pattern(before + form.head, silent).fullmatch(self._held)
            name = found["name"].decode(errors="replace") if found else ""
            if found and _may_follow_head(form, byte) and any(tool.name == name for tool in self.offered.tools):
                self._format, self.name, self.calls, self._members = form, name, self.calls + 1, 0
                self._value = QuotedValue((form.own_quote or "").encode())
                self._go(CallReader._before_key if form.parameters else CallReader._in_object)
                return b"{" * bool(form.parameters) + self.read(byte)
        self._held += byte
        return b""

    def _in_object(self, byte: bytes) -> bytes:
        assert self._format
        assert self._value
        text = self._value.read(byte)
        if self._value.done:
            self._go(CallReader._in_tail if self._format.tail.strip() else None)
        return text

    def _in_tail(self, byte: bytes) -> bytes:
        assert self._format
        self._held += byte.strip()
        if _pattern(self._format.tail).fullmatch(self._held):
            self._go(None)
        return b""

    def _before_key(self, byte: bytes) -> bytes:
        """Or before the tail. The closing tag of a value with quotes or brackets is still to come."""
        assert self._format
        spelling = self._spelling
        closing = spelling.after_value if self._members and isinstance(self._value, QuotedValue) else ""
        held, self._held = self._held, self._held + byte.strip()
        tail = squeezed(closing + self._format.tail)
        if self._held == tail:
            self._go(None)
            return b"}"
        before = closing + spelling.separator * bool(self._members) + spelling.before_key
        if held == squeezed(before) and not tail.startswith(self._held) and not byte.isspace():
            self._state, self._held = CallReader._in_key, byte
        return b""

    def _in_key(self, byte: bytes) -> bytes:
        spelling = self._spelling
        self._held += byte
        for ending in spelling.after_key, *spelling.typed.values():
            if self._held.endswith(ending.encode()):
                key = self._held.removesuffix(ending.encode()).decode(errors="replace")
                self._value = self._value_of(key, ending)
                self._members += 1
                self._go(CallReader._at_value)
                return f"{', ' * (self._members > 1)}{json.dumps(key, ensure_ascii=False)}: ".encode()
        return b""

    def _value_of(self, key: str, after_key: str) -> QuotedValue | RawValue:
        spelling = self._spelling
        if not spelling.after_value or after_key != spelling.after_key:
            return QuotedValue()
        schema = next(tool.parameters for tool in self.offered.tools if tool.name == self.name)
        kinds = frozenset(["string"]) if spelling.typed else parameter_kinds(schema, key)
        endings = spelling.after_value.encode(), spelling.after_value.lstrip().encode()
        return RawValue(endings, kinds) if "string" in kinds else QuotedValue()

    def _at_value(self, byte: bytes) -> bytes:
        if isinstance(self._value, RawValue) and self._value.is_container(byte):
            self._value = QuotedValue()
        self._go(CallReader._in_value)
        return self.read(byte)

    def _in_value(self, byte: bytes) -> bytes:
        value = self._value
        assert value
        if isinstance(value, QuotedValue) and value.ends_before(byte):
            self._go(CallReader._before_key)
            return self.read(byte)
        text = value.read(byte)
        if value.done:
            self._go(CallReader._before_key)
        return text

    @property
    def _spelling(self) -> Parameters:
        assert self._format
        assert self._format.parameters
        return self._format.parameters


def _may_follow_head(form: CallFormat, byte: bytes) -> bool:
    if not form.parameters:
        return byte == b"{"
    return any(squeezed(text)[:1] in (byte, b"") for text in (form.parameters.before_key, form.tail))


def read_calls(text: str, calls: ToolCalls, markers: Markers) -> list[tuple[str, str]] | None:
    """Each call's name and its arguments as JSON, or None unless the text is whole calls and nothing else."""
    reader, found = CallReader(calls, markers), list[tuple[str, bytearray]]()
    for byte in text.encode():
        arguments = reader.read(bytes([byte]))
        if reader.calls > len(found):
            found.append((reader.name, bytearray()))
        if arguments:
            found[-1][1].extend(arguments)
    return [(name, arguments.decode()) for name, arguments in found] if reader.finished else None
