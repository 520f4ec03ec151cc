"""Arguments satisfy their schema however a format spells them."""

import ast
import json

import jsonschema
import pytest

from asyncspec.chat.formats.known import BY_NAME
from asyncspec.chat.formats.writing import written
from asyncspec.chat.parser import ReplyParser
from asyncspec.types.constraint import Constraint, Tool, ToolCalls
from asyncspec.types.errors import RequestError
from tests.guides.writer import passes_check

NAMES = ["qwen3_coder", "glm47", "deepseek_v32", "lfm2", "gemma4"]
each_syntax = pytest.mark.parametrize("name", NAMES)
SET = {"type": "array", "items": {"enum": ["a", "ab", True, None]}, "uniqueItems": True, "minItems": 3}
# A parameter's schema, values that it admits, and values that it does not.
CASES = {
    "text": ({"type": "string"}, ["", "12", "null", " a\n", "[x] <y> </z", 'it\'s "\\n" 🦊'], []),
    "pattern": ({"type": "string", "pattern": "^[a'\"]+<$", "maxLength": 4}, ["a'\"<"], ["aaaa<", "b<", "a"]),
    "long text": ({"type": "string", "minLength": 2, "maxLength": 5000}, ["<a", "12", "a </ b\n" * 9], ["a", "<", ""]),
    "bounded text": ({"type": "string", "minLength": 1, "maxLength": 40}, ["a", "é" * 40], ["", "a" * 41]),
    "long or null": ({"type": ["string", "null", "integer"], "maxLength": 5000}, [None, 3, "3 <a"], []),
    "long pattern": ({"type": "string", "pattern": r"\S", "maxLength": 2000}, ["a b"], ["  "]),
    "inner pattern": ({"type": "string", "pattern": "data:x;"}, ["a data:x; b"], ["data:x"]),
    "listed": ({"enum": ["on", "o'n", 7, False]}, ["on", "o'n", 7, False], ["off", 8, True]),
    "number": ({"type": "number", "minimum": 10, "maximum": 20}, [10, 19.5], [9, 200]),
    "nullable": ({"anyOf": [{"$ref": "#/$defs/Short"}, {"type": "null"}]}, [None, "nul", "12"], ["long"]),
    "text or number": ({"type": ["string", "integer"], "minimum": 10}, [12, "1.5", "12a"], [9]),
    "anything": ({}, [1.5, "a", [1, {"k": None}], {"a b": ["c"]}, True], []),
    "set": (SET, [["ab", "a", None], [True, "a", "ab", None]], [["a", None, "a"], [True, None, True], ["a"]]),
    "set of texts": (SET | {"items": {"type": "string"}, "minItems": 2}, [["a", "ab"]], [["a'", "a'"]]),
    "object": (
        {"type": "object", "properties": {"z": {"type": "integer"}, "a": {"const": "x"}}, "required": ["z"]},
        [{"z": 1}, {"a": "x", "z": 1}],
        [{}, {"z": "1"}, {"z": 1, "a": "y"}],
    ),
}


def holding(schema):
    properties = {"v": schema, "w": {"type": "boolean"}}
    short = {"type": "string", "maxLength": 3}
    return {"type": "object", "properties": properties, "required": ["v"], "$defs": {"Short": short}}


def offering(name, schema):
    return ToolCalls([Tool("f", schema), Tool("f2", {"type": "object"})], BY_NAME[name].formats, True)


def parsed(calls, text):
    parser = ReplyParser(Constraint(calls=calls))
    parser.feed(text, final=True)
    return [(call.function.name, json.loads(call.function.arguments)) for call in parser.calls]


@each_syntax
@pytest.mark.parametrize("case", CASES)
async def test_valid_values_come_back_as_they_were_and_others_are_kept_out(writer, name, case):
    schema, valid, invalid = CASES[case]
    calls = offering(name, holding(schema))
    compiled = await writer.compile(calls=calls)
    for value in valid:
        made = [("f", {"v": value, "w": True}), ("f2", {"free": "text", "n": 1})]
        text = written(calls.formats[0], made)
        assert writer.accepts(compiled, text), value
        assert json.dumps(parsed(calls, text), sort_keys=True) == json.dumps(made, sort_keys=True)
    for arguments in [*({"v": value} for value in invalid), {}, {"v": valid[0], "w": 1}]:
        text = written(calls.formats[0], [("f", arguments)])
        assert not writer.accepts(compiled, text), arguments
        assert not passes_check(compiled, text)


@each_syntax
@pytest.mark.parametrize("case", CASES)
async def test_random_calls_finish_within_their_budget_and_are_valid(writer, name, case):
    schema = holding(CASES[case][0])
    calls = ToolCalls([Tool("f", schema)], BY_NAME[name].formats, required=True, parallel=False)
    compiled = await writer.compile(calls=calls, finish_within_budget=True)
    shortest = len(written(calls.formats[0], [("f", {"v": CASES[case][1][0]})]).encode())
    for seed in range(2):
        reply = writer.write(compiled, budget=shortest + 30, seed=seed)
        assert reply.ended
        [(_, arguments)] = parsed(calls, reply.text)
        jsonschema.validate(arguments, schema)


async def test_python_calls_mean_what_python_takes_them_for(writer):
    calls = offering("pythonic", holding({}))
    text = """[f(v={'k': [None, True, 'it\\'s "so"\\n', -1e3], "é": "\\u00e9"}, w=False), f2()]"""
    assert writer.accepts(await writer.compile(calls=calls), text)
    expected = [
        (call.func.id, {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords})
        for call in ast.parse(text, mode="eval").body.elts
    ]
    assert parsed(calls, text) == expected


async def test_a_raw_string_ends_at_its_closing_tag_with_or_without_the_line_break(writer):
    calls = offering("qwen3_coder", holding({"type": "string"}))
    compiled, start = await writer.compile(calls=calls), "<tool_call>\n<function=f>\n<parameter=v>\n"
    for value in "a\n</parameter>", "a</parameter>":
        text = f"{start}{value}\n</function>\n</tool_call>"
        assert writer.accepts(compiled, text)
        assert parsed(calls, text) == [("f", {"v": "a"})]
        assert not writer.follow(compiled, start, value, " more")


@each_syntax
async def test_a_refused_repeat_is_reported_with_its_place_in_the_arguments(writer, name):
    schema = holding(SET | {"items": {"type": "integer", "minimum": 1, "maximum": 3}})
    calls = ToolCalls([Tool("f", schema)], BY_NAME[name].formats, required=True, parallel=False)
    reply = writer.write(await writer.compile(calls=calls), budget=900, bias={writer.token("1"): 100})
    assert sorted(parsed(calls, reply.text)[0][1]["v"]) == [1, 2, 3]
    assert {(steering.cause, steering.pointer[:2], steering.call) for steering in reply.steered} == {
        ("repeat", "/v", 0)
    }


@pytest.mark.parametrize(
    ("name", "schema", "cause"),
    [
        ("lfm2", {"properties": {"a=b": {}}}, "The parameter 'a=b' cannot be written"),
        ("glm47", {"properties": {"a": {"const": "</arg_value>"}}}, "No value of the parameter 'a'"),
        ("gemma4", {"properties": {"a": {"const": '<|"|>'}}}, "cannot be written"),
    ],
)
async def test_what_a_format_cannot_spell_is_refused_by_name(writer, name, schema, cause):
    with pytest.raises(RequestError, match=f"Tool f: .*{cause}"):
        await writer.compile(calls=offering(name, schema | {"type": "object"}))
