"""The kernels against transformers in float32."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.models import SMOLLM, save_tiny_model
from tests.runners.cpu.helpers import (
    copy_model,
    log_softmax,
    native_logprobs,
    native_runner,
    random_tokens,
    reference_model,
)

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
SLIDING = {"use_sliding_window": True, "sliding_window": 21}
MODELS = {
    "llama": ("llama", {}),
    "tied head": ("llama", {"tie_word_embeddings": True}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama 3 rope": ("llama", {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 500.0}}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}}),
    "shards": ("llama", {"max_shard_size": "60KB", "num_key_value_heads": 4}),
    "odd sizes": (
        "llama",
        {"hidden_size": 70, "intermediate_size": 99, "num_attention_heads": 7, "num_key_value_heads": 1}
        | {"vocab_size": 333},
    ),
    "mistral": ("mistral", {"sliding_window": 21}),
    "mistral without a window": ("mistral", {"sliding_window": None, "head_dim": 24}),
    "qwen2": ("qwen2", SLIDING | {"max_window_layers": 1}),
    "qwen3": ("qwen3", SLIDING | {"head_dim": 80, "layer_types": ["sliding_attention", "full_attention"]}),
}
ARTICLE = (
    "<|im_start|>user\nWho was Ada Lovelace? Reply in JSON.<|im_end|>\n<|im_start|>assistant\n"
    '{"name": "Ada Lovelace", "born": 1815, "summary": "An English mathematician who wrote notes on a mechanical '
    'computer, and saw that it could work on more than numbers."}<|im_end|>'
)


def mean_kl(expected, actual):
    return (np.exp(expected) * (expected - actual)).sum(-1).mean()


def logprobs_of(model, tokens, vocab_size=448, quantization="none"):
    return native_logprobs(native_runner(model, quantization=quantization), tokens, vocab_size)


@pytest.mark.parametrize("name", MODELS)
def test_each_family_and_feature_agrees_with_transformers(name, tmp_path):
    family, options = MODELS[name]
    model = save_tiny_model(tmp_path, family, initializer_range=0.12, **options)
    tokens = random_tokens(90)
    expected = log_softmax(reference_model(model)(tokens))

    np.testing.assert_allclose(logprobs_of(model, tokens, expected.shape[1]), expected, atol=1e-4)
    assert mean_kl(expected, logprobs_of(model, tokens, expected.shape[1], "int8")) < 0.002


def test_a_trained_model_agrees_with_transformers(smollm_tokenizer):
    tokens = smollm_tokenizer.encode(ARTICLE)
    expected = log_softmax(reference_model(SMOLLM)(tokens))

    np.testing.assert_allclose(logprobs_of(SMOLLM, tokens[:20], expected.shape[1]), expected[:20], atol=1e-3)
    assert mean_kl(expected, logprobs_of(SMOLLM, tokens, expected.shape[1], "int8")) < 0.002


@pytest.mark.parametrize("dtypes", [[torch.bfloat16], [torch.float16], [torch.bfloat16, torch.float16, torch.float32]])
def test_narrow_and_mixed_weights_are_kept_exactly(dtypes, tiny_model, tmp_path):
    path = copy_model(tiny_model, tmp_path) / "model.safetensors"
    tensors = {name: value.to(dtypes[i % len(dtypes)]) for i, (name, value) in enumerate(load_file(path).items())}
    save_file(tensors, path)
    narrow = logprobs_of(tmp_path, random_tokens(20))
    save_file({name: value.float() for name, value in tensors.items()}, path)

    np.testing.assert_array_equal(narrow, logprobs_of(tmp_path, random_tokens(20)))


@pytest.mark.parametrize(
    ("family", "new", "old"),
    [
        (
            "llama",
            {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 500.0}},
            {"rope_scaling": LLAMA3_ROPE, "rope_theta": 500, "without": ["rope_parameters", "head_dim"]},
        ),
        (
            "qwen2",
            SLIDING | {"max_window_layers": 1},
            {"rope_scaling": None, "without": ["rope_parameters", "layer_types"]},
        ),
        ("qwen2", {"max_window_layers": 0}, {"sliding_window": 4, "without": ["layer_types"]}),
    ],
)
def test_old_and_new_spellings_of_a_config_give_the_same_model(family, new, old, tmp_path):
    model = save_tiny_model(tmp_path / "new", family, **new)
    respelled = copy_model(model, tmp_path / "old", **old)

    np.testing.assert_array_equal(logprobs_of(respelled, random_tokens(40)), logprobs_of(model, random_tokens(40)))
