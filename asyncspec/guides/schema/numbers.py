"""Number shapes: what they hold, and how llguidance is told.

llguidance reads bounds as floats, and its open bounds leak: 0.99999999999999999 is 1 to a client. So it is given
closed bounds only, moved inward.
"""

import math
from collections.abc import Iterator
from fractions import Fraction
from itertools import count, pairwise
from typing import Any

from msgspec.structs import replace

from asyncspec.guides.schema.losses import Lose
from asyncspec.guides.schema.shapes import common_multiple
from asyncspec.guides.schema.terms import Number, value_of

EXACT = 2**53  # floats hold every integer up to here
LARGEST = 9 * 10**18  # llguidance's integers have 64 bits
FLOAT_GAP = 2048  # more than lies between two floats below LARGEST
FLOAT_DIGITS = 15
MAX_DECIMALS = 30  # of a bound; each nests a group in llguidance
MAX_PERIODS = 32  # on each side of zero, of the numbers between the multiples of an avoided step

Bound = Fraction | float


def holds(shape: Number, value: Fraction) -> bool:
    return (
        shape.low <= (value, False)
        and (value, True) <= shape.high
        and not (shape.step and value % shape.step)
        and all(value % step for step in shape.avoided_steps)
        and value not in shape.never
    )


def is_empty(shape: Number) -> bool:
    if shape.low >= shape.high:
        return True
    if shape.step is None:
        return isinstance(shape.low[0], Fraction) and shape.low[0] == shape.high[0] and not holds(shape, shape.low[0])
    return any(shape.step % step == 0 for step in shape.avoided_steps) or listed(shape, MAX_PERIODS) == []


def listed(shape: Number, limit: int) -> list[Fraction] | None:
    """Every value, if they are few."""
    low, high = _close(shape)
    if shape.step is None or math.inf in (-low, high) or high - low > limit * shape.step:
        return None
    multiples = range(round(low / shape.step), round(high / shape.step) + 1)
    return [times * shape.step for times in multiples if holds(shape, times * shape.step)]


def options(shape: Number, lose: Lose) -> Iterator[dict[str, Any]]:
    if is_empty(shape):
        return
    for step in _spellings(shape.step, lose) if shape.step else [None]:
        for piece in _pieces(replace(shape, step=step), lose):
            low, high = _within_reach(*_close(piece), step, lose)
            if _raise(low, False, step) <= high:
                yield from _range(low, high, step)


def _close(shape: Number) -> tuple[Bound, Bound]:
    (low, low_open), (high, high_closed) = shape.low, shape.high
    return _raise(low, low_open, shape.step), -_raise(-high, not high_closed, shape.step)


def _raise(low: Bound, is_open: bool, step: Fraction | None) -> Bound:
    if isinstance(low, float):  # infinite
        return low
    if step:
        return step * (low // step + 1 if is_open else math.ceil(low / step))
    low += is_open * Fraction(10) ** (len(str(int(abs(low)))) + 2 - FLOAT_DIGITS)
    return Fraction(math.ceil(low * 10**MAX_DECIMALS), 10**MAX_DECIMALS)


def _within_reach(low: Bound, high: Bound, step: Fraction | None, lose: Lose) -> tuple[Bound, Bound]:
    if step and step.denominator > 1:  # a longer multiple would stop being one when read as a float
        reach = Fraction(10) ** (FLOAT_DIGITS - _decimals(step))
    elif any(isinstance(bound, Fraction) and abs(bound) > EXACT for bound in (low, high)):
        reach = Fraction(LARGEST)
    else:
        return low, high
    if low > reach or high < -reach:
        lose(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), "asks for a number too large to write")
    low, high = max(low, -reach), min(high, reach)
    return low + FLOAT_GAP * (not -EXACT <= low <= EXACT), high - FLOAT_GAP * (not -EXACT <= high <= EXACT)


def _pieces(shape: Number, lose: Lose) -> Iterator[Number]:
    """Ranges that lie between the values to avoid."""
    cuts = set(shape.never)
    low, high = shape.low, shape.high
    if periods := [common_multiple(step, shape.step or step) for step in shape.avoided_steps]:
        centre, reach = Fraction(min(max(low[0], 0), high[0])), MAX_PERIODS * min(periods)
        low, high = max(low, (centre - reach, False)), min(high, (centre + reach, True))
        if (low, high) != (shape.low, shape.high):
            lose(("not", "oneOf"), f"is enforced only for numbers within {float(reach):g} of {float(centre):g}")
        for period in periods:
            cuts |= {period * times for times in range(math.ceil(low[0] / period), math.floor(high[0] / period) + 1)}
    inside = [cut for cut in sorted(cuts) if low[0] <= cut <= high[0]]
    for first, last in pairwise([None, *inside, None]):
        yield Number(
            low=low if first is None else (first, True), high=high if last is None else (last, False), step=shape.step
        )


def _spellings(step: Fraction, lose: Lose) -> list[Fraction]:
    """llguidance knows 0.50 for a multiple of 0.25, but not 0.5, so each count of decimals gets a step of its own."""
    steps = dict.fromkeys(common_multiple(step, Fraction(1, 10**places)) for places in range(_decimals(step), -1, -1))
    usable = [coarser for coarser in steps if _is_read_exactly(coarser)]
    if step not in usable:
        lose(("multipleOf",), "has too many digits, so only some of its multiples are offered")
    return usable


def _is_read_exactly(step: Fraction) -> bool:
    """llguidance multiplies the float by ten until it is whole, and then works in 32 bits."""
    places = _decimals(step)
    if places > 8 or step * 10**places >= 2**32 // 10:
        return False
    scaled = float(step)
    for _ in range(places):
        scaled *= 10
    return bool(scaled == step * 10**places)


def _decimals(number: Fraction) -> int:
    return next(places for places in count() if 10**places % number.denominator == 0)


def _range(low: Bound, high: Bound, step: Fraction | None) -> Iterator[dict[str, Any]]:
    whole = step is not None and step.denominator == 1
    given = {"minimum": low, "maximum": high, "multipleOf": None if step == 1 else step}
    written = {name: value_of(("number", value)) for name, value in given.items() if isinstance(value, Fraction)}
    yield {"type": "integer" if whole else "number", **written}
    if step is None:  # under a maximum of 0.25 llguidance forgets 0.2
        bounds = [bound for bound in (low, high) if isinstance(bound, Fraction)]
        cut = {Fraction(int(b * 10**places), 10**places) for b in bounds for places in range(1, min(_decimals(b), 16))}
        if forgotten := [float(value) for value in sorted(cut) if low <= value <= high and value.denominator > 1]:
            yield {"enum": forgotten}
