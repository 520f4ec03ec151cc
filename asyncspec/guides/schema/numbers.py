"""Number cases: which values they hold, and their ranges.

A client reads an integer exactly, and any other number as the nearest float. So each spelling gets bounds of its own:
0.99999999999999999 is below 1 as text, but is read as 1.
"""

import math
import sys
from collections.abc import Iterator
from fractions import Fraction
from itertools import count, pairwise

from msgspec.structs import replace

from asyncspec.guides.schema.cases import common_multiple
from asyncspec.guides.schema.problems import OnNarrow
from asyncspec.guides.schema.shapes import Bound, Listed, Range
from asyncspec.guides.schema.terms import Number, exact

EXACT = 2**53  # floats hold every integer up to here
LARGEST = 9 * 10**18  # llguidance's integers have 64 bits
FLOAT_GAP = 2048  # larger than the gap between any two neighbouring floats below LARGEST
FLOAT_DIGITS = 15
MAX_ENDINGS = 250  # different last digits of a step's multiples
MAX_MODULUS = 20_000  # a step without its point, if its last digits do not show a multiple
MAX_LISTED = 2000  # multiples of a larger step, on each side of 0
MAX_PERIODS = 32  # under a negated `multipleOf`, how many of its periods are offered on each side of the centre

_LARGEST_MULTIPLE = Fraction(10**308)  # a larger one could be read as infinity, which is a multiple of nothing


def holds(case: Number, value: Fraction) -> bool:
    return (
        case.low <= (value, False)
        and (value, True) <= case.high
        and not (case.step and value % case.step)
        and all(value % step for step in case.avoided_steps)
        and value not in case.excluded
    )


def is_empty(case: Number) -> bool:
    if case.low >= case.high:
        return True
    if case.step is None:
        return isinstance(case.low[0], Fraction) and case.low[0] == case.high[0] and not holds(case, case.low[0])
    return any(case.step % step == 0 for step in case.avoided_steps) or listed(case, MAX_PERIODS) == []


def listed(case: Number, limit: int) -> list[Fraction] | None:
    """Every value, if they are few."""
    if case.step is None:
        point = case.low[0]
        return [point] * holds(case, point) if isinstance(point, Fraction) and point == case.high[0] else None
    low, high = _multiples(case, case.step)
    if math.inf in (-low, high) or high - low > limit * case.step:
        return None
    multiples = range(round(low / case.step), round(high / case.step) + 1)
    return [times * case.step for times in multiples if holds(case, times * case.step)]


def shapes(case: Number, on_narrow: OnNarrow) -> Iterator[Range | Listed]:
    if is_empty(case):
        return
    fractional = case.step is None or case.step.denominator > 1
    if case.step and not is_decimal(case.step) and case.step * 10 ** decimals(case.step) > MAX_MODULUS:
        yield from _large_multiples(case, case.step, on_narrow)
        return
    for step in _steps_by_decimals(case.step, on_narrow) if case.step else [None]:
        for piece in _pieces(replace(case, step=step), on_narrow):
            found = [_within_reach(piece, step, on_narrow)] if step and not is_decimal(step) else _spellings(piece)
            inhabited = (part for part in found if part.low <= part.high and math.inf not in (part.low, -part.high))
            yield from (part for part in inhabited if part.integers or fractional)


def is_decimal(step: Fraction) -> bool:
    """Whether the last few digits of a number show that it is a multiple. Other steps are left to llguidance."""
    if step.denominator > 1:
        return step == Fraction(1, 10 ** decimals(step))
    return last_digits(step) is not None


def last_digits(step: Fraction) -> list[str] | None:
    """The ways in which a multiple of a whole step can end, if they are few."""
    for size in range(1, len(str(step)) + 3):
        if 10**size % step == 0 and 10**size <= MAX_ENDINGS * step:
            return [str(ending).zfill(size) for ending in range(0, 10**size, int(step))]
    return None


def decimals(number: Fraction) -> int:
    return next(places for places in count() if 10**places % number.denominator == 0)


def _spellings(case: Number) -> list[Range]:
    step = case.step
    whole = common_multiple(step or Fraction(1), Fraction(1))
    integers = Range(*_multiples(case, whole), whole, integers=True)
    if step and step > 1:
        return [integers]
    low, high = _least_float(*case.low), -_least_float(-case.high[0], not case.high[1])
    if step:
        low, high = max(low, -_LARGEST_MULTIPLE), min(high, _LARGEST_MULTIPLE)
        low, high = _multiples(Number(low=(low, False), high=(high, True)), step)
    return [integers, Range(low, high, step, integers=False)]


