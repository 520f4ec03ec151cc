import json
from datetime import date
from decimal import Decimal
from random import Random
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from asyncspec.guides.schema import Validator, prepare
from asyncspec.types.errors import GuideError, RequestError
from tests.guides.schema.grammar import Grammar
from tests.guides.schemas import record

DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
INTEGER, STRING = {"type": "integer"}, {"type": "string"}
AB = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}}
TREE = {"type": "object", "properties": {"next": {"$ref": "#"}}}
UNIQUE = {"type": "array", "uniqueItems": True}


# name: the schema, values that it admits, values that it blocks
EXACT = {
    "not enum": (STRING | {"not": {"enum": ["no", "not"]}}, ["", "n", "note"], ["no", "not"]),
    "not pattern": (STRING | {"not": {"pattern": "x"}}, ["", 'a"b'], ["axb"]),
    "not number": (INTEGER | {"not": {"const": 3}}, [2, 4, -100], [3]),
    "not required": (AB | {"not": {"required": ["a", "b"]}}, [{}, {"a": 1}, {"b": 1}], [{"a": 1, "b": 1}]),
    "oneOf overlap": ({"oneOf": [INTEGER | {"minimum": 0}, INTEGER | {"maximum": 5}]}, [-1, 6], [0, 5]),
    "oneOf required": (
        AB | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    "oneOf keys": ({"oneOf": [record(a=INTEGER), record(b=INTEGER)]}, [{"a": 1}], [{"a": 1, "b": 1}]),
    "allOf": ({"allOf": [record(a=INTEGER), record(b=STRING)]}, [{"a": 1, "b": ""}], [{"a": 1}, {"a": 1, "b": 1}]),
    "dependencies": (AB | {"dependencies": {"a": ["b"]}}, [{"b": 1}, {"a": 1, "b": 1}], [{"a": 1}]),
    "dependentSchemas": (AB | {"dependentSchemas": {"a": record(b={"const": 2})}}, [{"b": 1}], [{"a": 1, "b": 1}]),
    "if": (
        AB | {"if": record(a={"const": 1}), "then": {"required": ["b"]}, "else": {"properties": {"b": False}}},
        [{"a": 1, "b": 2}, {"a": 2}],
        [{"a": 1}, {"a": 2, "b": 2}],
    ),
    "uniqueItems": (UNIQUE | {"items": {"enum": [1, 2, 3]}}, [[], [3, 1], [2, 3, 1]], [[1, 1], [1, 2, 1]]),
    "contains": ({"type": "array", "maxItems": 3, "contains": STRING, "maxContains": 1}, [[1, ""]], [[1], ["", ""]]),
    "propertyNames": ({"type": "object", "propertyNames": {"pattern": "^x", "maxLength": 2}}, [{"xy": 1}], [{"y": 1}]),
    "listed names": ({"type": "object", "propertyNames": {"enum": ["a", "b"]}}, [{"a": 1, "b": 1}], [{"c": 1}]),
    "overlapping patterns": (
        {"type": "object", "patternProperties": {"a": INTEGER, "b": {"minimum": 2}}, "additionalProperties": STRING},
        [{"ab": 2, "a": 1, "c": ""}],
        [{"ab": 1}, {"c": 1}],
    ),
    "counted": (AB | {"minProperties": 1, "maxProperties": 1}, [{"a": 1}, {"b": 1}], [{}, {"a": 1, "b": 1}]),
    "unevaluated": (
        {"anyOf": [record(a=INTEGER), record(b=INTEGER)], "unevaluatedProperties": False},
        [{"a": 1}, {"a": 1, "b": 1}],
        [{"a": 1, "b": ""}],
    ),
    "lookaheads": (STRING | {"pattern": r"^(?=.*\d)(?=.*[A-Z])(?!.*  ).{4,}$"}, ["ab1C"], ["abcD", "A1  "]),
    "annotations": (STRING | {"format": "colour", "title": 1, "default": [], "x-guidance": 1}, ["any"], [1]),
    "nulls": (AB | {"required": None, "enum": None, "additionalProperties": None}, [{"a": 1}], [{"c": 1}]),
    "recursion": (TREE, [{"next": {"next": {"next": {"next": {"next": {}}}}}}], [{"next": 1}]),
    "recursion with siblings": (
        {"type": "object", "properties": {"next": {"$ref": "#", "required": ["n"]}, "n": INTEGER}},
        [{"next": {"next": {"n": 1}, "n": 2}}],
        [{"next": {}}],
    ),
    "ids and anchors": (
        {"$id": "urn:a", "$defs": {"x": {"$id": "urn:b", "$defs": {"y": INTEGER | {"$anchor": "y"}}}}}
        | {"$ref": "urn:b#y"},
        [1],
        [""],
    ),
    "draft 4 bounds": (DRAFT_4 | INTEGER | {"minimum": 1, "exclusiveMinimum": True}, [2], [1]),
    "draft 7 ref": (DRAFT_7 | {"$ref": "#/definitions/a", "minimum": 5, "definitions": {"a": INTEGER}}, [1], [""]),
    "old tuples": ({"type": "array", "items": [INTEGER], "additionalItems": STRING}, [[1, ""]], [[1, 1]]),
    "non-ASCII keys": (record(**{"語": INTEGER, "é/~": STRING}), [{"語": 1, "é/~": "🦊"}], [{"語": 1}]),
    "undeclared keys": (AB | {"required": ["c"]}, [{"a": 1, "c": [None]}], [{"c": 1, "d": 1}]),
    "asked-for extras": (AB | {"additionalProperties": STRING}, [{"a": 1, "ab": ""}], [{"a": ""}, {"c": 1}]),
    "open object": ({"type": "object", "properties": {}}, [{"any": 1}], [[]]),
    "forgotten type": ({"properties": {"a": INTEGER}}, [{"a": 1}], ["text"]),
    "open bounds": ({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 0.25}, [0.2, 0.249], [0, 0.25]),
    "decimal step": ({"type": "number", "multipleOf": 0.25}, [0.5, 0.75, -2], [0.3]),
    "64 bits": (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, [2**62], [2**63]),
    "huge bounds": ({"type": "number", "minimum": -1.7e308, "maximum": float("inf")}, [-1.5, 10**15], [""]),
    "true is not 1": ({"enum": [1, True, [0], [False]], "not": {"enum": [1.0, [0]]}}, [True, [False]], [1, [0]]),
}


@pytest.mark.parametrize(("schema", "admitted", "blocked"), EXACT.values(), ids=EXACT)
def test_keywords_are_rewritten_without_a_note(schema, admitted, blocked):
    grammar, validator = Grammar(schema), Validator(schema)
    assert grammar.prepared.notes == []
    assert [value for value in admitted + blocked if grammar.admits(value)] == admitted
    for value in admitted + [json.loads(text) for text in grammar.samples(Random(0), 3, length=60)]:
        validator.check(value)


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (AB | {"additionalProperties": True}, r'{"a":1,"\u0061":null}'),
        (AB | {"additionalProperties": STRING}, '{"a":1,"a":""}'),
        ({"type": "object", "minProperties": 2}, '{"x":1,"x":1}'),
        (STRING | {"pattern": '^[^"]*$'}, r'"\""'),
        (STRING | {"pattern": r"^[^\\]*$"}, r'"\\"'),
        ({"type": "number", "exclusiveMaximum": 1}, "0.99999999999999999999"),
        ({"type": "number", "multipleOf": 0.03}, "30000000000000000000.03"),
        ({"enum": [1, 2**53 + 1]}, str(2**53)),
    ],
)
def test_no_spelling_slips_an_invalid_value_through(schema, text):
    assert not Grammar(schema).admits_text(text)


