"""Reads a regular expression with Python's own parser, and spells it for Rust's, which both back ends use."""

import re
import warnings
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from llguidance import regex_to_lark

from asyncspec.guides.grammars.nodes import Atom, Chain, Choice, Node, Repeat, count
from asyncspec.types.errors import RequestError

Item = tuple[Any, Any]  # of Python's parse: an operation and its argument

NOTHING = r"[^\s\S]"

_NAMED_CLASS = r"\\[pP](?:\{[^}]*\}|\w)|\[:\^?[a-z]+:\]"
_SET_OPERATION = r"(?:&&|--|~~)(?:\[(?:\[:\^?[a-z]+:\]|\\.|[^\]\\])+\]|\\[pPdDsSwW])"
_ESCAPE = r"\\[xuU]\{[0-9a-fA-F]{1,8}\}|\\."
_CLASS = rf"\[\^?\]?(?:{_SET_OPERATION}|{_NAMED_CLASS}|\\.|[^\]\\])*\]"
_OUTSIDE_CLASS = re.compile(rf"{_CLASS}|{_NAMED_CLASS}|{_ESCAPE}|\(\?<\w+>", re.DOTALL)
_INSIDE_CLASS = re.compile(rf"{_NAMED_CLASS}|\\[dDsSwW]-|(?<![\[^])-(?=\\[dDsSwW])|{_ESCAPE}", re.DOTALL)
_PLAIN = re.compile(r"[\w |(),:'-]*")
_STAND_IN = 0xDB80  # surrogates, which no text holds, take the place of Rust's classes while Python parses
_ANCHORS = {"AT_BEGINNING": "^", "AT_BEGINNING_STRING": "^", "AT_END": "$", "AT_END_STRING": "$"}


def to_rust(regex: str, param: str) -> str:
    """What Python cannot parse is left as it is, for Rust to read or to refuse."""
    if _PLAIN.fullmatch(regex):  # a list of words can be very long
        return regex
    parsed = _Parsed(regex)
    try:
        return regex if parsed.items is None else parsed.written(parsed.items, parsed.flags, "^$")
    except NotImplementedError:
        cause = "Possessive counts, atomic groups and conditional groups are not supported"
        raise RequestError(f"{cause}: {regex[:100]}", param) from None


def regex_atom(rust: str) -> Atom:
    return Atom(f"/{regex_to_lark(rust, 'd')}/" if rust else '""')


def regex_parts(rust: str) -> Node | None:
    """The expression's outermost operation, over atoms. It is an atom for one character, and None if unknown."""
    parsed = _Parsed(rust)
    items, flags = parsed.items, parsed.flags
    while items and len(items) == 1 and items[0][0].name == "SUBPATTERN":
        _, added, removed, items = items[0][1]
        flags = (flags | added) & ~removed
    if items is None:
        return None

    def atom(part: list[Item]) -> Atom:
        return regex_atom(parsed.written(part, flags))

    if len(items) != 1:
        return Chain(tuple(atom([item]) for item in items))
    operation, argument = items[0]
    if operation.name == "BRANCH":
        return Choice(tuple(map(atom, argument[1])))
    if operation.name in ("MAX_REPEAT", "MIN_REPEAT"):
        return Repeat(atom(argument[2]), *_bounds(argument))
    return atom(items)


def escaped(char: str) -> str:
    if char in r"\.+*?()|[]{}^$-&~":
        return "\\" + char
    return char if char.isprintable() else in_hex(char)


def in_hex(text: str) -> str:
    """A regex for exactly this text."""
    return "".join(f"\\x{{{ord(char):x}}}" for char in text)


def span(first: int, last: int) -> str:
    """A range for a class. Surrogates are left out, since Rust cannot name one."""
    first, last = 0xE000 if 0xD800 <= first < 0xE000 else first, 0xD7FF if 0xD800 <= last < 0xE000 else last
    return "" if first > last else escaped(chr(first)) + (f"-{escaped(chr(last))}" if first < last else "")


def bracket(spans: str, negated: bool = False) -> str:
    return f"[{'^' * negated}{spans}]" if spans else r"[\s\S]" if negated else NOTHING


