"""JSON numbers as terminals.

A bound is regular even with an exponent, once the point has only a few places to stand. Of two numbers, the larger is
the one of greater magnitude, or else the one whose digits sort later.
"""

import json
import math
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

from msgspec.structs import replace

from asyncspec.guides.grammars.json_text.builder import Builder
from asyncspec.guides.schema.numbers import decimals, is_decimal, last_digits
from asyncspec.guides.schema.shapes import Range
from asyncspec.guides.signals import MANTISSA_DIGITS, Signal

MAX_DIGITS = 40  # before any exponent
_SCIENTIFIC = rf"[1-9](\.[0-9]{{1,{MANTISSA_DIGITS - 1}}})?"
# Other mantissas under bounds, and where their points stand: after so many digits, or before minus so many zeros.
_SHIFTED = r"[1-9][0-9]{1,5}(\.[0-9]{1,16})?|0\.0{0,5}[1-9][0-9]{0,16}|0(\.0{1,19})?"
_SHIFTED_POINTS = (*range(-5, 1), *range(2, 7))
_CHUNK = 32  # digits of a bound in one regex, whose size is their square
_INTEGER = "(0|[1-9][0-9]*)"
_NOT_ZERO = "/[0.]*[1-9].*/"
_EXPONENT = "[eE][+-]?[0-9]{1,3}"


def number(shapes: list[Range], builder: Builder) -> list[str]:
    """The alternatives of a rule."""
    options = [_by_llguidance(shape, builder) for shape in shapes if shape.step and not is_decimal(shape.step)]
    if ours := [shape for shape in shapes if not shape.step or is_decimal(shape.step)]:
        cap = max(map(_cap, ours))
        plain = builder.terminal(" | ".join(_signed(shape, _plain, builder) for shape in ours))
        options.append(builder.terminal(rf"{plain} & /-?(\.?[0-9]){{1,{cap}}}/"))
        options += [builder.terminal(_signed(shape, _scaled, builder)) for shape in ours if not shape.integers]
        if not all(shape.integers and math.inf not in (-shape.low, shape.high) for shape in ours):
            longest = builder.terminal(rf"{plain} & /-?(\.?[0-9]){{{cap}}}/")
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


def _signed(shape: Range, unsigned: Callable[[Range, Builder], str], builder: Builder) -> str:
    sides = {"": shape} if shape.high >= 0 else {}
    sides |= {'"-" ': replace(shape, low=-shape.high, high=-shape.low)} if shape.low < 0 else {}
    return " | ".join(sign + builder.terminal(unsigned(side, builder)) for sign, side in sides.items())


def _plain(shape: Range, builder: Builder) -> str:
    """The numbers without a sign or an exponent."""
    if shape.step is None:
        form = rf"{_INTEGER}\.[0-9]+"
    elif not shape.integers:
        places = decimals(shape.step)
        form = rf"{_INTEGER}\.[0-9]{{1,{places}}}" if places else rf"{_INTEGER}\.0"
    elif shape.step == 1:
        form = _INTEGER
    else:
        endings = last_digits(shape.step) or []
        form = "|".join([*(str(int(ending)) for ending in endings), f"[1-9][0-9]*({'|'.join(endings)})"])
    return _within(f"/{form}/", shape, (), builder)


def _scaled(shape: Range, builder: Builder) -> str:
    """The numbers without a sign and with an exponent.

    Each kind of mantissa is short and has bounds of its own, because the lexer must search them for dead ends.
    """
    form = rf"/[0-9.]+{_EXPONENT}/"
    if shape.step:
        # An exponent never excuses too many decimals, or a model that writes 1.999 for cents would get 1.999e1.
        places = decimals(shape.step)
        fractions = [rf"\.[0-9]{{{size}}}" if size else "" for size in range(min(places, MANTISSA_DIGITS) + 1)]
        form = f"/[0-9]+({'|'.join(f'{part}[eE]{_exponent(size - places)}' for size, part in enumerate(fractions))})/"
    if shape.low <= 0 and shape.high == math.inf:
        return rf"{form} & /{_INTEGER}(\.[0-9]+)?[eE].*/ & /(\.?[0-9]){{1,{MAX_DIGITS}}}[eE].*/"
    # A model that begins a number out of bounds must not be led on to an exponent that it never meant. So only a
    # scientific mantissa may be out of bounds by itself.
    shifted = builder.terminal(_within(f"/{_SHIFTED}/", shape, (), builder))
    kinds = [(f"/{_SCIENTIFIC}/", (1,)), (shifted, _SHIFTED_POINTS)]
    return " | ".join(_within(f"{form} & {mantissa} /[eE].*/", shape, points, builder) for mantissa, points in kinds)


def _within(numbers: str, shape: Range, points: tuple[int, ...], builder: Builder) -> str:
    """Those of some numbers that are within the bounds. They have exponents if they have `points`."""
    parts = [numbers]
    if isinstance(shape.low, Fraction) and shape.low > 0:
        parts.append(_past(shape.low, points, builder, inclusive=True))
    if isinstance(shape.high, Fraction):
        parts.append("~" + (_past(shape.high, points, builder, inclusive=False) if shape.high else _NOT_ZERO))
    return " & ".join(parts)


def _past(bound: Fraction, points: tuple[int, ...], builder: Builder, *, inclusive: bool) -> str:
    """A terminal for the numbers above a positive bound."""
    places = decimals(bound)
    written = str(bound * 10**places)
    greater, same = (_magnitude(len(written) - places + more, points) for more in (1, 0))
    digits = _sorting_after(written.rstrip("0"), "/.*/" if inclusive else _NOT_ZERO, builder)
    return builder.terminal(f"/{greater}/ | /{same}/ & (/[0.]*/ {digits})")


def _sorting_after(digits: str, rest: str, builder: Builder) -> str:
    """A terminal for the texts whose digits, a point aside, sort after these, or are these and then match `rest`."""
    for start in reversed(range(0, len(digits), _CHUNK)):
        chunk = digits[start : start + _CHUNK]
        equal = [rf"\.?{digit}" for digit in chunk]
        later = [rf"/{''.join(equal[:at])}\.?[{int(digit) + 1}-9].*/" for at, digit in enumerate(chunk) if digit != "9"]
        rest = builder.terminal(" | ".join([f"/{''.join(equal)}/ {rest}", *later]))
    return rest


def _magnitude(least: int, points: tuple[int, ...]) -> str:
    """The numbers that are 0.d... times 10 to a power of `least` or more, where d is not 0."""
    if not points:
        return rf"[1-9][0-9]{{{max(least - 1, 0)},}}(\.[0-9]*)?" + rf"|0\.0{{0,{-least}}}[1-9][0-9]*" * (least <= 0)
    mantissas = {p: rf"[1-9][0-9]{{{p - 1}}}(\.[0-9]*)?" if p > 0 else rf"0\.0{{{-p}}}[1-9][0-9]*" for p in points}
    return "|".join(f"{mantissa}[eE]{_exponent(least - point)}" for point, mantissa in mantissas.items())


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
