"""Tool calls, and guides that start after reasoning."""

import json

import pytest

from asyncspec.chat.formats.writing import written
from asyncspec.types.constraint import Tool, ToolCalls
from asyncspec.types.errors import RequestError
from asyncspec.types.format import Framing, Markers, json_calls
from tests.guides.writer import passes_check
from tests.models import EOS_IDS

SPELLED = [json_calls("<tool_call>", "</tool_call>")]
SPECIAL = [json_calls("<call>", "</call>")]
BARE = [json_calls("", "", "parameters")]
each_format = pytest.mark.parametrize("call_format", [SPELLED, SPECIAL, BARE], ids=["spelled", "special", "bare"])


def one_field(name, schema):
    return {"type": "object", "properties": {name: schema}, "required": [name]}


# Both call their definition "T", and mean different things by it.
TOOLS = [
    Tool("add", one_field("n", {"$ref": "#/$defs/T"}) | {"$defs": {"T": {"type": "integer"}}}),
    Tool("add_note", one_field("n", {"$ref": "#/$defs/T"}) | {"$defs": {"T": {"type": "string"}}}),
]


def call(call_format, name, value):
    return written(call_format[0], [(name, {"n": value})])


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
    for cut in range(len("Let me <<" + call_format[0].marker) + 2):
        assert writer.accepts(compiled, text[:cut], text[cut:])
    assert not writer.accepts(compiled, "Let me ", *call_format[0].marker, "see")


async def test_a_token_may_run_past_the_marker_only_into_a_call(writer):
    guide = writer.follow(await writer.compile(calls=ToolCalls(TOOLS, SPELLED)), "So <tool_call")
    assert guide.allows(writer.token('>{"'))
    assert not guide.allows(writer.token(">zz"))


async def test_a_marker_that_is_a_special_token_is_written_as_that_token(writer):
    compiled = await writer.compile(calls=ToolCalls(TOOLS, SPECIAL, required=True))
    assert compiled.start(100).allows(writer.token("<call>"))
    guide = writer.follow(compiled, '<call>{"name": "add_note", "arguments": {"n": "a')
    assert not guide.allows(writer.token("</idea>"))
    assert writer.follow(compiled, call(SPECIAL, "add", 1).removesuffix("</call>")).allows(writer.token("</call>"))


async def test_without_a_marker_a_call_after_text_needs_the_name_of_a_tool(writer):
    compiled = await writer.compile(calls=ToolCalls(TOOLS, BARE))
    assert writer.accepts(compiled, "\n", json.dumps({"name": "add", "parameters": {"n": 1}}, indent=2))
    assert not writer.accepts(compiled, '{\n "name": 5}')
    assert writer.accepts(compiled, 'Like {"name": 5} or {"name": "other", "parameters": 1}.')
    assert writer.accepts(compiled, "Let me see. ", call(BARE, "add", 1))
    assert not writer.accepts(compiled, "Let me see. ", call(BARE, "add", "x"))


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


IDEA = Markers("<idea>", "</idea>")
CHANNELS = Markers("<idea>", "<end>", "<final>", "<next>", ("<end>",))


async def test_optional_reasoning_begins_only_with_its_opening(writer):
    compiled = await writer.compile(regex="42", framing=Framing(IDEA, "optional"))
    for reply in "42", "<idea>Hm, 41.</idea>42", "\n<idea></idea>42":
        assert writer.accepts(compiled, reply)
    for reply in "Hm.</idea>42", "<idea>42", "<idea>Hm.</idea>41":
        assert not writer.accepts(compiled, reply)
        assert not passes_check(compiled, reply)


async def test_an_answer_or_calls_follow_their_channels_markers(writer):
    calls = ToolCalls(TOOLS, SPECIAL)
    compiled = await writer.compile(json={"type": "integer"}, calls=calls, framing=Framing(CHANNELS, "optional"))
    for start in "", "<idea>Hm.<end><next>":
        assert writer.accepts(compiled, start, "<final>7")
        assert writer.accepts(compiled, start, call(SPECIAL, "add", 1))
        assert not writer.accepts(compiled, start, "<final>Seven")


@pytest.mark.parametrize("budget", [0, 1, 12])
@pytest.mark.parametrize("answer", [{"regex": "42"}, {}], ids=["guided", "free"])
async def test_reasoning_is_closed_at_its_budget_by_the_markers_own_token(writer, budget, answer):
    compiled = await writer.compile(framing=Framing(IDEA, "begun", budget), **answer)
    reply = writer.write(compiled, budget=20, bias={writer.token("a"): 100})
    assert reply.tokens[: budget + 1] == [writer.token("a")] * budget + [writer.token("</idea>")]
    assert reply.text.endswith("</idea>42") == bool(answer)


async def test_the_budget_of_reasoning_cuts_no_character(writer):
    compiled = await writer.compile(regex="42", framing=Framing(IDEA, "begun", 1))
    assert writer.accepts(compiled, "🦊</idea>42")
    assert not writer.accepts(compiled, "🦊a</idea>42")


@pytest.mark.parametrize(("own_budget", "least", "most"), [(None, 35, 50), (70, 70, 70)])
async def test_reasoning_leaves_the_answer_a_fair_share_of_the_budget(writer, own_budget, least, most):
    schema = one_field("n", {"type": "string"})
    compiled = await writer.compile(json=schema, framing=Framing(IDEA, "begun", own_budget), finish_within_budget=True)
    bias = {writer.token("a"): 100, writer.token("{"): 50, writer.token('"'): 50}
    reply = writer.write(compiled, budget=100, bias=bias)
    reasoning, answer = reply.text.split("</idea>")
    assert reply.ended
    assert least <= len(reasoning) <= most
    assert len(json.loads(answer)["n"]) >= 80 - most


@pytest.mark.parametrize("finish_within_budget", [False, True])
async def test_a_model_that_would_go_on_from_a_call_with_text_ends_and_does_not_call_again(
    writer, finish_within_budget
):
    calls = ToolCalls([Tool("f", {"type": "object", "properties": {}})], SPECIAL, required=True)
    compiled = await writer.compile(calls=calls, finish_within_budget=finish_within_budget)
    wishes = {writer.token("z"): 200, writer.token("<call>"): 150, writer.token("</call>"): 100, writer.token("}"): 50}
    reply = writer.write(compiled, bias=wishes)
    assert (reply.ended, reply.text.count("<call>"), reply.steered) == (True, 1, [])
    assert writer.write(compiled, bias=wishes | {writer.token("z"): 0}).text.count("<call>") > 1
