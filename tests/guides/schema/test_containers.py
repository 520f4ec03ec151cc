"""Distinct items, keys in any order, and the spellings of strings."""

import json
from itertools import permutations, product
from random import Random

import pytest
from jsonschema import Draft202012Validator

from asyncspec.types.errors import RequestError
from tests.guides.schema.grammar import Grammar

INTEGER, STRING, BOOLEAN = {"type": "integer"}, {"type": "string"}, {"type": "boolean"}
FLAGS = {"type": "object", "properties": {"a": BOOLEAN, "b": {"const": 1}}}


def set_of(items, **keywords):
    return {"type": "array", "uniqueItems": True, "items": items, **keywords}


def agrees(schema, values, samples=8):
    """The guide admits just the valid ones among the values, and walks under it end in valid values."""
    oracle, grammar = Draft202012Validator(schema), Grammar(schema)
    assert grammar.prepared.notes == []
    assert list(filter(grammar.admits, values)) == list(filter(oracle.is_valid, values))
    texts = grammar.samples(Random(0), samples)
    assert texts
    for text in texts:
        assert oracle.is_valid(json.loads(text)), text


def arrays_of(items, longest=3):
    return [list(chosen) for size in range(longest + 1) for chosen in product(items, repeat=size)]


SETS = {
    "strings": (STRING, ["", "a", "ab", "é\n"]),
    "enum": ({"enum": ["mon", "monday", "tue", 1]}, ["mon", "monday", "tue", 1]),
    "booleans": (BOOLEAN, [True, False]),
    "range": (INTEGER | {"minimum": 9, "maximum": 11}, [9, 10, 11]),
    "numbers": ({"type": "number"}, [1, 1.0, 10, 0.1]),
    "pattern": (STRING | {"pattern": r"^x[ab]-\Z"}, ["xa-", "xb-"]),
    "objects": (FLAGS, [{}, {"a": True}, {"a": True, "b": 1}, {"b": 1, "a": True}]),
    "sets": (set_of(BOOLEAN), [[], [True], [True, False], [False, True], [True, True]]),
    "anything": ({}, [1, True, "1", [1], {"1": 1}]),
}


@pytest.mark.parametrize("least", [0, 2])
@pytest.mark.parametrize(("items", "values"), SETS.values(), ids=SETS)
def test_items_of_any_type_are_kept_distinct(items, values, least):
    agrees(set_of(items, minItems=least), arrays_of(values))


@pytest.mark.parametrize(
    ("name", "size"), [("enum", 4), ("booleans", 2), ("range", 3), ("pattern", 2), ("objects", 6), ("sets", 5)]
)
def test_a_set_can_use_up_its_values_and_is_refused_if_it_needs_more(name, size):
    for text in Grammar(set_of(SETS[name][0], minItems=size)).samples(Random(0), 5):
        assert len(json.loads(text)) == size
    with pytest.raises(RequestError, match="uniqueItems"):
        Grammar(set_of(SETS[name][0], minItems=size + 1))


@pytest.mark.parametrize(
    ("items", "alive", "dead"),
    [
        (SETS["enum"][0], '["tue","', "t"),
        (SETS["enum"][0], '["mon","mon', '"'),
        (BOOLEAN, "[true,false", ","),
        (SETS["range"][0], "[10,11,", "1"),
        (SETS["pattern"][0], '["xa-","x', "a"),
        (STRING, r'["é/","\u00e9\/', '"'),
        ({"type": "number"}, "[100,1e2", "]"),
        (FLAGS, '[{"a":true,"b":1},{"b":1,"a":', "t"),
    ],
)
def test_a_repeat_is_refused_at_its_first_byte_without_a_way_out(items, alive, dead):
    grammar = Grammar(set_of(items))
    assert grammar.after(alive) and not grammar.after(alive + dead)


@pytest.mark.parametrize(
    "schema",
    [
        {"anyOf": [set_of(INTEGER), {"type": "array", "items": INTEGER, "minItems": 3}]},
        set_of(INTEGER, prefixItems=[{"enum": [1, 2]}, {"enum": [1, 2, 3]}, {"const": 1}], minItems=3),
        set_of({"enum": [1, 2, 3]}, contains={"const": 3}),
        {"type": "array", "items": INTEGER, "contains": {"const": 3}, "minContains": 2, "maxContains": 3},
        {"type": "array", "items": INTEGER, "contains": {"const": 3}, "minContains": 0, "maxContains": 1},
    ],
)
def test_arrays_with_rules_that_interact(schema):
    agrees(schema, [*arrays_of([1, 2, 3], 4), [*range(4, 20), 3]])


def test_a_repeat_rules_out_the_branch_that_wants_a_set():
    branches = [(set_of(INTEGER), STRING), ({"type": "array"}, INTEGER)]
    schema = {
        "anyOf": [{"type": "object", "properties": {"a": a, "b": b}, "required": ["a", "b"]} for a, b in branches]
    }
    agrees(schema, [{"a": a, "b": b} for a in ([1, 2], [1, 1]) for b in ("", 0)])


@pytest.mark.parametrize(
    "sizes", [{}, {"minProperties": 3}, {"maxProperties": 3}, {"minProperties": 4, "maxProperties": 4}]
)
@pytest.mark.parametrize("free", [False, INTEGER])
@pytest.mark.parametrize("required", ["", "bd"])
def test_optional_keys_come_in_any_order_and_required_ones_in_theirs(required, free, sizes):
    properties = dict.fromkeys("abcd", INTEGER)
    schema = {"type": "object", "properties": properties, "required": list(required), "additionalProperties": free}
    orders = ["".join(keys) for size in range(6) for keys in permutations("abcdx", size)]
    in_order = [
        keys
        for keys in orders
        if not required or ("b" not in keys.partition("d")[2] and "d" not in keys.partition("x")[2])
    ]
    agrees(schema | sizes, [dict.fromkeys(keys, 0) for keys in in_order])
    assert Grammar(schema).admits({"d": 0, "b": 0}) == (not required)


