"""Model families against transformers' own forward pass, and the refusals."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from asyncspec.types.errors import StartupError
from asyncspec.types.plan import Row, Run, Sampling
from tests.models import save_tiny_model
from tests.runners.torch.driving import GEMMA, dense_logprobs, paged_logprobs, random_texts, start, step

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 12}
FAMILIES = {
    "gemma2": GEMMA,
    "phi": {},
    "mixtral": EXPERTS,
    "phimoe": EXPERTS | {"sliding_window": 20},
    "gpt_oss": EXPERTS | {"head_dim": 16, "sliding_window": 20},  # attention sinks
    "deepseek_v3": LATENT | {"num_key_value_heads": 4},  # keys and values of different sizes
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.4},
    "stablelm": {},  # passes no keyword arguments down to attention
}


def assert_equals_transformers(runner, folder, texts, tolerance=2e-4):
    torch.testing.assert_close(paged_logprobs(runner, texts), dense_logprobs(folder, texts), atol=tolerance, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_ragged_paged_steps_equal_transformers(tmp_path, family):
    folder = save_tiny_model(tmp_path, family, **FAMILIES[family])
    assert_equals_transformers(start(folder), folder, random_texts())


@pytest.mark.slow
def test_distilgpt2_equals_transformers():
    name = "distilbert/distilgpt2"
    assert_equals_transformers(start(name, vocab_size=50257), name, random_texts((24, 5)), 1e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.3), ("float16", 0.04)])
def test_half_precision_is_close_and_halves_the_pages(tiny_model, dtype, tolerance):
    runner = start(tiny_model, dtype=dtype)
    assert (runner.info.precision, runner.info.page_bytes) == (dtype, 16 * 2 * 2 * 2 * 16 * 2)
    assert_equals_transformers(runner, tiny_model, random_texts(), tolerance)


@pytest.mark.parametrize("family", ["llama", "phi"])  # the second is not fused
def test_only_rows_that_need_logits_get_them(tmp_path, family):
    runner = start(save_tiny_model(tmp_path, family))
    counts = []
    runner._model.lm_head.register_forward_hook(lambda module, inputs, logits: counts.append(logits.shape[-2]))
    chunk = Run([5] * 9, 0, [0], [], Sampling())
    drafted = Run([5, 6, 7, 8], 0, [1], [Row(0, forced=7), Row(1, forced=8), Row(2)], Sampling())
    step(runner, [chunk])
    step(runner, [chunk, drafted])
    assert counts == [0, 1]


def test_a_model_smaller_than_the_tokenizer_never_picks_the_missing_ids(tiny_model):
    run = Run([5, 470], 0, [0], [Row(0)], Sampling(logit_bias={470: 100.0}))
    assert step(start(tiny_model, vocab_size=480), [run])[0].tokens[0] < 448


@pytest.mark.parametrize(("max_model_len", "max_positions", "lengths"), [(None, 32, (32, 9)), (128, 1024, (70, 40))])
def test_longrope_keeps_one_set_of_factors_whatever_is_in_the_batch(tmp_path, max_model_len, max_positions, lengths):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    folder = save_tiny_model(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=32)
    runner = start(folder, max_model_len=max_model_len)
    assert runner.info.max_positions == max_positions
    assert_equals_transformers(runner, folder, random_texts(lengths))


@pytest.mark.parametrize(("max_model_len", "max_positions"), [(None, 64), (200, 200), (999, 256)])
def test_yarn_reaches_past_the_stated_context_on_request(tmp_path, max_model_len, max_positions):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
    folder = save_tiny_model(tmp_path, rope_parameters=rope, max_position_embeddings=64)
    assert start(folder, max_model_len=max_model_len).info.max_positions == max_positions


@pytest.mark.parametrize(
    ("family", "cause"),
    [
        ("t5", "encoder-decoder"),
        ("mamba", "state-space"),
        ("jamba", "state-space"),
        ("olmo_hybrid", "linear_attention"),
        ("minimax", "linear_attention"),
        ("deepseek_v32", "indexed_attention layers"),
        ("bloom", "attention interface"),
    ],
)
def test_what_pages_cannot_serve_is_refused_before_any_weights_are_read(tmp_path, family, cause):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=rf"\({family}\): .*{cause}"):
        start(str(tmp_path))


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("bert", {"pad_token_id": 0}, "not causal"),
        ("doge", {}, "its own attention_mask"),
        ("bart", {"decoder_layers": 1, "decoder_ffn_dim": 32, "pad_token_id": 0}, "ignores position ids"),
    ],
)
def test_a_model_that_would_give_wrong_answers_is_refused(tmp_path, family, settings, cause):
    with pytest.raises(StartupError, match=cause):
        start(save_tiny_model(tmp_path, family, **settings))


def rewrite_weights(folder, change):
    path = Path(folder, "model.safetensors")
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    change(weights)
    save_file(weights, path, {"format": "pt"})


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda weights: weights.pop("model.norm.weight"), r"lacks the weight model\.norm\.weight"),
        (lambda weights: weights["model.norm.weight"].fill_(torch.nan), "logits are not numbers"),
    ],
)
def test_damaged_weights_are_refused(tmp_path, damage, cause):
    folder = save_tiny_model(tmp_path)
    rewrite_weights(folder, damage)
    with pytest.raises(StartupError, match=cause):
        start(folder)


def test_a_step_with_nan_logits_fails_and_leaves_its_pages_usable(tmp_path):
    folder = save_tiny_model(tmp_path)
    rewrite_weights(folder, lambda weights: weights["model.embed_tokens.weight"][99].fill_(torch.nan))
    runner = start(folder)
    valid = [Run([5, 6], 0, [0], [Row(0)], Sampling(logprobs=1))]
    before = step(runner, valid)
    with pytest.raises(ValueError, match="not numbers"):
        step(runner, [Run([99] * 8, 0, [0], [Row(0)], Sampling())])
    assert step(runner, valid) == before
