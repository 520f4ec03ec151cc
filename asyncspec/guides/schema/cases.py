"""Intersection and complement of cases of one type. Both are exact, and neither solves a child's term."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import TypeVar

from asyncspec.guides.schema.terms import (
    NOTHING,
    Array,
    Contains,
    FrozenValue,
    Members,
    Number,
    Object,
    Properties,
    Sized,
    Text,
    Typed,
    Values,
    both,
    negated,
)

T = TypeVar("T")


def intersect(a: Typed, b: Typed) -> Typed:
    if isinstance(a, Number) and isinstance(b, Number):
        return Number(
            low=max(a.low, b.low),
            high=min(a.high, b.high),
            step=common_multiple(a.step, b.step) if a.step and b.step else a.step or b.step,
            avoided_steps=_union(a.avoided_steps, b.avoided_steps),
            excluded=_union(a.excluded, b.excluded),
        )
    assert isinstance(a, Sized) and isinstance(b, Sized)
    least = max(a.least, b.least)
    most = b.most if a.most is None else a.most if b.most is None else min(a.most, b.most)
    if isinstance(a, Text) and isinstance(b, Text):
        return Text(
            least=least, most=most, patterns=_union(a.patterns, b.patterns), excluded=_union(a.excluded, b.excluded)
        )
    if isinstance(a, Array) and isinstance(b, Array):
        return Array(
            least=least,
            most=most,
            prefix=tuple(both(a.item(index), b.item(index)) for index in range(max(len(a.prefix), len(b.prefix)))),
            rest=both(a.rest, b.rest),
            contains=_union(a.contains, b.contains),
            unique=a.unique or b.unique,
            has_duplicates=a.has_duplicates or b.has_duplicates,
        )
    assert isinstance(a, Object) and isinstance(b, Object)
    merged = {name: both(a.properties.get(name, ()), term) for name, term in b.properties.items()}
    return Object(
        least=least,
        most=most,
        properties=Properties(a.properties | merged) if merged else a.properties,
        required=_union(a.required, b.required),
        every=_union(a.every, b.every),
        some=_union(a.some, b.some),
        declares=a.declares or b.declares,
    )


def complement(case: Typed) -> Iterator[Typed]:
    """A case of the same type for each way to violate this one."""
    if isinstance(case, Sized):
        yield from (type(case)(least=least, most=most) for least, most in _other_sizes(case))
    match case:
        case Number():
            if case.low[0] > -math.inf:
                yield Number(high=case.low)
            if case.high[0] < math.inf:
                yield Number(low=case.high)
            if case.step:
                yield Number(avoided_steps=(case.step,))
        case Text():
            yield from (Text(patterns=((pattern, not wanted),)) for pattern, wanted in case.patterns)
        case Array():
            for index, term in enumerate(case.prefix):
                yield Array(least=index + 1, prefix=((),) * index + (negated(term),))
            if case.rest:
                start = len(case.prefix)
                yield Array(least=start + 1, contains=(Contains(term=negated(case.rest), start=start, least=1),))
            for count in case.contains:
                for least, most in _other_sizes(count):
                    yield Array(contains=(Contains(term=count.term, least=least, most=most),))
            if case.unique:
                yield Array(least=2, has_duplicates=True)
        case Object():
            yield from (Object(properties=Properties({name: NOTHING})) for name in case.required)
            for name, term in case.properties.items():
                yield Object(properties=Properties({name: negated(term)}), required=(name,))
            yield from (Object(some=(Members(rule.key, negated(rule.value)),)) for rule in case.every)


def case_of(frozen: FrozenValue) -> Array | Object:
    """The case that holds this array or object and no other value."""
    kind, content = frozen
    if kind == "array":
        return Array(least=len(content), most=len(content), prefix=tuple((Values((item,)),) for item in content))
    properties = Properties({name: (Values((member,)),) for name, member in content})
    return Object(most=len(properties), properties=properties, required=tuple(properties))


def common_multiple(a: Fraction, b: Fraction) -> Fraction:
    return Fraction(math.lcm(a.numerator, b.numerator), math.gcd(a.denominator, b.denominator))


def _other_sizes(sized: Sized) -> Iterator[tuple[int, int | None]]:
    if sized.least:
        yield 0, sized.least - 1
    if sized.most is not None:
        yield sized.most + 1, None


def _union(a: tuple[T, ...], b: tuple[T, ...]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(a + b)) if a and b else a or b
