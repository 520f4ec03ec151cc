"""The final check takes a reply of any depth, in steps that are linear in its length."""

import json
import random

import jsonschema
import pytest

from asyncspec.chat.parser import ReplyParser
from asyncspec.guides.compiler.decoder import _decode_deep
from asyncspec.guides.schema import Validator, validator
from asyncspec.types.constraint import Constraint, Tool, ToolCalls
from asyncspec.types.errors import GuideError
from asyncspec.types.format import json_calls
from tests.guides.marks import slow_with_sentencepiece
from tests.guides.writer import passes_check

SELF = {"$ref": "#"}
NULL = {"type": "null"}
NODE = {"type": "object", "properties": {"a": SELF}}
RECURSIVE = [
    {"anyOf": [NULL, NODE]},
    {"oneOf": [NULL, *(NODE | {"required": [key]} for key in "bca")]},
    {"type": ["object", "null"], "allOf": [{"properties": {"a": SELF}}], "unevaluatedProperties": False},
    {"if": {"type": "object"}, "then": NODE, "else": {"not": {"not": NULL}}},
    {"$dynamicAnchor": "n", "type": ["object", "null"], "additionalProperties": {"$dynamicRef": "#n"}},
    {"$id": "urn:x", "anyOf": [NULL, {"$id": "urn:y", "type": "object", "properties": {"a": {"$ref": "urn:x"}}}]},
]


def nested(depth, value):
    for _ in range(depth):
        value = {"a": value}
    return value


@pytest.mark.parametrize("schema", RECURSIVE)
def test_a_deep_value_is_checked_to_the_bottom_in_linear_steps(schema, monkeypatch):
    steps = []
    monkeypatch.setattr(validator._Check, "spend", lambda *_: steps.append(1))
    counts = []
    for depth in 150, 1500:
        steps.clear()
        Validator(schema).check(nested(depth, None))
        counts.append(len(steps))
    assert counts[1] < 11 * counts[0]
    with pytest.raises(GuideError, match="breaks its schema"):
        Validator(schema).check(nested(1500, 1))


@pytest.mark.parametrize("schema", [*RECURSIVE, {"items": SELF, "uniqueItems": True}, {"contains": {"not": SELF}}])
def test_shallow_values_fare_as_with_the_plain_library(schema):
    choose = random.Random(0)

    def value(depth):
        kind = choose.randrange(4) if depth else 0
        if kind == 0:
            return choose.choice([None, None, None, 1, 1.0, True, "1"])
        if kind == 1:
            return [value(depth - 1) for _ in range(choose.randrange(3))]
        return {choose.choice("aaab"): value(depth - 1) for _ in range(choose.randrange(3))}

    ours, theirs = Validator(schema), jsonschema.Draft202012Validator(schema)
    for sample in (value(4) for _ in range(200)):
        assert passes_check(ours, sample) == theirs.is_valid(sample)


def test_deep_items_are_compared():
    unique = Validator({"uniqueItems": True})
    unique.check([nested(3000, 1), nested(3000, True)])
    assert not passes_check(unique, [nested(3000, 1), nested(3000, 1.0)])


def test_a_long_value_needs_no_steps_but_those_that_it_earns(monkeypatch):
    monkeypatch.setattr(validator, "BASE_STEPS", 0)
    branches = [{"properties": {"a": {"items": {"const": n}}}} for n in range(256)]
    Validator({"items": {"anyOf": branches}}).check([{"a": [255]} for _ in range(5)])


def test_the_deep_decoder_agrees_with_python():
    choose = random.Random(0)
    for _ in range(3000):
        text = list('{"a" : [1, {}, [ ], "]"], "": {"b":null ,"b":[[-2.5]]} } ')
        for _ in range(choose.randrange(3)):
            text[choose.randrange(len(text))] = choose.choice(["", *'[]{},:" 1'])
        text = "".join(text)
        try:
            expected = json.JSONDecoder().raw_decode(text)
        except ValueError:
            with pytest.raises(json.JSONDecodeError):
                _decode_deep(text)
        else:
            assert _decode_deep(text) == expected


@slow_with_sentencepiece
async def test_a_deep_reply_passes_as_a_value_and_as_a_call(writer):
    deep = '{"a":' * 30_000 + "{}" + "}" * 30_000
    (await writer.compile(json_object=True)).check(deep)
    calls = ToolCalls([Tool("f", NODE)], [json_calls("<c>", "</c>")], required=True)
    reply = f'<c>{{"name": "f", "arguments": {deep}}}</c>'
    (await writer.compile(calls=calls)).check(reply)
    parser = ReplyParser(Constraint(calls=calls))
    parser.feed(reply, final=True)
    assert parser.calls[0].function.arguments == parser.calls[0].function.decoded_arguments() == deep
