import json
import re
from dataclasses import replace

import pytest

from asyncspec.guides.budget.position import Ending
from asyncspec.guides.positions import matcher
from asyncspec.types.constraint import Tool, ToolCalls
from asyncspec.types.errors import GuideError, RequestError
from asyncspec.types.format import json_calls
from asyncspec.types.guide import Steering
from tests.guides.marks import slow_with_sentencepiece

PERSON = {
    "type": "object",
    "properties": {
        "bio": {"type": "string"},
        "essay": {"type": "string", "minLength": 900},
        "parent": {"$ref": "#"},
        "email": {"type": "string", "format": "email"},
        "code": {"type": "string", "pattern": "ID-[0-9]{3}"},
        "scores": {"type": "array", "items": {"type": "integer", "minimum": 10, "multipleOf": 7}, "minItems": 3},
    },
    "required": ["bio", "email", "code", "scores"],
}
TOOLS = [Tool("save", PERSON), Tool("ping", {"type": "object"})]
STYLE = [json_calls("<call>", "</call>")]
CONSTRAINTS = {
    "schema": {"json": PERSON},
    "outlines": {"json": {"type": "array", "items": {"type": "string"}, "minItems": 4}, "backend": "outlines"},
    "object": {"json_object": True},
    "regex": {"regex": r"(a{300}|b)[a-z ]+\. .*The end"},
    "wildcards": {"json": {"type": "string", "pattern": r"\S+@\S+\.\w+"}},
    "choice": {"choice": ["a" + "x" * 200, "no"]},
    "grammar": {"grammar": 'root ::= "(" root "+" root ")" | "[" root "]" | [0-9]+ "é"'},
    "reasoning": {"json": PERSON, "after": "</think>"},
    "required call": {"calls": ToolCalls(TOOLS, STYLE, required=True)},
    "possible call": {"calls": ToolCalls(TOOLS, STYLE), "after": "</idea>"},
    "call or value": {"calls": ToolCalls(TOOLS, [json_calls("", "", "parameters")]), "json": PERSON},
}


def least_budget(compiled):
    with pytest.raises(RequestError, match="needs at least") as refusal:
        compiled.start(1)
    assert refusal.value.param == "max_tokens"
    return int(re.search(r"at least (\d+)", str(refusal.value))[1])


@slow_with_sentencepiece
@pytest.mark.parametrize("kind", CONSTRAINTS)
async def test_every_budget_from_the_stated_least_gives_a_valid_reply(writer, kind):
    compiled = await writer.compile(**CONSTRAINTS[kind], finish_within_budget=True)
    least = least_budget(compiled)
    assert least < 90
    with pytest.raises(RequestError, match=f"at least {least} "):
        compiled.start(least - 1)
    eager_to_call = {writer.token("</idea>"): 6, writer.token("<call>"): 6}
    for spare in 0, 1, 2, 3, 5, 8, 20, 50:
        assert writer.write(compiled, budget=least + spare, seed=spare, bias=eager_to_call).ended


async def test_an_ending_that_does_not_hold_is_an_error_and_is_not_tried_for_ever(writer):
    compiled = await writer.compile(regex="[a-z]+", finish_within_budget=True)
    second = replace(compiled.start(2), ending=Ending(b"7"), second_try=True)
    with pytest.raises(GuideError, match="does not hold"):
        second.after(second.forced())


async def test_a_long_reply_may_use_more_lexer_fuel_than_one_token_is_given(writer, monkeypatch):
    monkeypatch.setitem(matcher._LIMITS, "step_lexer_fuel", 1000)
    compiled = await writer.compile(regex="[ab]{0,5000}!", finish_within_budget=True)
    reply = writer.write(compiled, budget=1000, bias={writer.token("a"): 100})
    assert reply.text == "a" * 998 + "!"


async def test_a_reply_that_fits_is_unchanged(writer):
    schema = {"type": "array", "items": {"enum": ["red", 12, None, {"a": [True]}]}, "minItems": 2, "maxItems": 5}
    plain = await writer.compile(json=schema)
    within_budget = await writer.compile(json=schema, finish_within_budget=True)
    for seed in range(10):
        reply = writer.write(plain, seed=seed, budget=2000)
        assert writer.write(within_budget, seed=seed, budget=len(reply.tokens) + 20) == reply


async def test_a_rambling_value_is_cut_and_the_rest_still_written(writer):
    rambling = {writer.token("x"): 100}
    assert not writer.write(await writer.compile(json=PERSON), bias=rambling).ended
    reply = writer.write(await writer.compile(json=PERSON, finish_within_budget=True), bias=rambling)
    assert reply.steered
    assert "x" * 50 in reply.text
    assert json.loads(reply.text).keys() >= set(PERSON["required"])


async def test_a_branch_too_long_for_the_budget_is_taken_back(writer):
    compiled = await writer.compile(regex="a{300}|b[0-9]{3}", finish_within_budget=True)
    assert writer.write(compiled, budget=400, bias={writer.token("a"): 100}).text == "a" * 300
    reply = writer.write(compiled, budget=100, bias={writer.token("a"): 100, writer.token("7"): 100})
    assert (reply.text, reply.steered) == ("b777", [Steering("budget")])


async def test_the_only_possible_reply_is_not_called_steered(writer):
    compiled = await writer.compile(choice=["the fox"], finish_within_budget=True)
    assert not writer.write(compiled, budget=least_budget(compiled)).steered
