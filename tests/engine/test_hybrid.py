"""Models with recurrent layers under the whole engine. tests/scheduling/test_states.py has the bookkeeping alone."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from asyncspec.drafters.cursors import Guess
from asyncspec.types.constraint import Constraint
from tests.cores import Junk, Oracle, open_rig
from tests.engine.test_same_answer import DRAFTERS, Chaining, loads, params, prompts
from tests.models import EOS_IDS
from tests.runners.cpu.helpers import log_softmax, random_tokens, reference_model

LIMITS = {"max_num_seqs": 6}
NO_END = dict.fromkeys(EOS_IDS, -100)


class RightForAWhile(Oracle):
    """Each draft is right for a random length."""

    def guess(self, choice, position):
        [guess] = super().guess(choice, position)
        right = random.Random(choice.written).randrange(17)
        return [Guess(guess.token + (position - choice.written >= right), 0.9, None)]


class WrongAtTimes(Oracle):
    """Silent, but for a wrong guess now and then, each of a new kind so that it is trusted."""

    def guess(self, choice, position):
        [guess] = super().guess(choice, position)
        return [Guess(guess.token + 1, 0.999, position)] if position % 11 == 5 else []


@pytest.fixture(scope="module")
def rig(variants):
    with open_rig(variants("qwen3_5"), runner="native", **LIMITS) as rig:
        yield rig


@pytest.fixture(scope="module")
def drafted_rig(variants):
    with open_rig(variants("qwen3_5"), speculative_model=variants("qwen3_next"), threads=2, **LIMITS) as rig:
        yield rig


@pytest.mark.parametrize("runner", ["native", "torch"])
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe with vision", "qwen3_next"])
def test_every_position_has_the_logprobs_of_transformers_whatever_is_guessed(variants, name, runner):
    reference, prompt = reference_model(variants(name)), random_tokens(27)
    with open_rig(variants(name), runner=runner, quantization="none", dtype="float32", **LIMITS) as rig:
        request = rig.request(prompt, logprobs=3, prompt_logprobs=3, temperature=1, max_tokens=45, logit_bias=NO_END)
        drafters = Oracle(rig, [request]), Junk(), RightForAWhile(rig, [request])
        replies = [rig.run(rig.core([drafter], rows=20, guesses=16), [request])[0] for drafter in drafters]

    right, junk, mixed = ([(len(event.tokens) - 1, event.rejected) for event in reply.events] for reply in replies)
    assert (16, 0) in right
    assert sum(rejected for _, rejected in junk) > 100
    assert len({accepted for accepted, rejected in mixed if rejected}) > 2
    for reply in replies:
        expected = log_softmax(reference(prompt + reply.tokens))[:-1]
        for row, logprob in zip(expected, reply.prompt_logprobs + reply.logprobs, strict=True):
            tokens, values = zip((logprob.token, logprob.logprob), *logprob.top, strict=True)
            np.testing.assert_allclose(values, row[list(tokens)], atol=5e-4)


@settings(max_examples=50)
@given(
    st.lists(st.tuples(prompts, params), min_size=1, max_size=4),
    loads,
    st.sampled_from([*DRAFTERS]),
    st.integers(0, 3),
    st.booleans(),
)
def test_every_reply_has_the_bits_of_plain_decoding(rig, drafted_rig, asks, load, drafters, stagger, drafted):
    requests = [rig.request(prompt, **{"logprobs": 1} | options) for prompt, options in asks]
    baseline, loaded = rig.baseline(*requests), drafted_rig if drafted else rig
    core = loaded.core(DRAFTERS[drafters](rig, requests), **load)
    assert loaded.run(core, requests, stagger) == baseline
    assert loaded.run(core, requests, overlap=True) == baseline  # now from saved states


def test_launching_ahead_changes_no_bit(rig):
    requests = [rig.request(random_tokens(40), seed=seed, logprobs=1, max_tokens=50 + seed, n=2) for seed in range(3)]
    core, chance = rig.core([Oracle(rig, requests, 0.7)], pages=14, speculation="auto"), random.Random(0)
    core.runner, core._overlap.rests = Chaining(core.runner), lambda: chance.random() < 0.7
    assert rig.run(core, requests, stagger=2, overlap=True) == rig.baseline(*requests)
    assert core.runner.chained
    assert core.scheduler.preemptions


@pytest.mark.parametrize("by_guide", [False, True])
def test_a_reply_that_ends_inside_a_draft_leaves_the_next_turn_a_true_state(rig, by_guide):
    options = {"prompt": random_tokens(20), "max_tokens": 90, "temperature": 5}
    whole = rig.request(allowed_token_ids=[rig.tokenizer.encode(letter)[0] for letter in "bcdfgjkmpqvwxz"], **options)
    [long] = rig.baseline(whole)
    ending = {"structured_outputs": Constraint(regex="[a-z]{60}")} if by_guide else {"stop": long.text[54:60]}
    request = replace(whole, params=replace(whole.params, **ending))
    oracle = Oracle(rig, [whole])
    oracle.outputs[id(request)] = [long.tokens]
    core = rig.core([oracle], guesses=16)
    [reply] = rig.run(core, [request])
    assert reply.finish.reason == "stop"
    assert len(reply.events[-1].tokens) > 1

    following = rig.request(request.prompt + reply.tokens + random_tokens(9), logprobs=1, speculation="off")
    [next_reply] = rig.run(core, [following])
    assert next_reply.finish.cached_tokens == 64
    assert [next_reply] == rig.baseline(following)


def test_a_hybrid_that_drafts_for_itself_is_right_also_after_a_rejection(variants):
    model = variants("qwen3_5")
    with open_rig(model, speculative_model=model, **LIMITS) as rig:
        request = rig.request(random_tokens(50), max_tokens=120, logit_bias=NO_END, temperature=1)
        [reply] = rig.run(rig.core([WrongAtTimes(rig, [request])], guesses=8), [request])
        assert [reply] == rig.baseline(request)
    counts = reply.finish.speculation
    assert counts.drafted["suffix"] > 5
    written = 0
    for event in reply.events:
        written += len(event.tokens)
        assert not event.rejected or (written - 1) % 11 == 5
    assert counts.accepted["draft_model"] > 80
