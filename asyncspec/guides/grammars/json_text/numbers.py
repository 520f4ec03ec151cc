"""JSON numbers as terminals.

A bound is regular even with an exponent, once the point has only a few places to stand. Of two numbers, the larger is
the one of greater magnitude, or else the one whose digits sort later.
"""

import json
import math
from decimal import Decimal
from fractions import Fraction

from asyncspec.guides.grammars.json_text.builder import Builder
from asyncspec.guides.schema.numbers import decimals, is_decimal, last_digits
from asyncspec.guides.schema.shapes import Bound, Range
from asyncspec.guides.signals import MANTISSA_DIGITS, Signal

MAX_DIGITS = 40  # before any exponent
_POINTS = range(-2, 7)  # beside a bound and an exponent: digits before the point, or minus the zeros after it
_CHUNK = 32  # digits of a bound in one regex, whose size is their square
_INTEGER = "(0|[1-9][0-9]*)"
_SCIENTIFIC = rf"[1-9](\.[0-9]{{1,{MANTISSA_DIGITS - 1}}})?"
_EXPONENT = "[eE][+-]?[0-9]{1,3}"


def number(shapes: list[Range], builder: Builder) -> list[str]:
    """The alternatives of a rule."""
    options = [_by_llguidance(shape, builder) for shape in shapes if shape.step and not is_decimal(shape.step)]
    if ours := [shape for shape in shapes if not shape.step or is_decimal(shape.step)]:
        cap = max(map(_cap, ours))
        ranges = builder.terminal(" | ".join(_signed(shape, builder) for shape in ours))
        options.append(builder.terminal(rf"{ranges} & /-?(\.?[0-9]){{1,{cap}}}([eE].*)?/"))
        if not all(shape.integers and math.inf not in (-shape.low, shape.high) for shape in ours):
            longest = builder.terminal(rf"{ranges} & /-?(\.?[0-9]){{{cap}}}/")
            options.append(f"{longest} {builder.signal(Signal.CAPPED)}")
    return options


def listed_number(value: Fraction, integers: bool) -> str:
    """A regex for its usual spellings. None of them reads as another number."""
    whole = value.denominator == 1
    if whole and (integers or abs(value) > 1e308 or float(value) != value):
        return f"/{value}/"
    written = Decimal(repr(float(abs(value)))).normalize()
    first, *rest = written.as_tuple().digits
    power, fraction = written.adjusted(), "".join(map(str, rest))
    mantissa = rf"{first}\.{fraction}0?" if rest else rf"{first}(\.0)?"
    plain = rf"{abs(value)}(\.00?)?" if whole else f"{written:f}0?".replace(".", r"\.")
    exponent = "|" + rf"{mantissa}[eE]{'-' if power < 0 else '[+]?'}0?{abs(power)}" if power else ""
    return f"/{'-' * (value < 0)}({plain}{exponent})/"


def _by_llguidance(shape: Range, builder: Builder) -> str:
    """No regex of a fair size tells a multiple of 7, but llguidance's lexer can."""
    keywords = {"minimum": shape.low, "maximum": shape.high, "multipleOf": shape.step}
    schema = {
        name: int(value) if shape.integers else float(value)
        for name, value in keywords.items()
        if isinstance(value, Fraction)
    }
    options = {"type": "integer" if shape.integers else "number", "x-guidance": {"whitespace_flexible": False}}
    rule = builder.rule(f"%json {json.dumps(schema | options)}")
    return f"{rule} {builder.signal(Signal.CAPPED)}?" if shape.clipped else rule


