"""Number cases: which values they hold, and how to write them for llguidance.

llguidance is given only closed bounds, moved inward where the schema's are open. An open bound would leak:
0.99999999999999999 is below 1 as text, but a client reads it as 1.
"""

import math
from collections.abc import Iterator
from fractions import Fraction
from itertools import count, pairwise
from typing import Any

from msgspec.structs import replace

from asyncspec.guides.schema.cases import common_multiple
from asyncspec.guides.schema.problems import OnNarrow
from asyncspec.guides.schema.terms import Number, thaw

EXACT = 2**53  # floats hold every integer up to here
LARGEST = 9 * 10**18  # llguidance's integers have 64 bits
FLOAT_GAP = 2048  # larger than the gap between any two neighbouring floats below LARGEST
FLOAT_DIGITS = 15
MAX_DECIMALS = 30  # decimal places of a bound; llguidance nests a group for each
MAX_PERIODS = 32  # under a negated `multipleOf`, how many of its periods are offered on each side of the centre

Bound = Fraction | float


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
    low, high = _closed_bounds(case)
    if case.step is None or math.inf in (-low, high) or high - low > limit * case.step:
        return None
    multiples = range(round(low / case.step), round(high / case.step) + 1)
    return [times * case.step for times in multiples if holds(case, times * case.step)]


def options(case: Number, on_narrow: OnNarrow) -> Iterator[dict[str, Any]]:
    if is_empty(case):
        return
    for step in _steps_by_decimals(case.step, on_narrow) if case.step else [None]:
        for piece in _pieces(replace(case, step=step), on_narrow):
            low, high = _within_reach(*_closed_bounds(piece), step, on_narrow)
            if _round_up(low, False, step) <= high:
                yield from _range(low, high, step)


def _closed_bounds(case: Number) -> tuple[Bound, Bound]:
    (low, low_open), (high, high_closed) = case.low, case.high
    return _round_up(low, low_open, case.step), -_round_up(-high, not high_closed, case.step)


def _round_up(low: Bound, is_open: bool, step: Fraction | None) -> Bound:
    """The nearest closed lower bound that is at least as strict, and a multiple of `step` if there is one."""
    if isinstance(low, float):  # infinite
        return low
    if step:
        return step * (low // step + 1 if is_open else math.ceil(low / step))
    low += is_open * Fraction(10) ** (len(str(int(abs(low)))) + 2 - FLOAT_DIGITS)
    return Fraction(math.ceil(low * 10**MAX_DECIMALS), 10**MAX_DECIMALS)


def _within_reach(low: Bound, high: Bound, step: Fraction | None, on_narrow: OnNarrow) -> tuple[Bound, Bound]:
    """Clips the bounds to the numbers that llguidance can write and a client can read exactly enough."""
    if step and step.denominator > 1:  # a longer multiple would stop being one when read as a float
        reach = Fraction(10) ** (FLOAT_DIGITS - _decimals(step))
    elif any(isinstance(bound, Fraction) and abs(bound) > EXACT for bound in (low, high)):
        reach = Fraction(LARGEST)
    else:
        return low, high
    if low > reach or high < -reach:
        on_narrow(
            ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), "asks for a number too large to write"
        )
    low, high = max(low, -reach), min(high, reach)
    return low + FLOAT_GAP * (not -EXACT <= low <= EXACT), high - FLOAT_GAP * (not -EXACT <= high <= EXACT)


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
    steps = dict.fromkeys(common_multiple(step, Fraction(1, 10**places)) for places in range(_decimals(step), -1, -1))
    usable = [coarser for coarser in steps if _is_read_exactly(coarser)]
    if step not in usable:
        on_narrow(("multipleOf",), "has too many digits, so only some of its multiples are offered")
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
    written = {name: thaw(("number", value)) for name, value in given.items() if isinstance(value, Fraction)}
    yield {"type": "integer" if whole else "number", **written}
    # With a maximum of 0.25 llguidance wrongly rejects 0.2, so list each bound's truncations as well.
    if step is None:
        bounds = [bound for bound in (low, high) if isinstance(bound, Fraction)]
        cut = {Fraction(int(b * 10**places), 10**places) for b in bounds for places in range(1, min(_decimals(b), 16))}
        if forgotten := [float(value) for value in sorted(cut) if low <= value <= high and value.denominator > 1]:
            yield {"enum": forgotten}
