"""`make test-gpu`: what only a GPU can check. The models are random, so nothing is downloaded."""

import random
import signal
import threading
from contextlib import closing

import pytest
import torch

from asyncspec.runners.torch.flashinfer.operators import FLASHINFER
from asyncspec.types.errors import EngineError
from asyncspec.types.plan import Row, Run, Sampling, pages_for
from tests.cores import Oracle, open_rig
from tests.models import save_tiny_model
from tests.runners.torch.driving import (
    FLASHINFER_GEMMA,
    assert_graphs_can_be_launched_ahead,
    assert_parts_only_at_near_ties,
    assert_same_picks,
    assert_speculation_changes_nothing,
    dense_logprobs,
    paged_logprobs,
    random_step,
    random_texts,
    start,
    step,
)

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]

MODELS = {
    "llama": {"head_dim": 128, "num_attention_heads": 10, "hidden_size": 80, "initializer_range": 0.1},
    "gemma2": FLASHINFER_GEMMA,
    "qwen3": {"head_dim": 128, "initializer_range": 0.1},
}
TOLERANCE = {"float16": 0.03, "bfloat16": 0.25}  # in logprobs


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp(request.param), request.param, **MODELS[request.param])


def logprobs(runner):
    """The longest text is long enough for FlashInfer to split its keys between thread blocks. The longest
    chunk goes to FA3 on Hopper, outside a graph."""
    return paged_logprobs(runner, random_texts((400, 70, 33, 5)), chunks=(1, 1, 2, 5, 19, 100))


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_flashinfer_passes_every_trial_and_equals_plain_torch(model, dtype, monkeypatch, caplog):
    runner = start(model, "cuda", dtype=dtype, enforce_eager=True)
    assert runner._forward._decoder.operators == FLASHINFER and "FA2 kernels alone" not in caplog.text
    monkeypatch.setattr("asyncspec.runners.torch.runner._wants_flashinfer", lambda device: False)
    reference = start(model, "cuda", dtype=dtype)
    assert "FlashInfer" in runner.info.hardware and "SDPA" in reference.info.hardware
    torch.testing.assert_close(logprobs(runner), logprobs(reference), atol=TOLERANCE[dtype], rtol=0)


def prompt(length):
    return Run([5] * length, 0, list(range(pages_for(length))), [Row(0)], Sampling())


def kernels_of(runner, plan):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step(runner, plan)
    return " ".join(event.name for event in profile.events())


def test_decodes_stay_on_fa2_beside_a_prefill_that_hopper_runs_on_fa3(model):
    runner = start(model, "cuda", dtype="float16", enforce_eager=True)
    kernels = kernels_of(runner, [Run([5], 0, [40], [Row(0)], Sampling()), prompt(200)])
    assert "BatchPrefillWithPagedKVCacheKernel" in kernels
    assert ("PrefillWithKVCacheKernel" in kernels) == (torch.cuda.get_device_capability()[0] == 9)


def test_sdpa_launches_nothing_of_cudnn(tiny_model):
    kernels = kernels_of(start(tiny_model, "cuda", dtype="bfloat16"), [prompt(200)])
    assert "fmha" in kernels and "cudnn" not in kernels.lower()


@pytest.mark.parametrize(("dtype", "length"), [("float16", 1), ("float16", 600), ("float32", 1)])
def test_forward_and_pick_return_while_the_device_is_busy(model, dtype, length):
    """Under a graph, outside one, and on SDPA."""
    runner, plan = start(model, "cuda", dtype=dtype), [prompt(length)]
    for _ in range(2):  # pinning new memory may wait, so the first round gives torch some to reuse
        torch.cuda.synchronize()
        torch.cuda._sleep(4 * 10**9)  # cycles
        busy = torch.cuda.current_stream().record_event()
        runner.forward(plan)
        runner.pick([[None]])
        runner.forward(plan)
    assert not busy.query()


def test_a_bucket_too_large_to_split_keys_equals_eager(tmp_path):
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    folder = save_tiny_model(tmp_path, **heads, initializer_range=0.1)
    texts = random_texts([120] * 6)
    graphs, eager = (start(folder, "cuda", dtype="float16", enforce_eager=eager) for eager in (False, True))
    assert not graphs._graphs._graphs[-1].backend.split_keys
    found, expected = (paged_logprobs(runner, texts, chunks=(45, 60)) for runner in (graphs, eager))
    torch.testing.assert_close(found, expected, atol=TOLERANCE["float16"], rtol=0)


def test_joining_projections_takes_no_more_memory_than_a_layer(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 8192, "num_hidden_layers": 8, "initializer_range": 0.02}
    folder = save_tiny_model(tmp_path, **sizes)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    runner = start(folder, "cuda", dtype="float32")
    assert runner._forward._decoder
    assert torch.cuda.max_memory_reserved() - before < 1.3 * runner.info.weight_bytes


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
        assert_parts_only_at_near_ties(rig.run(core, requests), rig.baseline(*requests), TOLERANCE["float16"])
        assert core.totals.speculation.accepted["draft_model"]


def test_graphs_can_be_launched_ahead(model, monkeypatch):
    with open_rig(model, device="cuda", dtype="float16") as rig:
        assert_graphs_can_be_launched_ahead(rig, monkeypatch)


def test_the_cache_fills_the_share_of_memory_that_was_asked_for(model):
    runner = start(model, "cuda", gpu_memory_utilization=0.5)
    runner.allocate(runner.cache_bytes() // runner.info.page_bytes)
    free, total = torch.cuda.mem_get_info()
    runner.close()
    assert total / 2 - 4 * 2**30 < total - free <= total / 2
