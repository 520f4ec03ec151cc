"""Each family under the whole engine, against transformers."""

import numpy as np
import pytest

from asyncspec.models.families.registry import FAMILIES
from asyncspec.runners.cpu._native import instruction_sets
from asyncspec.runners.cpu.runner import INSTRUCTION_SET_VARIABLE
from tests.cores import Oracle, open_rig
from tests.runners.cpu.helpers import log_softmax, random_tokens, reference_model

NAMES = [*(family.removesuffix("_text") for family in FAMILIES), "gemma4 with experts", "gemma3 with vision", "yarn"]
PROMPTS = [random_tokens(shared) + random_tokens(own, seed=own) for shared, own in [(50, 3), (0, 9), (50, 20), (34, 1)]]


def crowded_replies(model):
    """With ragged batches, rejected drafts, hits of the prefix cache and preemption, all of which it checks for."""
    with open_rig(model, quantization="none", runner="native") as rig:
        requests = [
            rig.request(prompt, logprobs=3, temperature=1, ignore_eos=True, max_tokens=32) for prompt in PROMPTS
        ]
        core = rig.core([Oracle(rig, requests, accuracy=0.7)], pages=11, rows=24)
        replies = rig.run(core, requests, stagger=2)
    assert core.scheduler.preemptions
    assert core.totals.prefix_cache_hits
    assert {"suffix", "sampled"} <= {source for reply in replies for event in reply.events for source in event.sources}
    assert any(event.rejected for reply in replies for event in reply.events)
    return replies


@pytest.mark.parametrize("name", NAMES)
def test_a_crowded_engine_gives_the_logprobs_of_transformers_on_every_instruction_set(name, variants, monkeypatch):
    reference, results = reference_model(variants(name)), []
    for instruction_set in instruction_sets():
        monkeypatch.setenv(INSTRUCTION_SET_VARIABLE, instruction_set)
        results.append(crowded_replies(variants(name)))

    assert all(replies == results[0] for replies in results)
    for prompt, reply in zip(PROMPTS, results[0], strict=True):
        expected = log_softmax(reference(prompt + reply.tokens))[len(prompt) - 1 : -1]
        for row, logprob in zip(expected, reply.logprobs, strict=True):
            tokens, values = zip((logprob.token, logprob.logprob), *logprob.top, strict=True)
            np.testing.assert_allclose(values, row[list(tokens)], atol=2e-4)


@pytest.mark.parametrize("name", ["mistral", "gpt_oss", "gemma4"])
def test_a_long_sequence_holds_only_the_window_pages_of_its_window(name, variants):
    with open_rig(variants(name), runner="native") as rig:
        core, held = rig.core(rows=32), []
        core.add(*rig.choices(rig.request(random_tokens(300), max_tokens=100, ignore_eos=True)))
        while core.busy:
            core.step()
            held.append(core.scheduler.pool.window_store.used)

    assert max(held) == 3  # a window of 21 tokens lies on two pages or three
