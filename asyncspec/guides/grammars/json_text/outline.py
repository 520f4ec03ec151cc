"""A schema's structure as a regex, for Outlines.

It matches all that the rules do, and more. Every state of its automaton costs a pass over the vocabulary, so counts,
bounds, patterns, escapes and the order of optional keys are left to llguidance.
"""

import json
from fractions import Fraction

from asyncspec.guides.grammars.json_text.strings import spellings
from asyncspec.guides.grammars.regexes import in_hex
from asyncspec.guides.schema import Prepared
from asyncspec.guides.schema.shapes import Layout, Listed, Range, Shape, Strings, children
from asyncspec.guides.schema.terms import Array, Term

_WHITESPACE = r" |\n[ \t]{0,12}"  # each character of it is a state
_STRING = r'"(?:[^"\\\x00-\x1f]|\\[ -~])*"'
_INTEGER = "-?[0-9]+"
_NUMBER = _INTEGER + r"(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"


def schema_regex(prepared: Prepared, whitespace: str | None, *, padded: bool) -> str:
    """Raises ValueError if Outlines cannot express the schema."""
    regex = _Outline(prepared, f"(?:{whitespace or _WHITESPACE})?").value(prepared.root, ())
    return rf"[ \n]{{0,2}}{regex}" if padded else regex


class _Outline:
    def __init__(self, prepared: Prepared, space: str) -> None:
        self._shapes = prepared.shapes
        self._space = space
        self._comma = f"{space},{space}"

    def value(self, term: Term, within: tuple[Term, ...]) -> str:
        if term in within:
            raise ValueError("the schema is recursive, or has a value of any type")
        return _either([self._shape(shape, (*within, term)) for shape in self._shapes[term]])

    def _shape(self, shape: Shape, within: tuple[Term, ...]) -> str:
        match shape:
            case Strings():
                return _STRING
            case Range():
                return _INTEGER if shape.integers else _NUMBER
            case Listed(values):
                return _either([_NUMBER if isinstance(value, Fraction) else _fixed(value) for value in values])
            case Array():
                if shape.prefix and not shape.least == shape.most == len(shape.prefix):
                    raise ValueError("a tuple may vary in length")
                items = [self.value(term, within) for term in children(shape)]
                return rf"\[{self._inside(items, in_order=bool(shape.prefix))}\]"
        in_order = not (shape.optional or shape.loose or shape.free)
        return rf"\{{{self._inside(self._members(shape, within), in_order=in_order)}\}}"

    def _members(self, layout: Layout, within: tuple[Term, ...]) -> list[str]:
        groups = layout.wanted + layout.free
        if layout.named and groups:
            raise ValueError("an object has keys that the schema does not list")
        pairs = [(_fixed(name), term) for name, term in layout.named.items()] + [(_STRING, g.value) for g in groups]
        return [f"{key}{self._space}:{self._space}{self.value(term, within)}" for key, term in pairs]

    def _inside(self, parts: list[str], *, in_order: bool) -> str:
        if in_order or not parts:
            return self._space + self._comma.join(parts) + self._space * bool(parts)
        # With the comma optional, each part is written once. Twice would double the regex at each level of nesting.
        return f"{self._space}(?:{_either(parts)}(?:{self._comma})?)*{self._space}"


def _fixed(value: str | bool | None) -> str:
    first, *others = spellings(value) if isinstance(value, str) else [json.dumps(value)]
    return _STRING if others else in_hex(first)


def _either(options: list[str]) -> str:
    return f"(?:{'|'.join(dict.fromkeys(options))})"
