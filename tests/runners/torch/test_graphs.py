"""The runner's GPU path, on the CPU: FlashInfer's real wrapper and our graphs, above the stand-ins."""

import os
import sys
from collections import Counter
from itertools import pairwise

import pytest
import torch

from asyncspec.runners.torch.flashinfer.attention import library
from asyncspec.runners.torch.graphs import buckets_for
from asyncspec.types.plan import Row, Run, Sampling, pages_for
from tests.cores import open_rig
from tests.models import save_tiny_model
from tests.runners.torch.driving import (
    FLASHINFER_GEMMA,
    assert_graphs_can_be_launched_ahead,
    dense_logprobs,
    paged_logprobs,
    random_texts,
    start,
    step,
)
from tests.runners.torch.stand_ins import Graph, Prefill, Small

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("gpu_stand_ins")]

SMALL = {"dtype": "float16", "max_num_batched_tokens": 24, "max_num_seqs": 4}
LLAMA = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.1}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"), max_position_embeddings=6000, **LLAMA)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("gemma"), "gemma2", **FLASHINFER_GEMMA)


def assert_serves(runner, folder, **options):
    texts = random_texts()
    found = paged_logprobs(runner, texts, **options)
    torch.testing.assert_close(found, dense_logprobs(folder, texts), atol=0.02, rtol=0)


def test_graphs_can_be_launched_ahead(llama, monkeypatch):
    with open_rig(llama, runner="torch", device="cpu", **SMALL) as rig:
        assert_graphs_can_be_launched_ahead(rig, monkeypatch)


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
    folder = save_tiny_model(
        tmp_path, "phi", hidden_size=128, num_attention_heads=2, rope_parameters=rope, initializer_range=0.1
    )
    assert_serves(start(folder, **SMALL), folder)
    assert "without CUDA graphs" in caplog.text


def test_a_head_size_that_flashinfer_lacks_uses_sdpa(tiny_model, caplog):
    assert "SDPA" in start(tiny_model, **SMALL).info.hardware
    assert "keys of size 16" in caplog.text


def test_float32_uses_sdpa(gemma, caplog):
    assert "SDPA" in start(gemma).info.hardware
    assert "only float16 and bfloat16" in caplog.text


def without_flashinfer(patch):
    library.cache_clear()
    patch.setitem(sys.modules, "flashinfer", None)


def cannot_compile(*arguments):
    raise RuntimeError("Could not find nvcc")


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (without_flashinfer, "is not installed"),
        (lambda patch: patch.setattr(Prefill, "__init__", cannot_compile), "Could not find nvcc"),
        (lambda patch: patch.setattr(Prefill, "paged_run", lambda *arguments: arguments[11].zero_()), "differed from"),
    ],
)
def test_a_missing_or_broken_flashinfer_uses_sdpa(gemma, monkeypatch, caplog, damage, reason):
    damage(monkeypatch)
    runner = start(gemma, **SMALL)
    assert "SDPA" in runner.info.hardware and reason in caplog.text
    assert_serves(runner, gemma)


def test_a_failed_build_shows_what_the_compiler_said(llama, monkeypatch, caplog, tmp_path):
    """FlashInfer words the error itself, from the output of a ninja that fails as the real one does."""
    said = "/usr/include/crt/host_config.h:143:2: error: #error -- unsupported GNU version!"
    command = "nvcc --generate-dependencies-with-compile " + "-isystem /some/include " * 100
    lines = ["ninja: Entering directory", *[f"[1/9] {command}", "a.cuh(7): warning #177-D: unused"] * 20]
    lines += ["FAILED: a.o", command, said, *[f"[2/9] {command}"] * 20, "ninja: build stopped: subcommand failed."]
    (tmp_path / "output").write_text("\n".join(lines))
    (tmp_path / "ninja").write_text(f"#!/bin/sh\ncat {tmp_path}/output\nexit 1\n")
    (tmp_path / "ninja").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    build = library().jit.cpp_ext.run_ninja
    monkeypatch.setattr(Prefill, "__init__", lambda *arguments: build(tmp_path, tmp_path / "build.ninja", False))
    start(llama, **SMALL)
    assert said in caplog.text and "-isystem" not in caplog.text


def test_a_gpu_on_which_fa3_fails_keeps_flashinfer(llama, gpu_stand_ins, monkeypatch, caplog):
    plan = Prefill.plan
    monkeypatch.setattr(
        Prefill, "plan", lambda self, *given: (plan if self.backend == "fa2" else cannot_compile)(self, *given)
    )
    runner = start(llama, **SMALL)
    assert "FlashInfer" in runner.info.hardware and "FA2 kernels alone" in caplog.text
    assert_serves(runner, llama, chunks=[70])