@pytest.mark.parametrize(
    "rule",
    [
        {"dependentRequired": {"c": ["a", "b"]}},
        {"dependentRequired": {"c": ["a"]}, "maxProperties": 2},
        {"if": {"required": ["a"]}, "then": {"required": ["b", "c"]}},
        {"oneOf": [{"required": ["a", "b"]}, {"required": ["c"]}]},
    ],
)
def test_keys_that_are_required_only_sometimes_come_in_any_order(rule):
    schema = {"type": "object", "properties": dict.fromkeys("abc", INTEGER)} | rule
    agrees(schema, [dict.fromkeys(keys, 0) for size in range(4) for keys in permutations("abc", size)])


@pytest.mark.parametrize("size", [3, 63, 64, 200])
def test_no_key_repeats_however_many_are_optional(size):
    names = [f"k{number}" for number in range(size)]
    grammar = Grammar({"type": "object", "properties": dict.fromkeys(names, INTEGER)})
    everything = json.dumps(dict.fromkeys(Random(0).sample(names, size), 0))
    assert grammar.admits_text(everything)
    assert not grammar.after(everything[:-1] + ",")
    assert not any(grammar.after(f'{{"{name}":0,"{name}"') for name in names)


def test_a_free_key_may_repeat_where_either_copy_is_valid():
    assert Grammar({"type": "object"}).admits_text('{"a":1,"a":2}')
    assert not Grammar(set_of({"type": "object"})).after('[{"a":1,"a"')


def test_a_key_may_be_named_in_one_branch_and_free_in_another():
    schema = {
        "anyOf": [{"type": "object", "properties": {"a": INTEGER}}, {"type": "object", "additionalProperties": STRING}]
    }
    agrees(schema, [{"a": 1}, {"a": ""}, {"a": None}])


def test_a_map_keeps_the_keys_that_it_is_given():
    schema = {"type": "object", "additionalProperties": INTEGER, "minProperties": 2}
    agrees(schema, [{"apples": 3, "pears": 4}, {"apples": 3}, dict.fromkeys("abcdefg", 0)])
    assert not Grammar(schema).after(r'{"a":1,"\u0061"')
    few = {"type": "object", "propertyNames": {"pattern": r"^[ab]\Z"}}
    agrees(few | {"minProperties": 2}, [{"b": 1, "a": 1}, {"a": 1}])
    with pytest.raises(RequestError, match="minProperties"):
        Grammar(few | {"minProperties": 3})


def test_a_key_that_a_negation_asks_for_is_the_models_own():
    schema = {"type": "object", "allOf": [{"not": {"propertyNames": {"not": {"pattern": x}}}} for x in "ab"]}
    agrees(schema, [{"cab": 1}, {"ca": 1, "cb": 2, "c": 3}, {"ca": 1}, {}])


def test_strings_are_admitted_as_json_writers_spell_them():
    random = Random(0)
    for _ in range(25):
        text = "".join(random.choices('a/é🦊語"\\\n\x01\x7f< ', k=3))
        literal = "".join(f"\\u{{{ord(char):x}}}" for char in text)
        strings = [STRING, {"const": text}, {"enum": [text, "x"]}, STRING | {"minLength": 3, "maxLength": 3}]
        strings += [STRING | {"pattern": pattern} for pattern in (f"^{literal}$", r"^[^x]{3}$", "^[\\s\\S]*$")]
        cases = [(schema, text) for schema in strings] + [({"propertyNames": schema}, {text: 1}) for schema in strings]
        cases.append(({"properties": {text: INTEGER, "x": INTEGER}, "additionalProperties": STRING}, {text: 1}))
        schema, value = random.choice(cases)
        grammar = Grammar(schema)
        for written in json.dumps(value), json.dumps(value, ensure_ascii=False):
            assert grammar.admits_text(written) and grammar.admits_text(written.replace("/", r"\/")), (schema, written)


def test_a_listed_string_may_have_capital_escapes_unless_the_list_is_long():
    words = [f"é\\u{number}" for number in range(600)]
    assert Grammar({"enum": words[:3]}).admits_text(r'"\u00E9\\u1"')
    assert not Grammar({"enum": words}).admits_text(r'"\u00e9\\u1"')
    assert Grammar({"enum": words}).admits(words[1])


def test_an_escape_counts_as_the_character_that_it_stands_for():
    grammar = Grammar(STRING | {"pattern": r"^[\u00e0-\u0101\u{1f3ff}-\u{1f401}]$"})
    codes = [*range(0xD0, 0x110), *range(0x1F3F0, 0x1F410)]
    inside = [*range(0xE0, 0x102), *range(0x1F3FF, 0x1F402)]
    assert [code for code in codes if grammar.admits_text(json.dumps(chr(code)))] == inside
    assert not Grammar(STRING).admits_text(r'"\ud83e"')
    assert not Grammar({"properties": {"é/": INTEGER}, "additionalProperties": STRING}).after(r'{"\u00E9\u002f":"')


@pytest.mark.parametrize("schema", [STRING, {"enum": ["a"]}, {"allOf": [{"$ref": "#/$defs/text"}]}])
def test_openapi_nullable_adds_null(schema):
    for nullable in True, False:
        root = {"properties": {"fax": schema | {"nullable": nullable}}, "$defs": {"text": STRING}}
        grammar = Grammar(root)
        assert [grammar.admits({"fax": fax}) for fax in ("a", None, 1)] == [True, nullable, False]
