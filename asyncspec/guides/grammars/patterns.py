"""What is true of a pattern. llguidance's own regex engine answers, so the answers hold for its lexer."""

import os
from functools import cache, reduce
from operator import or_

from asyncspec.guides.grammars.lark import literal
from asyncspec.guides.grammars.nodes import (
    ANY_TEXT,
    SOME_TEXT,
    Atom,
    Both,
    Chain,
    Choice,
    Lexeme,
    Node,
    Not,
    Repeat,
    children,
    joined,
    text_of,
    write,
)
from asyncspec.guides.grammars.regexes import bracket, escaped, regex_atom, regex_parts, span
from asyncspec.guides.positions.matcher import new_matcher
from asyncspec.guides.positions.vocabulary import byte_vocabulary

Bytes = int  # a set, with one bit for each byte

ALL_BYTES = (1 << 256) - 1
END = 1 << 256
# The first character of each byte that can start one, and the end of the last.
_LEADS = {byte: byte for byte in range(128)} | {0xC2 + n: 0x80 + (n << 6) for n in range(30)}
_LEADS |= {0xE0 + n: n << 12 or 0x800 for n in range(16)} | {0xF0 + n: n << 18 or 0x10000 for n in range(5)}
_ENDS = dict(zip(_LEADS, [*list(_LEADS.values())[1:], 0x110000], strict=True))


@cache
def opening(pattern: Node) -> Bytes:
    """The bytes that a match can start with, and END if the empty text is one. Where that is too hard, all bytes."""
    if (text := text_of(pattern)) is not None:
        return 1 << text.encode()[0] if text else END
    matcher = new_matcher(write({"": Lexeme(pattern, "")}), byte_vocabulary())
    found = int.from_bytes(matcher.compute_bitmask(), "little")
    if matcher.is_error():
        return 0 if "NoExtension" in matcher.get_error() else ALL_BYTES
    return found


@cache
def overlap(one: Node, other: Node) -> bool:
    """Whether some text, not the empty one, matches both."""
    if one == other or None not in (text_of(one), text_of(other)):
        return text_of(one) == text_of(other)
    if is_character(one) and is_character(other):
        return True  # callers ask only of patterns that start alike
    return not _start_apart(one, other) and bool(opening(Both((one, other))) & ALL_BYTES)


@cache
def takes_in(pattern: Node, other: Node) -> bool:
    """Whether each match of `other` is one of the pattern, which must be more than a literal."""
    return text_of(pattern) is None and not _start_apart(pattern, other) and not opening(Both((other, Not(pattern))))


@cache
def runs_past(long: Node, short: Node, following: Bytes) -> bool:
    """Whether a match of `long` can start with a match of `short` and one of the bytes that may follow that."""
    if is_character(long) or _start_apart(long, short):
        return False
    if (text := text_of(long)) is not None and (start := text_of(short)) is not None:
        return text != start and text.startswith(start) and bool(following >> text[len(start) :].encode()[0] & 1)
    if not _held_bytes(long) & following:
        return False
    start_and_more = Chain((Both((short, SOME_TEXT)), characters(following), ANY_TEXT))
    return bool(opening(Both((long, start_and_more))))


@cache
def characters(first: Bytes) -> Atom:
    """Those that start with one of the bytes. The lexer decides at a byte, so it cannot tell é from è in time."""
    return regex_atom(bracket("".join(span(_LEADS[byte], _ENDS[byte] - 1) for byte in _LEADS if first >> byte & 1)))


@cache
def opened(pattern: Node) -> Node | None:
    """The pattern as a chain, choice or repeat of smaller ones. It is an atom for one character, and else None."""
    if isinstance(pattern, Both):
        return next((part for part in map(opened, pattern.parts) if isinstance(part, Atom)), None)
    if not isinstance(pattern, Atom):
        return pattern if isinstance(pattern, Chain | Choice | Repeat) else None
    if (text := text_of(pattern)) is not None:
        return pattern if len(text) == 1 else Chain(tuple(Atom(literal(char)) for char in text))
    if (text := text_of(Atom(pattern.text.removesuffix("i")))) is not None:
        return regex_parts(f"(?i){''.join(map(escaped, text))}")
    return regex_parts(pattern.text[1:-1]) if pattern.text[0] == "/" else None


def word_of(chars: tuple[Node, ...]) -> Node:
    texts = [text for text in map(text_of, chars) if text]
    return Atom(literal("".join(texts))) if len(texts) == len(chars) else joined(Chain, list(chars))


def is_character(pattern: Node) -> bool:
    text = text_of(pattern)
    return isinstance(opened(pattern), Atom) if text is None else len(text) == 1


def is_run(pattern: Node) -> bool:
    """Whether two matches in a row are one match too."""
    parts = None if text_of(pattern) else opened(pattern)
    return isinstance(parts, Repeat) and parts.most is None


def repeated_options(pattern: Node) -> list[Node]:
    """Patterns whose choice, repeated, is this one repeated, but for the empty text."""
    match opened(pattern):
        case Choice(parts):
            return [option for part in parts for option in repeated_options(part)]
        case Repeat(body, 0 | 1, most) if most != 0:
            return repeated_options(body)
    return [pattern]


def _start_apart(one: Node, other: Node) -> bool:
    """A quick test that spares most questions to llguidance."""
    return not _prefix(one).startswith(_prefix(other)) and not _prefix(other).startswith(_prefix(one))


@cache
def _held_bytes(pattern: Node) -> Bytes:
    """At least the bytes that can start any character of a match."""
    if (text := text_of(pattern)) is not None:
        return sum({1 << byte for byte in text.encode()})
    parts = opened(pattern)
    if parts is None or isinstance(parts, Atom):
        return ALL_BYTES if parts is None else opening(pattern)
    return reduce(or_, map(_held_bytes, children(parts)), 0)


@cache
def _prefix(pattern: Node) -> str:
    """Text that every match starts with."""
    match pattern:
        case Chain((first, *rest)):
            return _prefix(first) + (_prefix(rest[0]) if rest and text_of(first) else "")
        case Choice(parts):
            return os.path.commonprefix(list(map(_prefix, parts)))  # noqa: RUF071 (these are texts, not paths)
    return text_of(pattern) or ""
