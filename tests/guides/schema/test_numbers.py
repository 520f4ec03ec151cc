"""Numbers in every usual spelling, judged by Python's own reading of the text."""

import json
import math
import re
from decimal import Decimal
from fractions import Fraction
from random import Random

import pytest
from jsonschema import Draft202012Validator

from asyncspec.guides.positions import matcher
from asyncspec.types.errors import RequestError
from tests.guides.marks import seeds
from tests.guides.schema.grammar import Grammar

NUMBER, INTEGER = {"type": "number"}, {"type": "integer"}
EDGES = [0, 1, 10, 99, 0.1, 0.25, 1e-7, 9.1e-31, 5.97e24, 1e23, 2**53, 2**63 - 1, 2**256 - 1, 1.7976931348623157e308]


def random_number(random):
    digits = round(random.uniform(0, 10), random.randrange(6))
    size = random.choice([*EDGES, float(f"{digits}e{random.randint(-40, 40)}"), digits * 100, int(digits * 30)])
    return size * random.choice([1, 1, -1])


def neighbours(number):
    near = [math.nextafter(float(number), side) for side in (-math.inf, math.inf)]
    return [number, *filter(math.isfinite, near), *([int(number) - 1, int(number) + 1] * (abs(number) < 1e99))]


def spellings(number):
    """As Python, JavaScript, C and people write it."""
    decimal = Decimal(repr(number)).normalize() if isinstance(number, float) else Decimal(number)
    texts = [json.dumps(number), f"{decimal:f}", f"{float(number):.3e}", f"{float(number):.16E}"]
    texts += [f"{decimal:e}".replace("+", "")] if isinstance(number, float) else []
    return [
        text for text in texts if len(re.findall(r"\d", text)) <= 40 and not re.fullmatch(r"-0[.0]*([eE].*)?", text)
    ]


