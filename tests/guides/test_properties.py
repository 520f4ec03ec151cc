"""Random schemas, logits, budgets and junk drafts, judged by the jsonschema library."""

import json
import random

import jsonschema
import numpy as np
import pytest

from asyncspec.types.constraint import Tool, ToolCalls
from asyncspec.types.errors import RequestError
from asyncspec.types.format import json_calls
from tests.guides.marks import seeds
from tests.guides.schemas import random_schema


@seeds(40, fast=12)
async def test_a_reply_is_valid_whatever_the_schema_logits_budget_and_drafts(writer, seed):
    choose = random.Random(seed)
    schema = random_schema(choose)
    backend, within_budget = choose.choice(["llguidance", "llguidance", "outlines"]), seed % 4 > 0
    compiled = await writer.compile(json=schema, backend=backend, finish_within_budget=within_budget)
    bias = {writer.token(char): choose.uniform(0, 5) for char in '"}],'}
    budget = choose.randint(2, 150)
    try:
        compiled.start(budget)
    except RequestError:
        budget += 250
    reply = writer.write(compiled, budget=budget, seed=seed, bias=bias)
    assert writer.write(compiled, budget=budget, seed=seed, bias=bias, junk=np.random.default_rng(seed)) == reply
    assert reply.ended or not within_budget
    if reply.ended:
        jsonschema.validate(json.loads(reply.text), schema)


@pytest.mark.parametrize("seed", range(12))
async def test_allows_and_forced_agree_with_the_mask(writer, seed):
    choose = random.Random(seed)
    schema = random_schema(choose)
    calls = ToolCalls(
        [Tool("f", {"type": "object", "properties": {"x": schema}})], [json_calls("<call>", "</call>", "a")]
    )
    extra = [{}, {"backend": "outlines"}, {"after": "e"}, {"calls": calls}][seed % 4]
    compiled = await writer.compile(json=schema, finish_within_budget=seed % 3 == 0, **extra)
    guide = compiled.start(300)
    for token in writer.write(compiled, budget=300, seed=seed).tokens[:40]:
        forced = guide.forced()
        everything = range(writer.tokenizer.vocab_size)
        expected = [forced] if forced is not None else [token for token in everything if guide.allows(token)]
        assert list(writer.allowed(guide)) == expected
        guide = guide.after(token)
