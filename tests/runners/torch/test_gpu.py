"""`make test-gpu`: what only a GPU can check. The models are random, so nothing is downloaded."""

import random
import signal
import threading
from contextlib import closing

import pytest
import torch

from asyncspec.runners.torch import flashinfer
from asyncspec.types.errors import EngineError
from tests.cores import Oracle, open_rig
from tests.models import save_tiny_model
from tests.runners.torch.driving import (
    FLASHINFER_GEMMA,
    assert_same_picks,
    assert_speculation_changes_nothing,
    dense_logprobs,
    paged_logprobs,
    random_step,
    random_texts,
    start,
)

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]

MODELS = {
    "llama": {"head_dim": 128, "num_attention_heads": 10, "hidden_size": 80, "initializer_range": 0.1},
    "gemma2": FLASHINFER_GEMMA,
}
TOLERANCE = {"float16": 0.03, "bfloat16": 0.25}  # in logprobs


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp(request.param), request.param, **MODELS[request.param])


def logprobs(runner):
    """The longest text is long enough for FlashInfer to split its keys between thread blocks."""
    return paged_logprobs(runner, random_texts((400, 70, 33, 5)))


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_flashinfer_equals_sdpa(model, dtype, monkeypatch):
    runner = start(model, "cuda", dtype=dtype, enforce_eager=True)
    monkeypatch.setattr(flashinfer, "why_unusable", lambda *arguments: "this is the reference")
    reference = start(model, "cuda", dtype=dtype)
    assert "FlashInfer" in runner.info.hardware and "SDPA" in reference.info.hardware
    torch.testing.assert_close(logprobs(runner), logprobs(reference), atol=TOLERANCE[dtype], rtol=0)


def test_graphs_equal_eager(model):
    runner, reference = (start(model, "cuda", dtype="float16", enforce_eager=eager) for eager in (False, True))
    assert runner._graphs and not reference._graphs
    torch.testing.assert_close(logprobs(runner), logprobs(reference), atol=TOLERANCE["float16"], rtol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("eager", [True, False])
def test_two_gpus_equal_one_until_a_rank_dies_in_a_step(model, eager):
    expected = logprobs(start(model, "cuda", dtype="float16", enforce_eager=True))
    with closing(start(model, "cuda", dtype="float16", enforce_eager=eager, tensor_parallel_size=2)) as runner:
        assert "FlashInfer" in runner.info.hardware and bool(runner._local._graphs) != eager
        torch.testing.assert_close(logprobs(runner), expected, atol=TOLERANCE["float16"], rtol=0)

        rank = runner._workers[0].process
        rank.send_signal(signal.SIGSTOP)  # rank 0 is then inside a collective when it dies
        threading.Timer(2, rank.kill).start()
        with pytest.raises(EngineError):
            logprobs(runner)
        assert not runner.healthy


def test_float32_equals_transformers(model):
    texts = random_texts()
    found = paged_logprobs(start(model, "cuda", dtype="float32"), texts)
    torch.testing.assert_close(found, dense_logprobs(model, texts), atol=1e-3, rtol=0)


def test_the_sampler_picks_on_the_gpu_what_it_picks_on_the_cpu(tiny_model):
    runner, reference, chance = start(tiny_model, "cuda", dtype="float32"), start(tiny_model), random.Random(0)
    for _ in range(150):
        assert_same_picks(runner, reference, *random_step(chance))


def test_speculation_gives_the_tokens_of_plain_decoding_in_float32(model):
    with open_rig(model, device="cuda", dtype="float32") as rig:
        assert_speculation_changes_nothing(rig, lambda requests: [Oracle(rig, requests, accuracy=0.7)])


def test_a_draft_model_under_graphs_departs_from_plain_decoding_only_at_near_ties(model):
    with open_rig(model, device="cuda", dtype="float16", speculative_model=model) as rig:
        assert "FlashInfer" in rig.info.runner.hardware
        requests = [rig.request(text, temperature=0, logprobs=2, ignore_eos=True) for text in random_texts()]
        core = rig.core(drafters=[])
        for reply, plain in zip(rig.run(core, requests), rig.baseline(*requests), strict=True):
            for token, entry in zip(reply.tokens, plain.logprobs, strict=True):
                if token != entry.token:
                    assert entry.top[0][1] - entry.top[1][1] < TOLERANCE["float16"]
                    break
        assert core.totals.speculation.accepted["draft_model"]


def test_the_cache_fills_the_share_of_memory_that_was_asked_for(model):
    runner = start(model, "cuda", gpu_memory_utilization=0.5)
    runner.allocate(runner.cache_bytes() // runner.info.page_bytes)
    free, total = torch.cuda.mem_get_info()
    runner.close()
    assert total / 2 - 4 * 2**30 < total - free <= total / 2