def _multiples(case: Number, step: Fraction) -> tuple[Bound, Bound]:
    """The least and the greatest multiple between the bounds."""

    def least(low: Bound, is_open: bool) -> Bound:
        if isinstance(low, float):  # infinite
            return low
        return step * (low // step + 1 if is_open else math.ceil(low / step))

    return least(*case.low), -least(-case.high[0], not case.high[1])


def _least_float(low: Bound, is_open: bool) -> Bound:
    """The least float that meets a lower bound, as the decimal that it is written as."""
    if isinstance(low, float) or low > sys.float_info.max:
        return -math.inf if low == -math.inf else math.inf
    nearest = float(low) if low > -sys.float_info.max else -sys.float_info.max
    value = nearest if abs(low) >= EXACT else Fraction(repr(nearest))
    if value < low or (is_open and value == low):
        nearest = math.nextafter(nearest, math.inf)
    return nearest if nearest == math.inf else Fraction(repr(nearest))


def _large_multiples(case: Number, step: Fraction, on_narrow: OnNarrow) -> Iterator[Range | Listed]:
    """Between two bounds, llguidance tries every remainder of the step. So only an open side of 0 is left to it."""
    least, greatest = _multiples(case, step)
    remainders = step / math.gcd(step.numerator, 10**30)  # that it may try even then
    is_quick = step.denominator == 1 and _is_read_exactly(step) and remainders <= MAX_MODULUS
    is_plain = is_quick and not (case.excluded or case.avoided_steps)
    for low, high in (max(least, Fraction(0)), greatest), (least, min(greatest, Fraction(0))):
        inner = low if low >= 0 else high
        if low > high or not isinstance(inner, Fraction):
            continue
        if is_plain and math.inf in (-low, high) and abs(inner) < EXACT:
            yield Range(low, high, step, integers=True)
            continue
        near = max(low, inner - MAX_LISTED * step), min(high, inner + MAX_LISTED * step)
        if near != (low, high):
            on_narrow(("multipleOf",), f"has too many digits, so only {MAX_LISTED} of its multiples are offered")
        found = listed(replace(case, low=(near[0], False), high=(near[1], True)), MAX_LISTED) or []
        if values := tuple(value for value in found if value % 1 == 0 or exact(float(value)) == value):
            yield Listed(values, integers=True)


def _within_reach(case: Number, step: Fraction, on_narrow: OnNarrow) -> Range:
    """Clips the bounds to the multiples that llguidance can write and a client can read exactly enough."""
    whole = step.denominator == 1
    reach = Fraction(LARGEST) if whole else Fraction(10) ** (FLOAT_DIGITS - decimals(step))
    low, high = _multiples(case, step)
    if low > reach or high < -reach:
        on_narrow(("multipleOf",), "asks for a multiple too large to write")
    clipped = low < -reach or high > reach
    low, high = max(low, -reach), min(high, reach)
    low, high = low + FLOAT_GAP * (not -EXACT <= low <= EXACT), high - FLOAT_GAP * (not -EXACT <= high <= EXACT)
    return Range(*_multiples(Number(low=(low, False), high=(high, True)), step), step, whole, clipped)


def _pieces(case: Number, on_narrow: OnNarrow) -> Iterator[Number]:
    """Ranges that lie between the values to avoid."""
    cuts = set(case.excluded)
    low, high = case.low, case.high
    if periods := [common_multiple(step, case.step or step) for step in case.avoided_steps]:
        centre, reach = Fraction(min(max(low[0], 0), high[0])), MAX_PERIODS * min(periods)
        low, high = max(low, (centre - reach, False)), min(high, (centre + reach, True))
        if (low, high) != (case.low, case.high):
            on_narrow(("not", "oneOf"), f"is enforced only for numbers within {float(reach):g} of {float(centre):g}")
        for period in periods:
            cuts |= {period * times for times in range(math.ceil(low[0] / period), math.floor(high[0] / period) + 1)}
    inside = [cut for cut in sorted(cuts) if low[0] <= cut <= high[0]]
    for first, last in pairwise([None, *inside, None]):
        yield Number(
            low=low if first is None else (first, True), high=high if last is None else (last, False), step=case.step
        )


def _steps_by_decimals(step: Fraction, on_narrow: OnNarrow) -> list[Fraction]:
    """A step for each count of decimal places.

    llguidance accepts 0.50 as a multiple of 0.25 but not 0.5, so the shorter spellings need coarser steps.
    """
    if is_decimal(step):
        return [step]
    steps = dict.fromkeys(common_multiple(step, Fraction(1, 10**places)) for places in range(decimals(step), -1, -1))
    usable = [coarser for coarser in steps if is_decimal(coarser) or _is_read_exactly(coarser)]
    if step not in usable:
        on_narrow(("multipleOf",), "has too many digits, so only some of its multiples are offered")
    return usable


def _is_read_exactly(step: Fraction) -> bool:
    """llguidance multiplies the float by ten until it is whole, and then works in 32 bits."""
    places = decimals(step)
    if places > 8 or step * 10**places >= 2**32 // 10:
        return False
    scaled = float(step)
    for _ in range(places):
        scaled *= 10
    return bool(scaled == step * 10**places)
