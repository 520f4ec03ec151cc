"""Random schemas, with the stock jsonschema library as the oracle."""

import json
from random import Random

import pytest
from jsonschema import Draft202012Validator

from asyncspec.guides.schema import Validator
from asyncspec.types.errors import GuideError, RequestError
from tests.guides.schema.grammar import Grammar

KEYS = ["a", "b", "ab"]
SCALARS = [None, True, False, 0, 1, 2, -3, 6, 0.5, 2.5, "", "a", "b", "ab", "ba1"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
PATTERNS = [r"^a", r"b\Z", r"a|1", r"^[ab]\Z", r"^[ab]*\Z", r"^(?!a)", r"^(?=[^b]*b)[a-c1]{2}"]


def random_value(random, depth=2):
    kind = random.choice(["scalar", "array", "object"]) if depth else "scalar"
    if kind == "array":
        return [random_value(random, depth - 1) for _ in range(random.randrange(4))]
    if kind == "object":
        return {key: random_value(random, depth - 1) for key in random.sample(KEYS, random.randrange(4))}
    return random.choice(SCALARS)


def random_schema(random, depth=3, *, inside=False):
    def child():
        return random_schema(random, depth - 1, inside=True)

    def part():
        return random_schema(random, depth - 1, inside=inside)

    def some(items):
        return random.sample(items, random.randint(1, 2))

    size = random.randrange(3)
    plain = [
        lambda: {"type": some(TYPES)},
        lambda: {"type": random.choice(TYPES)},
        lambda: {"enum": [random_value(random, 1) for _ in range(4)]},
        lambda: {random.choice(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]): size / 2},
        lambda: {"multipleOf": random.choice([0.5, 2, 3])},
        lambda: {random.choice(["min", "max"]) + random.choice(["Length", "Items", "Properties"]): size},
        lambda: {"pattern": random.choice(PATTERNS)},
        lambda: {"required": some(KEYS)},
        lambda: {"uniqueItems": True},
        lambda: {"dependentRequired": {random.choice(KEYS): some(KEYS)}},
        lambda: {"$ref": "#"} if inside else {},
    ]
    nested = [
        lambda: {"properties": {key: child() for key in some(KEYS)}},
        lambda: {"patternProperties": {pattern: child() for pattern in some(PATTERNS)}},
        lambda: {random.choice(["additionalProperties", "propertyNames", "unevaluatedProperties"]): child()},
        lambda: {random.choice(["items", "contains", "unevaluatedItems"]): child()},
        lambda: {"contains": child(), "minContains": size, "maxContains": size + 1},
        lambda: {"prefixItems": [child(), child()]},
        lambda: {random.choice(["allOf", "anyOf"]): [part(), part()]},
        lambda: {"oneOf": [part() for _ in range(random.randint(2, 3))]},
        lambda: {"not": part()},
        lambda: {"if": part(), "then": part(), "else": part()},
        lambda: {"dependentSchemas": {random.choice(KEYS): part()}},
    ]
    if depth < 3 and random.random() < 0.1:
        return random.random() < 0.5
    makers = random.sample(plain + nested * 2 if depth else plain, random.randint(1, max(depth, 1)))
    return {keyword: value for make in makers for keyword, value in make().items()}


def finite(text):
    """The oracle cannot divide 1e999."""
    return max(-1e300, min(float(text), 1e300))


def passes(validator, value):
    try:
        validator.check(value)
    except GuideError:
        return False
    return True


def check_random_schema(seed):
    """How many of some random values are valid, and how many of those the grammar admits."""
    random = Random(seed)
    schema = random_schema(random)
    oracle, validator = Draft202012Validator(schema), Validator(schema)
    values = [random_value(random) for _ in range(30)]
    valid = [value for value in values if oracle.is_valid(value)]
    assert [value for value in values if passes(validator, value)] == valid, schema
    try:
        grammar = Grammar(schema)
    except RequestError:
        return len(valid), 0
    admitted = [value for value in values if grammar.admits(value)]
    for value in admitted + [json.loads(text, parse_float=finite) for text in grammar.samples(random, 6, length=60)]:
        assert oracle.is_valid(value), (schema, value)
    return len(valid), len(admitted)


@pytest.mark.parametrize("first_seed", [0, 100])
def test_every_value_of_a_prepared_schema_is_valid_and_most_valid_ones_remain(first_seed):
    valid, admitted = map(sum, zip(*map(check_random_schema, range(first_seed, first_seed + 50)), strict=True))
    assert admitted > 0.7 * valid
