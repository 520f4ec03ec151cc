"""The kernels against transformers in float32."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.models import save_tiny_model, smollm
from tests.runners.cpu.helpers import (
    ARTICLE,
    copy_model,
    log_softmax,
    logprobs_of,
    mean_kl,
    native_logprobs,
    native_runner,
    random_tokens,
    reference_model,
)
from tests.runners.cpu.variants import LLAMA3_ROPE, LONGROPE, MODELS


@pytest.mark.parametrize("name", MODELS)
def test_each_family_and_feature_agrees_with_transformers(name, variants):
    tokens = random_tokens(90)
    expected = log_softmax(reference_model(variants(name))(tokens))

    np.testing.assert_allclose(logprobs_of(variants(name), tokens, expected.shape[1]), expected, atol=2e-4)
    # A random router has near-ties, and Gemma 4's unscaled scores magnify any error.
    bound = 0.01 if MODELS[name][0].startswith(("qwen3_moe", "gemma4")) else 0.002
    if MODELS[name][0].startswith(("qwen3_5", "qwen3_next")):
        bound = 0.06  # so does the norm of a recurrent head's result, where that is small
    assert mean_kl(expected, logprobs_of(variants(name), tokens, expected.shape[1], "int8")) < bound


def test_longrope_takes_its_long_factors_only_for_a_long_context(tmp_path):
    model = save_tiny_model(tmp_path, "phi3", rope_parameters=LONGROPE, original_max_position_embeddings=32)
    tokens, reference = random_tokens(60), reference_model(model)
    short, long = (native_runner(model, quantization="none", max_model_len=length) for length in (None, 33))

    assert (short.info.max_positions, long.info.max_positions) == (32, 1024)
    np.testing.assert_allclose(native_logprobs(short, tokens[:32], 448), log_softmax(reference(tokens[:32])), atol=2e-4)
    np.testing.assert_allclose(native_logprobs(long, tokens, 448), log_softmax(reference(tokens)), atol=2e-4)


def test_a_tied_head_that_was_saved_with_other_values_is_kept(tiny_model, tmp_path):
    model = copy_model(tiny_model, tmp_path, tie_word_embeddings=True)
    expected = log_softmax(reference_model(model)(random_tokens(20)))

    np.testing.assert_allclose(logprobs_of(model, random_tokens(20)), expected, atol=2e-4)


def test_a_trained_model_agrees_with_transformers(smollm_tokenizer):
    tokens = smollm_tokenizer.encode(ARTICLE)
    expected = log_softmax(reference_model(smollm())(tokens))

    np.testing.assert_allclose(logprobs_of(smollm(), tokens[:20], expected.shape[1]), expected[:20], atol=1e-3)
    assert mean_kl(expected, logprobs_of(smollm(), tokens, expected.shape[1], "int8")) < 0.002


@pytest.mark.parametrize("dtypes", [[torch.bfloat16], [torch.float16], [torch.bfloat16, torch.float16, torch.float32]])
def test_narrow_and_mixed_weights_are_kept_exactly(dtypes, tiny_model, tmp_path):
    path = copy_model(tiny_model, tmp_path) / "model.safetensors"
    tensors = {name: value.to(dtypes[i % len(dtypes)]) for i, (name, value) in enumerate(load_file(path).items())}
    save_file(tensors, path)
    narrow = logprobs_of(tmp_path, random_tokens(20))
    save_file({name: value.float() for name, value in tensors.items()}, path)

    np.testing.assert_array_equal(narrow, logprobs_of(tmp_path, random_tokens(20)))


@pytest.mark.parametrize(
    ("name", "old"),
    [
        ("llama 3 rope", {"rope_scaling": LLAMA3_ROPE, "rope_theta": 500, "without": ["rope_parameters", "head_dim"]}),
        ("qwen2", {"rope_scaling": None, "without": ["rope_parameters", "layer_types"]}),
        ("llama", {"model_type": "mistral", "architectures": None, "sliding_window": None}),
        ("smollm3", {"without": ["rope_parameters", "layer_types", "no_rope_layers", "tie_word_embeddings"]}),
        ("mixtral", {"without": ["rope_parameters", "rms_norm_eps"]}),
        ("qwen3_moe", {"num_experts": 6, "without": ["num_local_experts"]}),
        ("gpt_oss", {"without": ["rope_parameters", "layer_types", "attention_bias", "swiglu_alpha"]}),
        (
            "phi3 with longrope",
            {"rope_scaling": LONGROPE | {"rope_type": "su"}, "rope_theta": 1e4, "without": ["rope_parameters"]},
        ),
        (
            "gemma3",
            {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 300.0}
            | {"sliding_window_pattern": 2, "without": ["rope_parameters", "layer_types"]},
        ),
        (
            "gemma4 with experts",
            {
                "global_head_dim": 48,
                "num_global_key_value_heads": 1,
                "without": ["per_layer_config", "rope_parameters"],
            },
        ),
    ],
)
def test_old_and_new_spellings_of_a_config_give_the_same_model(name, old, variants, tmp_path):
    tokens, respelled = random_tokens(40), copy_model(variants(name), tmp_path, **old)

    np.testing.assert_array_equal(logprobs_of(respelled, tokens), logprobs_of(variants(name), tokens))
