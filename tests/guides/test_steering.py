"""A reply says where its guide steered it, and says nothing where it did not."""

import json

import pytest

from asyncspec.types.constraint import Tool, ToolCalls
from asyncspec.types.format import json_calls
from asyncspec.types.guide import Steering
from tests.guides.marks import slow_with_sentencepiece
from tests.guides.schemas import record

pytestmark = slow_with_sentencepiece

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
SET = {"type": "array", "uniqueItems": True}
CALL = [json_calls("<call>", "</call>")]


def steered(writer, compiled, text):
    guide, found = compiled.start(10_000), []
    for char in text:
        guide = guide.after(writer.token(char))
        found += (guide.retry or guide).steered
    return found


@pytest.mark.parametrize("finish_within_budget", [False, True])
@pytest.mark.parametrize("backend", ["llguidance", "outlines"])
async def test_each_cause_has_the_pointer_of_its_value(writer, backend, finish_within_budget):
    narrowed = INTEGER | {"not": {"multipleOf": 2}}
    properties = {"n": INTEGER, "tags": SET | {"items": STRING}, "list": {"type": "array", "items": narrowed}}
    schema = {"type": "object", "properties": properties}
    compiled = await writer.compile(json=schema, backend=backend, finish_within_budget=finish_within_budget)
    assert compiled.report.backend == backend
    assert steered(writer, compiled, '{"tags":["a","ab"],"n":' + "1" * 39 + ',"list":[]}') == []
    assert steered(writer, compiled, '{"n":-' + "1" * 40) == [Steering("digits", "/n")]
    assert steered(writer, compiled, '{"tags":["a","a"') == [Steering("repeat", "/tags/1")]
    assert steered(writer, compiled, '{"list":[1,3') == [Steering("narrowing", f"/list/{at}") for at in (0, 1)]


async def test_a_member_that_is_not_offered_is_noted_at_its_object(writer):
    inner = {"type": "object", "properties": {"twice": STRING | {"pattern": r"(a)\1"}}}
    compiled = await writer.compile(json=record(inner=inner))
    assert steered(writer, compiled, '{"inner":{}}') == [Steering("narrowing", "/inner")]


@pytest.mark.parametrize("required", [False, True])
async def test_a_pointer_into_arguments_names_its_call(writer, required):
    tool = Tool("f", record(tags=SET | {"items": INTEGER}))
    compiled = await writer.compile(
        calls=ToolCalls([tool], CALL, required=required), json=None if required else INTEGER
    )
    start = '<call>{"name": "f", "arguments": {"tags":[1,'
    assert steered(writer, compiled, f"{start}2]}}}}</call>{start}1]") == [Steering("repeat", "/tags/1", call=1)]


async def test_the_budget_names_the_value_that_it_cut_and_those_that_it_wrote(writer):
    schema = record(first=INTEGER | {"maximum": 9, "minimum": 0}, story=STRING, rest=record(n=INTEGER))
    compiled = await writer.compile(json=schema, finish_within_budget=True, whitespace_pattern="")
    reply = writer.write(compiled, budget=70, bias={writer.token("x"): 100})
    assert reply.steered == [Steering("budget", pointer) for pointer in ("/story", "/rest", "/rest/n")]


@pytest.mark.parametrize("items", [STRING, INTEGER, record(a={"type": "boolean"}, b={"enum": [*"xyz"]})])
async def test_the_budget_ends_a_set_with_distinct_items(writer, items):
    compiled = await writer.compile(json=SET | {"items": items, "minItems": 6}, finish_within_budget=True)
    for seed, budget in enumerate([110, 130, 150]):
        assert len(json.loads(writer.write(compiled, budget=budget, seed=seed).text)) >= 6


async def test_a_tool_with_an_empty_list_of_parameters_takes_none(writer):
    async def takes_any(schema):
        compiled = await writer.compile(calls=ToolCalls([Tool("f", schema)], CALL, required=True))
        assert writer.accepts(compiled, '<call>{"name": "f", "arguments": {}}</call>')
        return writer.accepts(compiled, '<call>{"name": "f", "arguments": {"a": 1}}</call>')

    assert not await takes_any({"type": "object", "properties": {}})
    assert await takes_any({"type": "object", "properties": {}, "additionalProperties": True})
    assert await takes_any({"type": "object"})


async def test_the_budget_names_the_list_that_it_closed(writer):
    compiled = await writer.compile(json={"type": "array", "items": record(x=INTEGER)}, finish_within_budget=True)
    guide = writer.follow(compiled, *'[{"x":12', budget=13)
    second_try = guide.after(writer.token("}")).after(writer.token(",")).retry
    assert writer.tokenizer.pieces[second_try.forced()] == b"]"
    assert second_try.steered == (Steering("budget", ""),)


async def test_a_string_that_could_not_close_is_closed_once_it_differs(writer):
    guide = writer.follow(await writer.compile(json=SET | {"items": STRING}), *'["a","a')
    quote, b = writer.token('"'), writer.token("b")
    assert guide.after(b).allows(b)
    closing = guide.after(quote).retry.after(b)
    assert closing.allows(quote) and not closing.allows(b)