def test_no_comma_is_offered_when_the_named_keys_use_up_a_pattern():
    grammar = Grammar(AB | {"patternProperties": {"^[ab]$": True}})
    assert grammar.after('{"b":1,"a":1') and not grammar.after('{"b":1,"a":1,')


def test_random_ranges_hold_only_their_numbers():
    random = Random(0)
    for _ in range(60):
        low, high = sorted(round(random.uniform(-3, 12), random.randrange(3)) for _ in range(2))
        schema = {"type": "number", random.choice(["minimum", "exclusiveMinimum"]): low}
        schema |= {random.choice(["maximum", "exclusiveMaximum"]): high + 1}
        schema |= random.choice([{}, {"multipleOf": 0.05}, {"multipleOf": 0.3}])
        grammar, validator = Grammar(schema), Validator(schema)
        for text in grammar.samples(random, 3, length=30):
            validator.check(json.loads(text))
        step = Decimal(str(schema.get("multipleOf", 0.1)))
        inside = [float(step * times) for times in range(-60, 300) if low + 1e-9 < step * times < high + 1 - 1e-9]
        assert [value for value in inside if not grammar.admits(int(value) if value % 1 == 0 else value)] == [], schema


class Cat(BaseModel):
    kind: Literal["cat"]
    born: date
    kittens: list["Cat"] = []


class Dog(BaseModel):
    kind: Literal["dog"]
    weight: Annotated[float, Field(gt=0, lt=100)] | None = None


class Owner(BaseModel):
    name: Annotated[str, Field(pattern=r"^\w+$", max_length=8)]
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    place: tuple[int, bool]


def test_pydantic_reads_whatever_its_schema_admits():
    grammar = Grammar(Owner.model_json_schema())
    assert grammar.admits({"name": "Ada", "pet": {"kind": "dog", "weight": 9.5}, "place": [1, True]})
    samples = grammar.samples(Random(0), 10, length=400)
    assert {type(Owner.model_validate_json(text).pet) for text in samples} == {Cat, Dog}


def test_properties_keep_their_order_through_references():
    schema = {"allOf": [{"$ref": "#/$defs/base"}], **record(c=INTEGER, a=INTEGER), "$defs": {"base": record(z=STRING)}}
    assert Grammar(schema).admits({"z": "", "c": 1, "a": 1})