@seeds(8, fast=2)
def test_a_number_is_admitted_exactly_if_it_is_within_the_bounds(seed, monkeypatch):
    monkeypatch.setitem(matcher._LIMITS, "step_lexer_fuel", matcher._LIMITS["step_lexer_fuel"] // 4)  # a margin
    random = Random(seed)
    for _ in range(12):
        low, high = sorted(random_number(random) for _ in range(2))
        bounds = {
            random.choice(["minimum", "exclusiveMinimum"]): low,
            random.choice(["maximum", "exclusiveMaximum"]): high,
        }
        schema = random.choice([NUMBER, NUMBER, INTEGER]) | dict(random.sample([*bounds.items()], random.randint(1, 2)))
        oracle = Draft202012Validator(schema)
        numbers = [near for number in (low, high, 0, random_number(random)) for near in neighbours(number)]
        texts = [text for number in numbers for text in spellings(number)]
        texts = [text for text in texts if schema["type"] == "number" or isinstance(json.loads(text), int)]
        try:
            grammar = Grammar(schema)
        except RequestError:
            assert not any(oracle.is_valid(json.loads(text)) for text in texts), schema
            continue
        for text in texts:
            value = json.loads(text)
            # A decimal that is past a bound, and only rounds to within it, may be left out.
            if not oracle.is_valid(value) or Decimal(text) == Decimal(repr(value)):
                assert grammar.admits_text(text) == oracle.is_valid(value), (schema, text)
        for text in grammar.samples(random, 4, length=400):
            assert oracle.is_valid(json.loads(text)), (schema, text)


@pytest.mark.parametrize("step", [1, 2, 5, 7, 25, 60, 1000, 86400, 2**20, 10**30, 0.5, 0.25, 0.3, 0.01, 1e-8, 1e-30])
def test_multiples_are_admitted_and_nothing_else(step):
    random, exact = Random(0), Fraction(str(step))
    grammar = Grammar(NUMBER | {"multipleOf": step, "minimum": -400 * step})
    for times in [0, 1, -1, 10, 100, *random.sample(range(-399, 2000), 40)]:
        value = times * exact
        assert grammar.admits(int(value) if value.denominator == 1 else float(value)), times
        assert not grammar.admits(float(value + exact / 2)), times
    for text in grammar.samples(random, 30):
        assert Fraction(repr(json.loads(text))) % exact == 0, text


@pytest.mark.parametrize(
    ("schema", "admitted", "blocked"),
    [
        (NUMBER | {"exclusiveMinimum": 0}, ["5.97e24", "9.1e-31", "597E22", "5e-324"], ["0", "0e5", "1e-400", "-1e5"]),
        (NUMBER | {"minimum": 0, "maximum": 1}, ["2.5e-1", "1.0", "1e0", "0.05e1"], ["1.01", "11e-1", "1e1"]),
        (NUMBER | {"minimum": 1, "maximum": 5}, ["4.5", "1.5e0"], ["45e-1", "10.0e-1", "0.5e1", "1000e-3"]),
        (INTEGER | {"maximum": 2**63 - 1}, [str(2**63 - 1)], [str(2**63)]),
        (INTEGER | {"minimum": 10**400, "maximum": 3**900}, [str(10**400), str(3**900)], [str(3**900 + 1), "9" * 400]),
        (NUMBER | {"maximum": 2**63 - 1}, [str(2**63 - 1)], [f"{2**63 - 1}.0"]),
        (NUMBER | {"multipleOf": 0.01}, ["1.5e3", "12345678901234567.89"], ["1.999", "1.999e1", "1e999"]),
        (INTEGER | {"multipleOf": 86400, "minimum": 0}, ["0", "8640000000000"], ["86401", "-86400"]),
        (NUMBER, ["1e400", "-0.0", "1234567890e-3"], ["01", "1.", "1e"]),
        ({"enum": [2, 0.5, 1e23, 1e-7]}, ["2", "2.0", "0.50", "1e+23", "1e-07", "0.0000001"], ["20e-1", "2.5"]),
        ({"const": {"a": [2]}}, ['{"a":[2.0]}'], ['{"a":[2.5]}']),
        (INTEGER | {"enum": [2, 2**64 + 1]}, ["2", str(2**64 + 1)], ["2.0", str(2**64)]),
        (INTEGER, ["2"], ["2.0", "2e1"]),
    ],
)
def test_spellings(schema, admitted, blocked):
    grammar = Grammar(schema)
    assert list(filter(grammar.admits_text, admitted + blocked)) == admitted


@pytest.mark.parametrize(
    ("schema", "start", "digits"),
    [
        (INTEGER, "1", 40),
        (NUMBER, "-0.", 40),
        (NUMBER | {"minimum": 0, "maximum": 1}, "1.", 40),
        (INTEGER | {"minimum": 10**50}, "1", 52),
        (INTEGER | {"multipleOf": 5}, "1", 40),
        (INTEGER | {"multipleOf": 3}, "3", 19),
        ({}, "1", 40),
    ],
)
def test_a_number_that_runs_on_is_ended_and_said_to_be(schema, start, digits):
    position, steered = Grammar({"type": "array", "items": schema}).after(f"[{start}"), []
    for written in range(1, 100):  # noqa: B007
        if not (longer := position.read(b"0")):
            break
        position = longer
        steered += position.steered
    assert written == digits
    assert [(steering.cause, steering.pointer) for steering in steered] == [("digits", "/0")]
    assert position.can_end_after(b"]")


@pytest.mark.parametrize("bound", [2**63 - 1, 2**256 - 1])
def test_a_number_that_its_own_bound_ends_is_not_called_steered(bound):
    assert Grammar(INTEGER | {"maximum": bound}).first.read(str(bound).encode()).steered == ()


def test_a_mantissa_that_is_out_of_bounds_is_ended_sooner_and_said_to_be():
    grammar = Grammar(NUMBER | {"minimum": 0, "maximum": 1})
    assert grammar.after("8." + "5" * 18).steered == ()
    assert [steering.cause for steering in grammar.after("8." + "5" * 19).steered] == ["digits"]
    assert not grammar.after("8." + "5" * 20)