@pytest.mark.parametrize(
    ("name", "operator"),
    [
        ("rmsnorm", "norm"),
        ("fused_add_rmsnorm", "add_norm"),
        ("silu_and_mul", "activation"),
        ("apply_rope_pos_ids_cos_sin_cache", "rope"),
        ("append_paged_kv_cache", "cache_write"),
    ],
)
def test_an_operator_that_flashinfer_gets_wrong_runs_in_plain_torch(llama, monkeypatch, caplog, name, operator):
    monkeypatch.setattr(Small, name, lambda self, first, *others: first.zero_())
    runner = start(llama, **SMALL, enforce_eager=True)
    (warning,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert f"operator {operator} runs in plain torch" in warning
    assert_serves(runner, llama, chunks=[19])


def launches(graph):
    """The names of what it would have a GPU do. Views and new tensors are the host's work alone."""
    operators = [call[0] for call in graph.calls if not getattr(call[0], "is_view", False)]
    return Counter(name for operator in operators if "empty" not in (name := operator.__name__.split(".")[0]))


def test_a_llama_of_32_layers_takes_under_350_operators(tmp_path):
    folder = save_tiny_model(tmp_path, num_hidden_layers=32, **LLAMA)
    (graph,) = start(folder, dtype="float16", max_num_batched_tokens=1)._graphs._graphs
    counts = launches(graph.replay.__self__)
    assert {name: count for name, count in counts.items() if count >= 32} == {
        "linear": 4 * 32,
        "fused_add_rmsnorm": 2 * 32,
        "apply_rope_pos_ids_cos_sin_cache": 32,
        "append_paged_kv_cache": 32,
        "paged_run": 32,
        "silu_and_mul": 32,
    }
    assert counts.total() <= 335  # the rest of a step is the head and a dozen operators on indices


@pytest.mark.parametrize("family", ["llama", "cohere"])  # the second is not fused, and scales its logits
def test_under_a_graph_the_head_sees_only_the_rows_that_pick(tmp_path, family):
    folder = save_tiny_model(tmp_path, family, **LLAMA)
    runner, rows = start(folder, **SMALL), []
    assert_serves(runner, folder, chunks=[5])
    runner._model.lm_head.register_forward_hook(lambda module, inputs, logits: rows.append(len(logits)))
    chunk = Run([5] * 9, 0, [0], [], Sampling())
    drafted = Run([5, 6, 7, 8], 0, [1], [Row(0, forced=7), Row(1), Row(2)], Sampling())
    before = Graph.replays
    step(runner, [chunk])
    step(runner, [chunk, drafted])
    assert (rows, Graph.replays) == ([0, 2], before + 2)
    for graph in runner._graphs._graphs:
        results = [call[3] for call in graph.replay.__self__.calls if isinstance(call[3], torch.Tensor)]
        assert not [result for result in results if result.shape[-1:] == (448,)]


def test_decodes_and_drafts_get_the_small_tile_whatever_shares_their_step(llama, gpu_stand_ins):
    runner = start(llama, dtype="float16", max_num_batched_tokens=96, max_num_seqs=4)

    def chosen(*extents):
        gpu_stand_ins.plans.clear()
        runner.forward(
            [Run([5] * length, at, [0] * pages_for(at + length), [Row(0)], Sampling()) for at, length in extents]
        )
        return [(plan.graph, plan.backend, plan.tile, max(plan.lengths)) for plan in gpu_stand_ins.plans]

    assert chosen((0, 8)) == [(True, "fa2", 16, 8)]
    assert chosen((0, 80), (9, 1)) == [(True, "fa2", 16, 80)]  # a short prompt
    assert chosen((9, 1), (0, 200), (9, 4)) == [(False, "fa2", 16, 4), (False, "fa3", 128, 200)]
    runner.allocate(400)
    assert chosen((5000, 8)) == [(True, "fa2", 16, 8)]
    assert chosen((5000, 80), (9, 1)) == [(False, "fa2", 16, 1), (False, "fa3", 128, 80)]


def test_long_runs_among_short_ones_equal_transformers(llama):
    runner, texts = start(llama, **SMALL), random_texts((140, 30, 75, 9))
    found = paged_logprobs(runner, texts, chunks=(1, 3, 66))
    torch.testing.assert_close(found, dense_logprobs(llama, texts), atol=0.02, rtol=0)


@pytest.mark.parametrize(("tokens", "runs", "largest"), [(8192, 256, 512), (8192, 1000, 1024), (100, 1024, 100)])
def test_the_buckets_hold_a_decode_of_every_sequence_with_little_padding(tokens, runs, largest):
    buckets = buckets_for(tokens, runs)
    assert buckets[-1] == largest and len(buckets) < 25
    assert all(above <= 1.25 * below for below, above in pairwise(buckets) if below >= 128)


def test_sizing_the_cache_tries_the_largest_step_and_leaves_room_for_all_its_logits(llama, monkeypatch):
    runner, plans = start(llama, dtype="float32", max_num_batched_tokens=8192), []
    monkeypatch.setattr(runner, "forward", plans.append)
    monkeypatch.setattr(runner, "pick", lambda masks: list)
    figures = {"max_memory_allocated": 0, "memory_allocated": 0, "mem_get_info": (10 << 30, 10 << 30)}
    for name, figure in {**figures, "reset_peak_memory_stats": None}.items():
        monkeypatch.setattr(torch.cuda, name, lambda figure=figure: figure)
    room = runner._gpu_cache_bytes()
    (plan,) = plans
    sampled = sum(len(run.rows) for run in plan)
    assert [len(run.tokens) for run in plan] == [6000, 2192] and 0 < sampled <= 1024
    assert room == (8 << 30) - (8192 - sampled) * 448 * 4
