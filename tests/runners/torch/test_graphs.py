"""The runner's GPU path, on the CPU: FlashInfer's real wrapper and our graphs, above the stand-ins."""

import sys

import pytest
import torch

from asyncspec.types.plan import Row, Run, Sampling
from tests.models import save_tiny_model
from tests.runners.torch.driving import FLASHINFER_GEMMA, dense_logprobs, paged_logprobs, random_texts, start, step
from tests.runners.torch.stand_ins import Graph, Kernel

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("gpu_stand_ins")]

SMALL = {"dtype": "float16", "max_num_batched_tokens": 24, "max_num_seqs": 4}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("gemma"), "gemma2", **FLASHINFER_GEMMA)


def assert_serves(runner, folder):
    texts = random_texts()
    torch.testing.assert_close(paged_logprobs(runner, texts), dense_logprobs(folder, texts), atol=0.02, rtol=0)


def test_padded_graphs_and_the_steps_too_large_for_them_equal_transformers(gemma):
    runner = start(gemma, **SMALL)
    assert "FlashInfer" in runner.info.hardware
    assert_serves(runner, gemma)
    assert Graph.replays > 5


def test_enforce_eager_replays_nothing(gemma):
    runner = start(gemma, **SMALL, enforce_eager=True)
    assert_serves(runner, gemma)
    assert "FlashInfer" in runner.info.hardware
    assert Graph.replays == 0


@pytest.mark.parametrize("lengths", [[1], [3], [1, 1, 1], [1, 1, 1, 1], [2, 1, 1, 1], [17, 1, 5], [6, 6, 6, 6]])
def test_every_batch_within_the_limits_has_a_graph_that_picks_as_eager_does(gemma, lengths):
    plan = [
        Run(text[:-1], 0, [2 * run, 2 * run + 1][: -(-length // 16)], [Row(run)] * (run != 1), Sampling(logprobs=2))
        for run, (length, text) in enumerate(zip(lengths, random_texts(lengths), strict=True))
    ]
    expected = step(start(gemma, **SMALL, enforce_eager=True), plan)
    runner = start(gemma, **SMALL)
    before = Graph.replays
    assert [picks.tokens for picks in step(runner, plan)] == [picks.tokens for picks in expected]
    assert Graph.replays == before + 1


def test_a_model_that_waits_for_the_device_runs_without_graphs(tmp_path, caplog):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    folder = save_tiny_model(tmp_path, head_dim=64, rope_parameters=rope, initializer_range=0.1)
    assert_serves(start(folder, **SMALL), folder)
    assert "without CUDA graphs" in caplog.text


def test_a_head_size_that_flashinfer_lacks_uses_sdpa(tiny_model, caplog):
    assert "SDPA" in start(tiny_model, **SMALL).info.hardware
    assert "keys of size 16" in caplog.text


def test_float32_uses_sdpa(gemma, caplog):
    assert "SDPA" in start(gemma).info.hardware
    assert "only float16 and bfloat16" in caplog.text


def cannot_compile(*arguments):
    raise RuntimeError("Could not find nvcc")


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda patch: patch.setitem(sys.modules, "flashinfer", None), "is not installed"),
        (lambda patch: patch.setattr(Kernel, "__init__", cannot_compile), "Could not find nvcc"),
        (lambda patch: patch.setattr(Kernel, "paged_run", lambda *arguments: None), "differed from SDPA's"),
    ],
)
def test_a_missing_or_broken_flashinfer_uses_sdpa(gemma, monkeypatch, caplog, damage, reason):
    damage(monkeypatch)
    assert_serves(start(gemma, **SMALL), gemma)
    assert reason in caplog.text