class _Parsed:
    def __init__(self, regex: str) -> None:
        self._rust_classes: dict[int, str] = {}
        self.items: list[Item] | None = None
        self.flags = 0
        try:
            with warnings.catch_warnings(action="ignore"):  # Python warns that [[ and && may change their meaning
                parse = _parser.parse(_OUTSIDE_CLASS.sub(self._for_python, regex))
        except (re.error, OverflowError, ValueError, RecursionError):
            return
        self.items, self.flags = parse.data, parse.state.flags

    def written(self, items: list[Item], flags: int, edges: str = "") -> str:
        """`edges` has ^ if no text can come before the items, and $ if none can come after. Such anchors are idle."""
        filled = [at for at, (operation, _) in enumerate(items) if operation.name != "AT"] or [len(items), -1]
        return "".join(
            self._item(
                *item, flags, "^" * (at <= filled[0] and "^" in edges) + "$" * (at >= filled[-1] and "$" in edges)
            )
            for at, item in enumerate(items)
        )

    def _item(self, operation: Any, argument: Any, flags: int, edges: str) -> str:
        match operation.name:
            case "LITERAL" if not flags & re.IGNORECASE and not 0xD800 <= argument < 0xE000:
                return escaped(chr(argument))
            case "LITERAL" | "NOT_LITERAL":
                return self._class([(_parser.LITERAL, argument)], operation.name != "LITERAL", flags)
            case "IN":
                return self._class(argument, argument[0][0].name == "NEGATE", flags)
            case "ANY":
                return r"[\s\S]" if flags & re.DOTALL else "."
            case "BRANCH":
                return f"(?:{'|'.join(self.written(option, flags, edges) for option in argument[1])})"
            case "SUBPATTERN":
                _, added, removed, body = argument
                return self.written(
                    body, (flags & ~re.ASCII if added & re.UNICODE else flags) & ~removed | added, edges
                )
            case "MAX_REPEAT" | "MIN_REPEAT":  # a whole match is the same however lazy its parts are
                body = self.written(argument[2], flags, edges * (argument[1] == 1))
                is_one = len(argument[2]) == 1 and argument[2][0][0].name in ("LITERAL", "IN", "ANY", "BRANCH")
                return (body if is_one else f"(?:{body})") + count(*_bounds(argument))
            case "FAILURE":
                return NOTHING
            # Rust refuses the rest by name, and only if the expression is used.
            case "AT":
                anchor = _ANCHORS.get(argument.name, r"\b")
                return "" if anchor in edges else anchor
            case "ASSERT" | "ASSERT_NOT":
                return "(?=)"
            case "GROUPREF":
                return r"\1"
        raise NotImplementedError

    def _class(self, items: list[Item], negated: bool, flags: int) -> str:
        spans = ""
        for operation, argument in items[items[0][0].name == "NEGATE" :]:
            if operation.name == "CATEGORY":
                inverse, kind = "_NOT_" in argument.name, argument.name.rpartition("_")[2].lower()
                if kind == "digit":
                    spans += "[:^digit:]" if inverse else "0-9"
                else:
                    short = "\\" + (kind[0].upper() if inverse else kind[0])
                    spans += f"[:{'^' * inverse}{kind}:]" if flags & re.ASCII else short
                continue
            first, last = argument if operation.name == "RANGE" else (argument, argument)
            spans += self._rust_classes.get(first) or span(first, last)
            if flags & re.IGNORECASE and flags & re.ASCII:
                spans += "".join(filter(str.isalpha, map(chr, range(first, min(last + 1, 128))))).swapcase()
        is_whole = not negated and len(items) == 1 and re.match(r"\\[sSwWpP]|\[(?!:)", spans)
        text = spans if is_whole else bracket(spans, negated)
        return f"(?i:{text})" if flags & re.IGNORECASE and not flags & re.ASCII else text

    def _for_python(self, found: re.Match[str]) -> str:
        text = found[0]
        if text[0] == "[" and found.re is _OUTSIDE_CLASS:
            if re.match(rf"(?:\\.|[^\\])*?{_SET_OPERATION}.", text, re.DOTALL):
                return f"({self._stand_in(text)})"  # the group keeps Python from merging it into another class
            return "[" + _INSIDE_CLASS.sub(self._for_python, text[1:])
        if text.startswith(("[", r"\p", r"\P")):
            return self._stand_in(text)
        if text.startswith((r"\x{", r"\u{", r"\U{")):
            return rf"\U{text[3:-1]:0>8}"
        if text[0] == "(":
            return "(?:"
        return text[:-1] + r"\-" if text[-1] == "-" and text != r"\-" else r"\Z" if text == r"\z" else text

    def _stand_in(self, rust_class: str) -> str:
        known = (code for code, text in self._rust_classes.items() if text == rust_class)
        code = next(known, _STAND_IN + len(self._rust_classes))
        if code >= 0xE000:
            raise OverflowError
        self._rust_classes[code] = rust_class
        return chr(code)


def _bounds(repeat: tuple[int, int, Any]) -> tuple[int, int | None]:
    return repeat[0], None if repeat[1] == _parser.MAXREPEAT else repeat[1]
