"""A row's result is the same bits, whatever else is in the step and whatever computes it."""

import functools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from asyncspec.runners.cpu._native import instruction_sets
from asyncspec.runners.cpu.runner import INSTRUCTION_SET_VARIABLE
from tests.models import save_tiny_model
from tests.runners.cpu.helpers import PAGES, native_runner, random_tokens, scoring_run, step

TOP = 3
NAMES = ["dense", "gpt_oss", "gemma4", "gemma4 with experts", "qwen3_5 with odd sizes", "qwen3_next"]
SEQUENCES = [random_tokens(length, seed=length) for length in (150, 67, 33, 5)]


@pytest.fixture(scope="module", params=NAMES)
def model(request, variants, tmp_path_factory):
    if request.param != "dense":
        return variants(request.param)
    sizes = {"hidden_size": 150, "num_attention_heads": 6, "head_dim": 40, "attention_bias": True}
    window = {"use_sliding_window": True, "sliding_window": 37, "max_window_layers": 1}
    return save_tiny_model(tmp_path_factory.mktemp("qwen3"), "qwen3", **sizes, **window)


@functools.cache
def baseline(model, quantization):
    """Each sequence alone, a token a step, on one thread of the portable kernels."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(INSTRUCTION_SET_VARIABLE, "portable")
        runner = native_runner(model, quantization=quantization)
    assert runner.info.hardware == "portable, 1 thread"
    return [
        [step(runner, [scoring_run(tokens, i, i + 1, TOP)])[0].logprobs[0] for i in range(len(tokens))]
        for tokens in SEQUENCES
    ]


def score_in_random_steps(runner, seed):
    """With random pages, chunks and neighbours."""
    rng = random.Random(seed)
    pages = rng.sample(range(PAGES), PAGES)
    results = [[] for _ in SEQUENCES]
    while waiting := [i for i, tokens in enumerate(SEQUENCES) if len(results[i]) < len(tokens)]:
        chosen = rng.sample(waiting, rng.randint(1, len(waiting)))
        plan = []
        for i in chosen:
            end = min(len(SEQUENCES[i]), len(results[i]) + rng.randint(1, rng.choice([3, 13, 100])))
            plan.append(scoring_run(SEQUENCES[i], len(results[i]), end, TOP, pages[i :: len(SEQUENCES)]))
        for i, picks in zip(chosen, step(runner, plan), strict=True):
            results[i] += picks.logprobs
    return results


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("quantization", ["int8", "int4", "none"])
@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_batch_chunks_pages_threads_and_instruction_set_change_no_bit(
    model, instruction_set, quantization, threads, monkeypatch
):
    monkeypatch.setenv(INSTRUCTION_SET_VARIABLE, instruction_set)
    runner = native_runner(model, quantization=quantization, threads=threads)
    assert runner.info.hardware.startswith(instruction_set)

    for seed in range(3):
        assert score_in_random_steps(runner, seed) == baseline(model, quantization)


def test_runners_that_share_a_pool_may_run_at_once(model):
    runners = [native_runner(model, threads=2) for _ in range(2)]

    with ThreadPoolExecutor(2) as executor:
        assert list(executor.map(score_in_random_steps, runners, range(2))) == [baseline(model, "int8")] * 2
