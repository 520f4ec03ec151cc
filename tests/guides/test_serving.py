"""Guides in the engine, with a tiny random model and drafts that are right or junk."""

import json
import random

import jsonschema
import pytest

from asyncspec.chat.formats.known import BY_NAME
from asyncspec.chat.formats.reasoning import THINK
from asyncspec.chat.parser import ReplyParser
from asyncspec.types.constraint import Constraint, Tool, ToolCalls
from asyncspec.types.format import Framing, json_calls
from tests.cores import Junk, Oracle, open_rig
from tests.guides.marks import seeds
from tests.guides.schemas import random_schema


@pytest.fixture(scope="module", params=["tiny_model", "tiny_sentencepiece_model"])
def rig(request):
    with open_rig(request.getfixturevalue(request.param)) as rig:
        yield rig


def speculate(rig, request):
    """The reply, after making sure that no drafter changes it."""
    [baseline] = rig.baseline(request)
    for drafters in None, [Junk()], [Oracle(rig, [request], 0.8)]:
        assert rig.run(rig.core(drafters), [request]) == [baseline]
    return baseline


@seeds(10, fast=2)
def test_a_reply_within_budget_is_valid_and_the_same_under_any_draft(rig, seed):
    choose = random.Random(seed)
    schema = random_schema(choose)
    constraint = Constraint(json=schema, finish_within_budget=True, backend=choose.choice(["llguidance", "outlines"]))
    budget = choose.randint(90, 130)
    reply = speculate(rig, rig.request(structured_outputs=constraint, seed=seed, max_tokens=budget, temperature=2))
    assert reply.finish.reason == "stop"
    assert len(reply.tokens) <= budget
    jsonschema.validate(json.loads(reply.text), schema)


def test_a_cut_reply_says_length_unless_it_was_to_finish(rig):
    def outcome(finish_within_budget):
        constraint = Constraint(regex="[a-z]{20,}[.]", finish_within_budget=finish_within_budget)
        bias = {rig.tokenizer.pieces.index(b"x"): 100}
        return speculate(rig, rig.request(structured_outputs=constraint, max_tokens=30, logit_bias=bias)).outcome

    assert outcome(False) == ("length", None, 30)
    assert outcome(True) == ("stop", "budget", 30)


def test_a_reply_continues_elsewhere_from_any_point_after_a_token_was_taken_back(rig):
    constraint = Constraint(regex="(a{300}|b)[0-9]+", finish_within_budget=True)
    params = {"structured_outputs": constraint, "max_tokens": 8, "logit_bias": {rig.tokenizer.pieces.index(b"a"): 100}}
    reply = speculate(rig, rig.request(**params))
    assert reply.text.startswith("b")
    for cut in range(1, len(reply.tokens)):
        [choice] = rig.choices(rig.request(**params))
        choice.resume(reply.tokens[:cut])
        core = rig.core()
        core.add(choice)
        while core.busy:
            core.step()
        assert choice.tokens[choice.prompt_length :] == reply.tokens


def test_reasoning_and_then_a_call_survive_drafts(rig):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    calls = ToolCalls([Tool("f", schema)], [json_calls("<c>", "</c>")], required=True, parallel=False)
    constraint = Constraint(calls=calls, after="</think>", finish_within_budget=True)
    reply = speculate(rig, rig.request(structured_outputs=constraint, max_tokens=70))
    call = reply.text.partition("</think>")[2].strip().removeprefix("<c>").removesuffix("</c>")
    jsonschema.validate(json.loads(call)["arguments"], schema)


@pytest.mark.parametrize("name", ["hermes", "glm47", "lfm2", "gemma4"])
def test_a_budget_of_reasoning_and_calls_in_any_syntax_survive_drafts(rig, name):
    properties = {"s": {"type": "string", "maxLength": 5}, "n": {"enum": [1, None]}}
    schema = {"type": "object", "properties": properties, "required": ["s", "n"]}
    calls, framing = ToolCalls([Tool("f", schema)], BY_NAME[name].formats, required=True), Framing(THINK, "begun", 6)
    constraint = Constraint(calls=calls, framing=framing)
    reply = speculate(rig, rig.request(structured_outputs=constraint, max_tokens=900, seed=1, temperature=1))
    parser = ReplyParser(constraint, framing)
    parser.feed(reply.text, final=True)
    assert (reply.finish.reason, bool(parser.calls)) == ("stop", True)
    for call in parser.calls:
        jsonschema.validate(json.loads(call.function.arguments), schema)


@pytest.mark.parametrize("backend", ["llguidance", "outlines"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_model_that_repeats_itself_writes_a_set_and_the_same_under_any_draft(rig, backend, temperature):
    schema = {"type": "array", "items": {"enum": [*"abcd"]}, "uniqueItems": True}
    bias = {
        rig.tokenizer.pieces.index(piece): amount for piece, amount in [(b"a", 40), (b"b", 20), (b",", 40), (b'"', 40)]
    }
    constraint = Constraint(json=schema, backend=backend)
    params = {"temperature": temperature, "top_p": 0.9, "logit_bias": bias, "max_tokens": 90, "logprobs": 1}
    items = json.loads(speculate(rig, rig.request(structured_outputs=constraint, **params)).text)
    assert (items[:2], sorted(items)) == (["a", "b"], [*"abcd"])
