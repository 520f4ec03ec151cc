"""JSON strings as terminals.

A string without a pattern may use any escape. Elsewhere, an escape is offered only for what JSON writers do escape, so
that the rest of a key, a listed value or a pattern's fixed text stays forced.

Some formats of tool calls have Python's single quotes too, or raw strings, for which `quote` is empty.
"""

import json
import re
from functools import lru_cache
from itertools import groupby

from asyncspec.guides.grammars.json_text.builder import Builder, repeated
from asyncspec.guides.grammars.lark import literal
from asyncspec.guides.schema.patterns.tree import (
    ANY_CHAR,
    ANY_TEXT,
    LAST,
    SURROGATES,
    WORD,
    Chain,
    Chars,
    Choice,
    Node,
    Repeat,
    chars,
    one_of,
    render,
    undisputed,
)
from asyncspec.guides.schema.shapes import Strings

_SHORT = {'"': '"', "\\": "\\\\", "/": "\\/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_UNPRINTABLE = chars([(0, 0x1F), (0x7F, LAST)]).within(one_of(_SHORT).inverse())
_NOT_WORD = WORD.inverse()
_HEX = ["0", "1", "2", "3", "4", "5", "6", "7", "8", "9", "aA", "bB", "cC", "dD", "eE", "fF"]
_UNIT = [_HEX] * 4
_PAIR = [["dD"], _HEX[8:12], _HEX, _HEX, ["\\\\"], ["u"], ["dD"], _HEX[12:], _HEX, _HEX]  # counts from U+10000
_MAX_OTHER_SPELLINGS = 1000


def spellings(text: str) -> list[str]:
    """As it is, or with all that is not ASCII escaped; and each of those with its slashes escaped."""
    escaped = json.dumps(text)
    capitals = re.sub(r"\\(?:u(....)|.)", lambda found: found[0][:2] + (found[1] or "").upper(), escaped)
    forms = [json.dumps(text, ensure_ascii=False), escaped, capitals]
    return list(dict.fromkeys(forms + [form.replace("/", "\\/") for form in forms]))


def listed_strings(texts: list[str], quote: str = '"') -> list[str]:
    """Literals. A long list has only the first spelling of each text, or it would use up the lexer's fuel."""
    spelled = list(map(spellings, texts))
    is_short = sum(len(forms) - 1 for forms in spelled) <= _MAX_OTHER_SPELLINGS
    chosen = [form for forms in spelled for form in (forms if is_short else forms[:1])]
    return [literal(form if quote == '"' else _single_quoted(form)) for form in chosen]


def _single_quoted(form: str) -> str:
    swaps = {'\\"': '"', "'": "\\'"}
    return "'" + re.sub(r"\\.|'", lambda found: swaps.get(found[0], found[0]), form[1:-1]) + "'"


def string(shape: Strings, builder: Builder, quote: str = '"') -> str:
    """The definition of a terminal."""
    parts = [_tree(pattern, builder, quote) for pattern in shape.patterns if pattern != ANY_TEXT]
    if not parts or shape.least or shape.most is not None:
        char = _spelled(ANY_CHAR, _NOT_WORD if parts or shape.excluded else ANY_CHAR, quote)
        parts.append(repeated(builder.terminal(f"/{char}/"), shape.least, shape.most))
    if shape.excluded:
        words = ("".join(_spelled(one_of(char), _NOT_WORD, quote) for char in word) for word in shape.excluded)
        parts.append("~" + builder.terminal(" | ".join(f"/{word}/" if word else '""' for word in words)))
    contents = f"({' & '.join(parts)})"
    return f"{literal(quote)} {contents} {literal(quote)}" if quote else contents


def character(allowed: Chars) -> str:
    """A regex for one character of the class, within double quotes."""
    return _spelled(allowed, _UNPRINTABLE, '"')


def _tree(node: Node, builder: Builder, quote: str) -> str:
    """Each group is a terminal of its own, because Lark limits nesting."""
    match node:
        case Chain(parts):
            return " ".join(_tree(part, builder, quote) for part in parts) or '""'
        case Choice(options):
            return builder.terminal(" | ".join(_tree(option, builder, quote) for option in options))
        case Repeat(body, least, most):
            return repeated(builder.terminal(_tree(body, builder, quote)), least, most)
    assert isinstance(node, Chars)
    is_open = node.holds(ord("\\")) and node.holds(LAST)
    return builder.terminal(f"/{_spelled(undisputed(node), _NOT_WORD if is_open else _UNPRINTABLE, quote)}/")


@lru_cache(maxsize=1024)
def _spelled(allowed: Chars, escapable: Chars, quote: str) -> str:
    """A regex for one character of the class. Those that are `escapable` may be written as \\uXXXX."""
    if not quote:
        return render(allowed)
    raw = allowed.within(chars([(0, 0x1F), SURROGATES, *one_of(quote + "\\").ranges]).inverse())
    options = [render(raw)] if raw.ranges else []
    if letters := "".join(letter for char, letter in (_SHORT | {quote: quote}).items() if allowed.holds(ord(char))):
        options.append(rf"\\[{letters}]")
    escaped = allowed.within(escapable).within(Chars((SURROGATES,)).inverse())
    codes = [_codes(escaped, 0, 0x10000, _UNIT), _codes(escaped, 0x10000, 0x100000, _PAIR)]
    options += [rf"\\u{code}" for code in codes if code is not None]
    return options[0] if options == [render(raw)] else f"(?:{'|'.join(options)})" if options else render(raw)


def _codes(allowed: Chars, first: int, size: int, digits: list[list[str]]) -> str | None:
    """A regex for the codes of the class among `size` codes from `first`, or None. `digits` spell such a code."""
    inside = [(low, high) for low, high in allowed.ranges if low < first + size and high >= first]
    if not inside:
        return None
    if inside[0][0] <= first and inside[0][1] >= first + size - 1:
        return "".join(f"[{''.join(place)}]" for place in digits)
    part, rest = size // len(digits[0]), Chars(tuple(inside))
    tails = [(digit, _codes(rest, first + at * part, part, digits[1:])) for at, digit in enumerate(digits[0])]
    runs = [(tail, "".join(digit for digit, _ in run)) for tail, run in groupby(tails, lambda pair: pair[1])]
    return f"(?:{'|'.join(f'[{run}]{tail}' for tail, run in runs if tail is not None)})"