def _cap(shape: Range) -> int:
    if not shape.integers:
        return max(MAX_DIGITS, decimals(shape.step) + MAX_DIGITS // 2 if shape.step else 0)
    given = [part for part in (shape.low, shape.high, shape.step) if isinstance(part, Fraction)]
    return max(MAX_DIGITS, *(len(str(abs(part))) + 1 for part in given))


def _signed(shape: Range, builder: Builder) -> str:
    sides = [_unsigned(shape, max(shape.low, Fraction(0)), shape.high, builder)] if shape.high >= 0 else []
    if shape.low < 0:
        sides.append('"-" ' + _unsigned(shape, max(-shape.high, Fraction(0)), -shape.low, builder))
    return " | ".join(sides)


def _unsigned(shape: Range, low: Bound, high: Bound, builder: Builder) -> str:
    bounds = [_past(low, shape.integers, builder, inclusive=True)] if isinstance(low, Fraction) and low else []
    if isinstance(high, Fraction):
        bounds.append("~" + (_past(high, shape.integers, builder, inclusive=False) if high else "/[0.]*[1-9].*/"))
    parts = [f"/{_form(shape)}/", *bounds]
    if bounds and not shape.integers:
        # A model that begins a number out of bounds must not be led on, to an exponent that it never meant. So only a
        # mantissa with one digit before its point may be out of bounds by itself.
        digits = rf"[1-9][0-9]{{0,{_POINTS[-1] - 1}}}(\.[0-9]+)?|0\.0{{0,{-_POINTS[0]}}}[1-9][0-9]*|0(\.0+)?"
        mantissa = " & ".join([f"/{digits}/", *bounds])
        parts.append(rf"(/[0-9.]*/ | ({mantissa} | /{_SCIENTIFIC}/) /[eE].*/)")
    return builder.terminal(" & ".join(parts))


def _form(shape: Range) -> str:
    """The numbers without a sign that are multiples of the step."""
    if shape.step is None:
        return rf"{_INTEGER}(\.[0-9]+({_EXPONENT})?|{_EXPONENT})"
    if shape.integers:
        endings = last_digits(shape.step) or []
        short = "|".join(str(int(ending)) for ending in endings)
        return _INTEGER if shape.step == 1 else f"{short}|[1-9][0-9]*({'|'.join(endings)})"
    # An exponent never excuses too many decimals, or a model that writes 1.999 for cents would be left with 1.999e1.
    places = decimals(shape.step)
    fractions = [rf"\.[0-9]{{{size}}}" if size else "" for size in range(min(places, 17) + 1)]
    forms = [f"{fraction}[eE]{_exponent(size - places)}" for size, fraction in enumerate(fractions)]
    return rf"{_INTEGER}(\.{f'[0-9]{{1,{places}}}' if places else '0'}|{'|'.join(forms)})"


def _past(bound: Fraction, integers: bool, builder: Builder, *, inclusive: bool) -> str:
    """A terminal that, among numbers without a sign, matches those above a positive bound."""
    places = decimals(bound)
    written = str(bound * 10**places)
    magnitude = len(written) - places
    digits = "/.*/" if inclusive else "/[0.]*[1-9].*/"
    for start in reversed(range(0, len(written.rstrip("0")), _CHUNK)):
        chunk = [rf"\.?{digit}" for digit in written.rstrip("0")[start : start + _CHUNK]]
        larger = [rf"{''.join(chunk[:at])}\.?[{int(d[-1]) + 1}-9].*" for at, d in enumerate(chunk) if d[-1] != "9"]
        digits = builder.terminal(" | ".join([f"/{''.join(chunk)}/ {digits}", *(f"/{part}/" for part in larger)]))
    greater, same = (_magnitude(least, integers) for least in (magnitude + 1, magnitude))
    return builder.terminal(f"/{greater}/ | /{same}/ & (/[0.]*/ {digits})")


def _magnitude(least: int, integers: bool) -> str:
    """The numbers that are 0.d... times 10 to a power of `least` or more, where d is not 0."""
    plain = rf"[1-9][0-9]{{{max(least - 1, 0)},}}(\.[0-9]*)?" + rf"|0\.0{{0,{-least}}}[1-9][0-9]*" * (least <= 0)
    if integers:
        return plain
    mantissas = {p: rf"[1-9][0-9]{{{p - 1}}}(\.[0-9]*)?" if p > 0 else rf"0\.0{{{-p}}}[1-9][0-9]*" for p in _POINTS}
    return "|".join([plain, *(f"{mantissa}[eE]{_exponent(least - point)}" for point, mantissa in mantissas.items())])


def _exponent(least: int) -> str:
    """The exponents of up to three digits that are `least` or more."""
    if least > 0:
        return f"[+]?({_three_digits(least, 999)})"
    return f"([+]?[0-9]{{1,3}}|-({_three_digits(0, -least)}))"


def _three_digits(low: int, high: int) -> str:
    """The numbers in a range that starts at 0 or ends at 999, with or without leading zeros."""
    options = []
    for size in 1, 2, 3:
        if low < 10**size:
            edge = str(low or min(high, 10**size - 1)).zfill(size)
            for at, digit in enumerate(map(int, edge)):
                inclusive = at == size - 1
                first, last = (digit + (not inclusive), 9) if low else (0, digit - (not inclusive))
                options += [f"{edge[:at]}[{first}-{last}]" + "[0-9]" * (size - at - 1)] * (first <= last)
    return "|".join(options) or r"[^\s\S]"
