"""Models with Gated DeltaNet layers, against transformers' own forward pass."""

import json
import math
from importlib.util import find_spec

import pytest
import torch
from msgspec.structs import replace
from transformers import AutoConfig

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
from tests.runners.torch.interpreter import FLA, hybrid_logprobs, interpreting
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
    """Runs of similar lengths are padded to one, and long ones move to the end of the batch."""
    texts = random_texts((200, 7, 140, 9, 170, 75))
    found = paged_logprobs(start(hybrid), texts, chunks=(6, 7, 8, 66, 70, 100))
    torch.testing.assert_close(found, dense_logprobs(hybrid, texts), atol=5e-4, rtol=0)


def test_a_state_that_has_begun_can_be_timed_at_any_position(hybrid):
    runner = start(hybrid)
    step(runner, [Run([5] * 16, 0, [0], [], Sampling(), state=StateUse(0, 0, 16))])
    assert step(runner, [Run([5], 32, [0, 0, 1], [Row(0)], Sampling(), state=StateUse(0, 32, 33))])[0].tokens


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


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"num_hidden_layers": 2}, "no attention layer"),
        ({"attn_output_gate": False}, "attn_output_gate is False"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type is sigmoid"),
    ],
)
def test_what_cannot_be_served_is_refused_before_any_weights_are_read(tmp_path, settings, cause):
    AutoConfig.for_model("qwen3_5", text_config=settings).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=cause):
        start(str(tmp_path))


def test_a_multimodal_config_may_tie_the_head_outside_its_text_half(tmp_path):
    family, config = MODELS["qwen3_5 with vision"]
    folder, path = save_tiny_model(tmp_path, family, **config), tmp_path / "config.json"
    texts, written = random_texts([5]), json.loads(path.read_text())
    expected = dense_logprobs(folder, texts)
    del written["text_config"]["tie_word_embeddings"]
    path.write_text(json.dumps(written))
    torch.testing.assert_close(paged_logprobs(start(folder), texts), expected, atol=5e-4, rtol=0)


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
@pytest.mark.parametrize("name", ["fused_recurrent_kda_fwd", "chunk_gated_delta_rule"])
def test_a_kernel_that_fails_its_trial_is_not_used(hybrid, gpu_stand_ins, monkeypatch, caplog, name):
    right, chunked = getattr(stand_ins, name), name.startswith("chunk")

    def forgetful(*terms, initial_state, **options):
        return right(*terms, initial_state=torch.zeros_like(initial_state), **options)

    monkeypatch.setattr(stand_ins, name, forgetful)
    monkeypatch.setattr("asyncspec.runners.torch.recurrent.trial._LONGEST", 4)
    runner = start(hybrid, **ON_A_GPU)
    assert ("row by row" if chunked else "without CUDA graphs") in caplog.text
    assert_wanders_as_transformers(runner, hybrid, 0.03, lives=1)
    assert runner.info.hardware.endswith("FLA") == bool(Graph.replays) == chunked


@pytest.mark.slow
@pytest.mark.skipif(not (FLA.exists() or find_spec("fla")), reason="needs fla-core, which `make test` fetches")
def test_the_real_kernels_equal_transformers_under_the_interpreter(tmp_path):
    sizes = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_value_head_dim": 8}
    layers = {"num_hidden_layers": 2, "full_attention_interval": 2, "initializer_range": 0.1}
    folder, texts = save_tiny_model(tmp_path, "qwen3_5_text", **HYBRID | sizes | layers), random_texts((13, 4))
    with interpreting() as process:
        kernels, found = process.submit(hybrid_logprobs, folder, texts, (2, 9)).result()
    assert kernels.longest == 4
    torch.testing.assert_close(found, dense_logprobs(folder, texts), atol=0.03, rtol=0)
