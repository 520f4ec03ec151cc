"""Tool calls, and guides that start after reasoning."""

import json

import pytest

from asyncspec.types.constraint import CallFormat, Tool, ToolCalls
from asyncspec.types.errors import RequestError
from tests.guides.writer import passes_check
from tests.models import EOS_IDS

SPELLED = CallFormat("<tool_call>", "</tool_call>", "arguments")
SPECIAL = CallFormat("<call>", "</call>", "arguments")
BARE = CallFormat("", "", "parameters")
each_format = pytest.mark.parametrize("call_format", [SPELLED, SPECIAL, BARE], ids=["spelled", "special", "bare"])


def one_field(name, schema):
    return {"type": "object", "properties": {name: schema}, "required": [name]}


# Both call their definition "T", and mean different things by it.
TOOLS = [
    Tool("add", one_field("n", {"$ref": "#/$defs/T"}) | {"$defs": {"T": {"type": "integer"}}}),
    Tool("add_note", one_field("n", {"$ref": "#/$defs/T"}) | {"$defs": {"T": {"type": "string"}}}),
]


def call(call_format, name, value):
    body = json.dumps({"name": name, call_format.arguments_key: {"n": value}})
    return f"{call_format.opening}{body}{call_format.closing}"


@each_format
@pytest.mark.parametrize("required", [False, True])
async def test_arguments_follow_their_own_tools_schema(writer, call_format, required):
    compiled = await writer.compile(calls=ToolCalls(TOOLS, call_format, required))
    assert writer.accepts(
        compiled, call(call_format, "add", 1), "\n", call(call_format, "add_note", "a </tool_call> }")
    )
    for wrong in call(call_format, "add", "x"), call(call_format, "other", 1), call(call_format, "add", 1) + " Done.":
        assert not writer.accepts(compiled, wrong)
        assert not passes_check(compiled, wrong)
    assert not writer.accepts(compiled, call(call_format, "add", 1)[:-1])
    assert writer.accepts(compiled, "Plain {text}.") != required
    assert passes_check(compiled, "Plain {text}.") != required


@each_format
async def test_without_parallel_calls_the_reply_ends_after_one(writer, call_format):
    compiled = await writer.compile(calls=ToolCalls(TOOLS, call_format, parallel=False))
    assert writer.follow(compiled, call(call_format, "add", 1)).forced() in EOS_IDS
    assert not passes_check(compiled, call(call_format, "add", 1) * 2)


async def test_a_newline_after_a_call_does_not_force_another(writer):
    assert writer.accepts(await writer.compile(calls=ToolCalls(TOOLS, SPELLED)), call(SPELLED, "add", 1), "\n")


@pytest.mark.parametrize("call_format", [SPELLED, SPECIAL])
async def test_the_guide_starts_however_the_marker_is_divided(writer, call_format):
    compiled = await writer.compile(calls=ToolCalls(TOOLS, call_format))
    text = "Let me <<" + call(call_format, "add", 1)
    for cut in range(len("Let me <<" + call_format.opening) + 2):
        assert writer.accepts(compiled, text[:cut], text[cut:])
    assert not writer.accepts(compiled, "Let me ", *call_format.opening, "see")


async def test_a_token_may_run_past_the_marker_only_into_a_call(writer):
    guide = writer.follow(await writer.compile(calls=ToolCalls(TOOLS, SPELLED)), "So <tool_call")
    assert guide.allows(writer.token('>{"'))
    assert not guide.allows(writer.token(">zz"))


async def test_special_markers_are_allowed_only_as_markers(writer):
    compiled = await writer.compile(calls=ToolCalls(TOOLS, SPECIAL, required=True))
    assert compiled.start(100).allows(writer.token("<call>"))
    head = '<call>{"name": "add_note", "arguments": {"n": "a'
    assert not writer.follow(compiled, head).allows(writer.token("</call>"))
    assert writer.follow(compiled, head + '"}}').allows(writer.token("</call>"))


async def test_without_a_marker_only_the_start_can_be_a_call(writer):
    compiled = await writer.compile(calls=ToolCalls(TOOLS, BARE))
    assert writer.accepts(compiled, "\n", json.dumps({"name": "add", "parameters": {"n": 1}}, indent=2))
    assert not writer.accepts(compiled, '{\n "name": 5}')
    assert writer.follow(compiled, 'Like {"name": 5').mask() is None


@each_format
async def test_with_a_json_constraint_the_reply_is_calls_or_a_value(writer, call_format):
    compiled = await writer.compile(calls=ToolCalls(TOOLS, call_format), json_object=True)
    assert writer.accepts(compiled, call(call_format, "add", 1))
    assert writer.accepts(compiled, '{"name": "Ada", "note": "<tool_call>"}')
    assert not writer.accepts(compiled, "Hello")
    assert not writer.accepts(compiled, call(call_format, "add", "x"))


async def test_a_keyword_beyond_a_grammar_refuses_a_strict_tool_and_is_noted_on_another(writer):
    schema = one_field("n", {"type": "string", "pattern": r"^(a+)\1$"})
    with pytest.raises(RequestError, match=r"Tool echo: .*pattern.*/properties/n") as refusal:
        await writer.compile(calls=ToolCalls([Tool("echo", schema, strict=True)], SPELLED))
    assert refusal.value.param == "tools"

    compiled = await writer.compile(calls=ToolCalls([Tool("echo", schema)], SPELLED))
    assert "pattern" in compiled.report.notes[0]
    assert writer.accepts(compiled, call(SPELLED, "echo", "b"))
    assert not passes_check(compiled, call(SPELLED, "echo", 1))


@pytest.mark.parametrize("backend", ["llguidance", "outlines"])
@pytest.mark.parametrize("marker", ["</think>", "</idea>"])
async def test_the_guide_starts_after_reasoning(writer, marker, backend):
    compiled = await writer.compile(json=one_field("n", {"type": "integer"}), after=marker, backend=backend)
    assert writer.accepts(compiled, "Hm, </thi {oops", marker, '\n\n{"n": 1}')
    assert writer.accepts(compiled, "Hm", marker[:-1], '>{"', 'n": 1}')
    assert not writer.accepts(compiled, "Hm", marker, "So")
    assert not writer.accepts(compiled, '{"n": 1}')
    assert not passes_check(compiled, '{"n": 1}')


async def test_the_token_that_ends_reasoning_may_begin_the_value(writer):
    compiled = await writer.compile(regex="42", after="</think>")
    guide = writer.follow(compiled, "</thin")
    assert not guide.allows(writer.token("k>z"))
    assert writer.tokenizer.decode([guide.after(writer.token("k>4")).forced()]) == "2"


async def test_a_marker_inside_reasoning_starts_no_call(writer):
    compiled = await writer.compile(calls=ToolCalls(TOOLS, SPELLED), after="</think>")
    assert writer.accepts(compiled, "Use <tool_call>?</think>Yes. ", call(SPELLED, "add", 1))
    assert not writer.accepts(compiled, "</think><tool_call>?")
