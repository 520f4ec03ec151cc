"""`make test-gpu`: models with Gated DeltaNet layers on the real kernels, with the released models' sizes of heads."""

from contextlib import closing

import pytest
import torch

from asyncspec.types.plan import Row, Run, Sampling, StateUse, pages_for
from tests.cores import Oracle, open_rig
from tests.models import save_tiny_model
from tests.runners.cpu.variants import HYBRID, HYBRID_EXPERTS
from tests.runners.torch.driving import (
    assert_graphs_can_be_launched_ahead,
    assert_speculation_changes_nothing,
    dense_logprobs,
    paged_logprobs,
    random_texts,
    start,
    wander,
)

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]

HEADS = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128, "initializer_range": 0.1}
MIXTURE = HYBRID_EXPERTS | {"num_experts": 2}  # both are chosen, so rounding cannot change the choice
MODELS = {"qwen3_5_text": HYBRID, "qwen3_5_moe_text": MIXTURE, "qwen3_next": MIXTURE}
TOLERANCE = {"float32": 2e-3, "float16": 0.06, "bfloat16": 0.5}  # in logprobs


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp(request.param), request.param, **MODELS[request.param] | HEADS)


def assert_equals_transformers(runner, model, dtype):
    texts, found = wander(runner, log_rows=6)
    torch.testing.assert_close(found, dense_logprobs(model, texts), atol=TOLERANCE[dtype], rtol=0)
    texts = random_texts((700, 9))  # the first is long enough for the chunked kernel
    found = paged_logprobs(runner, texts, chunks=[600])
    torch.testing.assert_close(found, dense_logprobs(model, texts), atol=TOLERANCE[dtype], rtol=0)


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_the_kernels_pass_their_trials_and_equal_transformers(model, dtype, caplog):
    runner = start(model, "cuda", dtype=dtype)
    assert runner.info.hardware.endswith("FLA") and "fla-core" not in caplog.text
    assert runner._graphs or dtype != "bfloat16"
    assert_equals_transformers(runner, model, dtype)


def test_plain_torch_equals_transformers(model, monkeypatch):
    monkeypatch.setattr("asyncspec.runners.torch.runner._wants_fla", lambda device: False)
    assert_equals_transformers(start(model, "cuda", dtype="float32"), model, "float32")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_equal_transformers(model):
    with closing(start(model, "cuda", dtype="float16", tensor_parallel_size=2)) as runner:
        assert_equals_transformers(runner, model, "float16")


@pytest.mark.parametrize("length", [1, 17, 600])
def test_forward_and_pick_return_while_the_device_is_busy(model, length):
    """Under a graph, under one with a save, and outside one."""
    state = StateUse(0, 0, length - 1, saves=((16, 0),) * (length > 16))
    plan = [Run([5] * length, 0, list(range(pages_for(length))), [Row(0)], Sampling(), state=state)]
    runner = start(model, "cuda", dtype="bfloat16")
    for _ in range(2):  # pinning new memory may wait, so the first round gives torch some to reuse
        torch.cuda.synchronize()
        torch.cuda._sleep(4 * 10**9)  # cycles
        busy = torch.cuda.current_stream().record_event()
        runner.forward(plan)
        runner.pick([[None]])
    assert not busy.query()


def test_speculation_gives_the_tokens_of_plain_decoding_in_float32(model):
    with open_rig(model, device="cuda", dtype="float32") as rig:
        assert_speculation_changes_nothing(rig, lambda requests: [Oracle(rig, requests, accuracy=0.7)])


@pytest.mark.parametrize("model", ["qwen3_5_text"], indirect=True)
def test_graphs_can_be_launched_ahead(model, monkeypatch):
    with open_rig(model, device="cuda", dtype="float16") as rig:
        assert_graphs_can_be_launched_ahead(rig, monkeypatch)
