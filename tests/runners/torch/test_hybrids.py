"""Models with Gated DeltaNet layers, against transformers' own forward pass."""

import math

import pytest
import torch
from msgspec.structs import replace

from asyncspec.runners.torch.recurrent.states import States
from asyncspec.types.errors import StartupError
from asyncspec.types.plan import Row, Run, Sampling, StateUse
from tests.cores import open_rig
from tests.models import save_tiny_model
from tests.runners.cpu.variants import HYBRID, MODELS
from tests.runners.torch import stand_ins
from tests.runners.torch.driving import (
    LIVE,
    SAVED,
    assert_graphs_can_be_launched_ahead,
    dense_logprobs,
    paged_logprobs,
    random_texts,
    start,
    step,
    wander,
)
from tests.runners.torch.stand_ins import Graph

HYBRIDS = [name for name in MODELS if name.startswith(("qwen3_5", "qwen3_next"))]
LOG_ROWS = 6
LOGGING = {"num_speculative_tokens": LOG_ROWS - 1}
ON_A_GPU = LOGGING | {"dtype": "float16", "max_num_batched_tokens": 16, "max_num_seqs": 4}


@pytest.fixture(autouse=True)
def stale_memory(monkeypatch):
    """Whatever was never written holds NaN."""
    new_empty, create = torch.Tensor.new_empty, States.create

    def stale(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "new_empty", lambda *shape, **kind: new_empty(*shape, **kind).fill_(math.nan))
            create(*arguments)

    monkeypatch.setattr(States, "create", stale)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """With the released models' size of attention heads."""
    layers = {"num_hidden_layers": 3, "full_attention_interval": 3, "head_dim": 256, "initializer_range": 0.1}
    return save_tiny_model(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text", **HYBRID | layers)


def assert_wanders_as_transformers(runner, folder, tolerance=5e-4, log_rows=LOG_ROWS, **options):
    texts, found = wander(runner, log_rows, **options)
    torch.testing.assert_close(found, dense_logprobs(folder, texts), atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", HYBRIDS)
def test_chunks_rollbacks_saves_and_sources_equal_transformers(tmp_path, name):
    family, config = MODELS[name]
    folder = save_tiny_model(tmp_path, family, **config)
    assert_wanders_as_transformers(start(folder, **LOGGING), folder, seed=HYBRIDS.index(name))


@pytest.mark.parametrize(("settings", "log_rows"), [({"speculation": "off"}, 1), ({"num_speculative_tokens": 39}, 40)])
def test_a_log_of_one_row_and_one_that_spans_pages_equal_transformers(hybrid, settings, log_rows):
    assert_wanders_as_transformers(start(hybrid, **settings), hybrid, log_rows=log_rows)


def test_long_runs_among_short_ones_equal_transformers(hybrid):
    texts = random_texts((200, 30, 140, 9))
    found = paged_logprobs(start(hybrid), texts, chunks=(1, 3, 66, 130))
    torch.testing.assert_close(found, dense_logprobs(hybrid, texts), atol=5e-4, rtol=0)


def test_pages_are_for_attention_alone_and_a_state_stays_float32(hybrid):
    runner = start(hybrid, dtype="bfloat16", **LOGGING)
    info, row_bytes = runner.info, 2 * (2 * 2 * 16 + 4 * 16 + 2 * 4)
    assert info.page_bytes == 16 * 2 * 2 * 256 * 2
    assert (info.state_bytes, info.log_bytes) == (2 * (4 * 16 * 16 * 4 + 3 * row_bytes), 2 * LOG_ROWS * row_bytes)
    held = runner._states._states.nbytes + runner._states._rows.nbytes
    assert held == (LIVE + SAVED + 2) * info.state_bytes + (LIVE + 1) * info.log_bytes


def test_a_state_that_breaks_the_rules_fails_its_step_alone(hybrid):
    runner = start(hybrid, **LOGGING)
    step(runner, [Run([5] * 16, 0, [0], [], Sampling(), state=StateUse(0, 0, 14))])
    valid = Run([6] * 7, 16, [0, 1], [Row(0)], Sampling(), state=StateUse(0, 14, 17))
    changes = [{"live": -1}, {"live": LIVE + 1}, {"since": 9}, {"since": 17}, {"until": 16}, {"until": 24}]
    changes += [{"source": 0}, {"since": 16, "source": SAVED}, {"saves": ((32, 0),)}, {"saves": ((16, SAVED),)}]
    for state in [None, *(replace(valid.state, **change) for change in changes)]:
        with pytest.raises(ValueError, match="no state, or one that"):
            runner.forward([replace(valid, state=state)])
    assert step(runner, [valid])[0].tokens


def test_a_model_without_an_attention_layer_is_refused(tmp_path):
    with pytest.raises(StartupError, match="no attention layer"):
        start(save_tiny_model(tmp_path, "qwen3_5_text", **HYBRID | {"num_hidden_layers": 2}))


@pytest.mark.slow
def test_graphs_and_the_steps_too_large_for_them_equal_transformers(hybrid, gpu_stand_ins):
    runner = start(hybrid, **ON_A_GPU)
    assert runner.info.hardware.endswith("FlashInfer, FLA")
    assert_wanders_as_transformers(runner, hybrid, 0.03)
    assert Graph.replays > 10


@pytest.mark.slow
def test_graphs_can_be_launched_ahead(hybrid, gpu_stand_ins, monkeypatch):
    with open_rig(hybrid, runner="torch", device="cpu", **ON_A_GPU | {"max_num_batched_tokens": 24}) as rig:
        assert_graphs_can_be_launched_ahead(rig, monkeypatch)


@pytest.mark.slow
def test_a_kernel_that_fails_its_trial_leaves_plain_torch_without_graphs(hybrid, gpu_stand_ins, monkeypatch, caplog):
    rule = stand_ins._delta_rule
    monkeypatch.setattr(stand_ins, "_delta_rule", lambda *given: rule(*given[:3], False, *given[4:]))  # never writes
    runner = start(hybrid, **ON_A_GPU)
    assert runner.info.hardware.endswith("FlashInfer") and "because fla-core differed" in caplog.text
    assert_wanders_as_transformers(runner, hybrid, 0.03, lives=1)
    assert not Graph.replays