def test_wide_unions_are_served_whole():
    codes = {"oneOf": [{"const": f"c{number}", "title": "A code"} for number in range(500)]}
    assert all(map(Grammar(codes).admits, (f"c{number}" for number in range(500))))
    events = {"oneOf": [record(kind={"const": number}, size=INTEGER) for number in range(200)]}
    assert all(map(Grammar(events).admits, ({"kind": number, "size": 1} for number in range(200))))


def test_narrowing_is_noted_and_relaxing_replaces_it():
    schema = record(tags={"type": "array", "items": INTEGER, "minItems": 2, "contains": {"const": 0}})
    narrowed, relaxed = Grammar(schema), Grammar(schema, relax=True)
    assert narrowed.admits({"tags": [1, 0]}) and not narrowed.admits({"tags": [1] * 5 + [0]})
    assert relaxed.admits({"tags": [1, 1]}) and not relaxed.admits({"tags": ["", ""]})
    place = '"contains" at #/properties/tags/contains'
    assert narrowed.prepared.notes == [f"{place} is met within the first 5 items."]
    assert relaxed.prepared.notes == [f"{place} cannot be written as a grammar, so it is not enforced."]
    Validator(schema, relaxed.prepared.relaxed).check({"tags": [1, 1]})
    with pytest.raises(GuideError, match="tags"):
        Validator(schema, relaxed.prepared.relaxed).check({"tags": [1]})


def test_a_schema_left_in_its_wrapper_gets_a_note():
    wrapped = Grammar({"name": "pair", "strict": True, "schema": AB})
    assert wrapped.admits([1])
    [note] = wrapped.prepared.notes
    assert note.startswith('"schema" at #/schema is not a keyword')
    assert prepare(AB | {"schema": "v1"}).notes == prepare(record(schema=AB)).notes == []


def test_a_reference_still_leads_through_a_relaxed_keyword():
    schema = record(a={"oneOf": [STRING, STRING]}, b={"$ref": "#/properties/a/oneOf/0"})
    validator = Validator(schema, prepare(schema, relax=True).relaxed)
    validator.check({"a": 1, "b": ""})
    with pytest.raises(GuideError, match="breaks"):
        validator.check({"a": 1, "b": 1})


@pytest.mark.parametrize(
    ("child", "keyword"),
    [
        (UNIQUE | {"items": {"type": "boolean"}, "minItems": 3}, "uniqueItems"),
        (STRING | {"pattern": r"(a)\1"}, "pattern"),
        (STRING | {"pattern": "(a"}, "pattern"),
        ({"$ref": "other.json"}, "$ref"),
        ({"$ref": "#/missing"}, "$ref"),
        ({"type": "text"}, "type"),
        (STRING | {"minLength": "3"}, "minLength"),
        ({"type": "object", "properties": {"a": 5}}, "properties"),
        (INTEGER | {"minimum": 5, "maximum": 4}, "minimum"),
        (INTEGER | {"multipleOf": 0}, "multipleOf"),
        ({"oneOf": [STRING, STRING]}, "oneOf"),
        ({"enum": []}, "enum"),
    ],
)
def test_a_refusal_names_the_keyword_and_its_pointer_and_relaxing_serves_the_rest(child, keyword):
    schema = record(**{"a/b": {"$ref": "#/$defs/x~1y"}}) | {"$defs": {"x/y": child}}
    place = f'"{keyword}" at #/$defs/x~1y/{keyword} '
    with pytest.raises(RequestError) as refusal:
        prepare(schema)
    assert str(refusal.value).startswith(place)
    relaxed = Grammar(schema, relax=True)
    assert [note[: len(place)] for note in relaxed.prepared.notes] == [place]
    assert not relaxed.admits({})


def nested(depth, wrap, schema=INTEGER):
    for level in range(depth):
        schema = wrap(schema, level)
    return schema


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (False, "No value satisfies"),
        (TREE | {"required": ["next"]}, "no reply is possible"),
        ({"$ref": "#"}, "leads back to itself"),
        (nested(150, lambda inner, _: record(a=inner)), "more than 100 levels"),
        ({"description": "x" * 1_000_000}, "the limit is"),
        ({"$schema": "http://json-schema.org/draft-03/schema#"}, "draft 3"),
        ({"const": "\ud800"}, "cannot be written as JSON"),
        ([], "object or a boolean"),
    ],
)
def test_what_cannot_be_served_is_refused_with_its_cause(schema, cause):
    with pytest.raises(RequestError, match=cause):
        prepare(schema)


def test_sixteen_nested_one_ofs_are_served():
    schema = nested(16, lambda inner, level: {"oneOf": [inner, INTEGER | {"minimum": level}]})
    grammar = Grammar(schema)
    assert [number for number in range(-1, 17) if grammar.admits(number)] == [-1, *range(1, 17, 2), 16]


def test_preparation_stops_at_the_work_limit(monkeypatch):
    monkeypatch.setattr("asyncspec.guides.schema.work_limit.MAX_STEPS", 20_000)
    schema = nested(16, lambda inner, level: {"oneOf": [inner, record(**{f"k{level}": INTEGER})]}, record(a=STRING))
    with pytest.raises(RequestError, match=r'"oneOf" at #/oneOf takes more than \d+ steps'):
        prepare(schema)
    assert "steps" in prepare(schema, relax=True).notes[0]
