"""A reply cut after any event, and continued, is the reply that was never cut."""

import copy

import pytest
from msgspec.structs import replace

from asyncspec.engine.driver import Engine
from asyncspec.types.config import EngineConfig
from asyncspec.types.constraint import Constraint
from asyncspec.types.events import Speculation
from asyncspec.types.request import Request, SamplingParams
from gateway.replicas.transcript import Transcript
from tests.gateway.replicas.answers import answer, read

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "tags": {"type": "array", "items": {"enum": ["maths", "notes"]}}},
    "required": ["name", "tags"],
}
SET = {"type": "array", "uniqueItems": True, "minItems": 3}
CASES = {
    "choices that end apart": {"n": 3, "structured_outputs": Constraint(regex="(the fox|[0-9]{2,9}),{1,4}")},
    "held-back stop string": {"n": 2, "stop": ["abba"], "structured_outputs": Constraint(regex="[ab]+")},
    "split characters": {"structured_outputs": Constraint(regex="[é🦊語]{6}")},
    "logprobs and penalties": {"n": 2, "logprobs": 2, "prompt_logprobs": 1, "frequency_penalty": 1.5, "max_tokens": 8},
    "a pick taken back": {
        "max_tokens": 30,
        "logprobs": 0,
        "structured_outputs": Constraint(json=SCHEMA, finish_within_budget=True, whitespace_pattern=""),
    },
    "a repeat taken back": {"structured_outputs": Constraint(json={"items": {"enum": [*"abc"]}, **SET})},
    "budget": {"n": 2, "max_tokens": 30, "structured_outputs": Constraint(json=SCHEMA, finish_within_budget=True)},
}


@pytest.fixture(scope="module")
async def engine(tiny_model):
    engine = Engine(EngineConfig(model=tiny_model, threads=1, kv_cache_tokens=8192, speculation="fixed"))
    yield engine
    await engine.close()


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 6))])
@pytest.mark.parametrize("case", CASES)
async def test_a_reply_continues_from_any_event(engine, case, seed):
    request = Request([5, 6, 7, 8], SamplingParams(**{"seed": seed, "max_tokens": 24} | CASES[case]))
    whole = await read(engine, request)
    for cut in range(len(whole)):
        transcript = Transcript(request)
        seen = [transcript.record(event) for event in copy.deepcopy(whole[:cut])]
        rest = await read(engine, transcript.continuation(seed))
        seen += filter(None, map(transcript.record, rest))
        assert answer(seen) == answer(whole), cut
        assert {s for event in seen for s in event.steered} == {s for event in whole for s in event.steered}, cut


async def test_the_speculation_counts_of_a_lost_replica_are_kept(engine):
    constraint = Constraint(regex="(the quick brown fox [0-2]{3},){9}")
    request = Request([5, 6], SamplingParams(seed=1, max_tokens=300, structured_outputs=constraint))
    *before, last = await read(engine, request)
    counts = last.finish.speculation

    transcript = Transcript(request)
    for event in before:
        transcript.record(event)
    transcript.continuation(1)
    last = replace(
        last, finish=replace(last.finish, speculation=Speculation())
    )  # as from a replica that drafted nothing
    kept = transcript.record(last).finish.speculation

    assert len(before) > 5
    assert counts.steps - 1 <= kept.steps <= counts.steps  # the last event's draft was the new replica's
    assert 0 <= sum(counts.accepted.values()) - sum(kept.accepted.values()) <= len(last.tokens)
    rejected = sum(kept.drafted.values()) - sum(kept.accepted.values())
    assert rejected == sum(event.rejected for event in before) > 0
