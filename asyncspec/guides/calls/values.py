"""One value of a call as JSON, a byte at a time. Each byte of JSON is given as soon as it is certain."""

import json
import re

from msgspec import Struct

from asyncspec.guides.calls.kinds import Kinds, brackets, scalar_regex

_IN_WORD = re.compile(rb"[-+.\w]")
_MAY_BE_SCALAR = re.compile(rb"[-+.0-9eE]*|[tTfFnN][a-z]{0,4}")
_PYTHON_WORDS = {b"True": b"true", b"False": b"false", b"None": b"null"}
_IN_JSON = {
    word[:size]: word_in_json[size - 1 : size] for word, word_in_json in _PYTHON_WORDS.items() for size in (1, 2, 3, 4)
}
_ESCAPED = re.compile(rb'["\\\x00-\x1f]')


class QuotedValue(Struct):
    """JSON, with Python's quotes and words or with a format's own quote and bare keys."""

    own_quote: bytes = b""
    brackets: bytes = b""  # those that are open
    quote: bytes = b""  # that ends the current string; a colon for a bare key
    held: bytes = b""  # a backslash, the start of a long quote, or the current word
    skip: int = 0  # the bytes that are left of an opening quote
    key_is_due: bool = False
    done: bool = False

    def ends_before(self, byte: bytes) -> bool:
        """Only the next byte shows that a number is complete."""
        return bool(self.held) and not (self.brackets or self.quote or _IN_WORD.match(byte))

    def read(self, byte: bytes) -> bytes:
        if self.skip:
            self.skip -= 1
            return b""
        if self.quote:
            return self._in_string(byte)
        if byte in b"\"'" or byte == self.own_quote[:1]:
            self.quote, self.held, self.key_is_due = self.own_quote or byte, b"", False
            self.skip = len(self.quote) - 1
            return b'"'
        if self.key_is_due and self.own_quote and not (byte.isspace() or byte == b"}"):
            self.quote, self.key_is_due = b":", False
            return b'"' + byte
        if _IN_WORD.match(byte):
            self.held += byte
            return _IN_JSON.get(self.held, byte)
        self.held = b""
        if byte in b"[{":
            self.brackets += byte
        elif byte in b"]}":
            self.brackets = self.brackets[:-1]
            self.done = not self.brackets
        if not byte.isspace():
            self.key_is_due = byte in b"{," and self.brackets.endswith(b"{")
        return byte

    def _in_string(self, byte: bytes) -> bytes:
        quote = self.quote
        if self.own_quote:
            text, self.held, ended = _until(self.held + byte, (quote,))
            text = _escaped(text)
        elif self.held:
            text, self.held, ended = byte if byte == b"'" else b"\\" + byte, b"", False
        elif byte == b"\\":
            text, self.held, ended = b"", byte, False
        else:
            ended = byte == quote
            text = b"" if ended else b'\\"' if byte == b'"' else byte
        if not ended:
            return text
        self.quote, self.done = b"", not self.brackets
        return text + (b'":' if quote == b":" else b'"')


class RawValue(Struct):
    """Text up to a closing tag. It is a string, unless it looks like another of the `kinds`."""

    endings: tuple[bytes, ...]  # the tag with the whitespace that belongs to it, and without
    kinds: Kinds
    undecided: bytes | None = b""  # the text so far, until it is known to be a string
    held: bytes = b""  # the start of an ending
    done: bool = False

    def is_container(self, first_byte: bytes) -> bool:
        return first_byte in brackets(self.kinds).encode()

    def read(self, byte: bytes) -> bytes:
        text, self.held, self.done = _until(self.held + byte, self.endings)
        opening = b""
        if self.undecided is not None:
            text, scalar = self.undecided + text, scalar_regex(self.kinds).encode()
            if scalar and self.done and re.fullmatch(scalar, text):
                return _PYTHON_WORDS.get(text, text)
            if scalar and not self.done and _MAY_BE_SCALAR.fullmatch(text):
                self.undecided = text
                return b""
            self.undecided, opening = None, b'"'
        return opening + _escaped(text) + b'"' * self.done


def _until(text: bytes, endings: tuple[bytes, ...]) -> tuple[bytes, bytes, bool]:
    """The text that is no part of an ending, the rest if that may become one, and whether it is one."""
    for start in range(len(text)):
        rest = text[start:]
        if rest in endings:
            return text[:start], b"", True
        if any(ending.startswith(rest) for ending in endings):
            return text[:start], rest, False
    return text, b"", False


def _escaped(text: bytes) -> bytes:
    return _ESCAPED.sub(lambda found: json.dumps(found[0].decode())[1:-1].encode(), text)
