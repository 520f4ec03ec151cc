"""What llama.cpp's converter makes of each family is the model that it was made from."""

import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from asyncspec import LLM, SamplingParams, StartupError
from asyncspec.models.families.registry import FAMILIES
from asyncspec.models.gguf.encodings import ENCODINGS
from tests.models import save_tiny_model
from tests.runners.cpu.helpers import logprobs_of, mean_kl, native_logprobs, native_runner, random_tokens
from tests.runners.cpu.variants import MODELS
from tests.weights.gguf_files import LLAMA_CPP, needs_llama_cpp, random_weight, read_gguf, widened, write_gguf

pytestmark = [pytest.mark.slow, needs_llama_cpp]

VOCAB = 400  # the tokenizer's, since the converter drops Gemma's padding
NO_WINDOW = {"sliding_window": None, "use_sliding_window": False, "layer_types": None}
# A GGUF file cannot state some settings, so here they have the values that llama.cpp assumes.
CHANGES = {
    **{name: {} for name in ("llama", "tied head", "biases", "llama 3 rope", "linear rope", "yarn")},
    **{name: {} for name in ("mistral without a window", "granite", "granitemoe", "smollm3 with a list")},
    **{name: {} for name in ("phi3", "phi3 with longrope", "gemma4 with experts")},
    **dict.fromkeys(("qwen2", "qwen3", "mixtral"), NO_WINDOW),
    "qwen3_moe": {"mlp_only_layers": []},
    **{name: {} for name in ("qwen3_5", "qwen3_5 with odd sizes", "qwen3_5_moe")},
    "qwen3_5 with vision": {"text_config": MODELS["qwen3_5 with vision"][1]["text_config"] | {"vocab_size": VOCAB}},
    "qwen3_next": {"hidden_size": 256, "linear_value_head_dim": 64, "initializer_range": 0.06},  # so that any type fits
    "gemma4": {"vocab_size_per_layer_input": VOCAB},
    "gpt_oss": {"swiglu_limit": 7.0},
    "gemma3": {"query_pre_attn_scalar": 24, "num_hidden_layers": 7, "layer_types": None},
}
ON_TORCH = ["biases", "llama 3 rope", "linear rope", "yarn", "phi3 with longrope", "qwen2", "qwen3_moe", "gemma3"]
ON_TORCH += ["qwen3_5 with vision", "qwen3_5_moe"]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folders = {}
    for name, changes in CHANGES.items():
        family, options = MODELS[name]
        options = {"initializer_range": 0.12, "vocab_size": VOCAB} | options | changes
        folders[name] = Path(save_tiny_model(tmp_path_factory.mktemp(family), family, **options))
    subprocess.run([sys.executable, Path(__file__).with_name("convert.py"), LLAMA_CPP, *folders.values()], check=True)
    return folders


def test_every_family_is_among_them():
    assert {MODELS[name][0] for name in CHANGES} >= FAMILIES.keys()


@pytest.mark.parametrize("file", ["plain.gguf", "fused.gguf"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_converted_model_gives_the_same_logprobs(name, file, converted):
    tokens = random_tokens(60)

    np.testing.assert_allclose(
        logprobs_of(converted[name] / file, tokens, VOCAB), logprobs_of(converted[name], tokens, VOCAB), atol=2e-4
    )


@pytest.mark.parametrize("file", ["plain.gguf", "fused.gguf"])
def test_a_hybrid_keeps_its_exact_weights_in_any_mixture_of_types(file, converted, tmp_path):
    metadata, tensors = read_gguf(converted["qwen3_next"] / file)
    rng, kinds, tokens = np.random.default_rng(0), itertools.cycle([*ENCODINGS, "BF16"]), random_tokens(20)
    for name, (data, _) in tensors.items():
        if data.ndim > 1 and data.shape[-1] == 256 and "ffn_gate_inp" not in name:
            tensors[name] = random_weight(rng, next(kinds), data.shape)
    path = write_gguf(tmp_path / "model.gguf", metadata, tensors)
    expected = logprobs_of(write_gguf(tmp_path / "wide.gguf", metadata, widened(tensors)), tokens, VOCAB)

    np.testing.assert_array_equal(logprobs_of(path, tokens, VOCAB), expected)
    assert mean_kl(expected, logprobs_of(path, tokens, VOCAB, "int8")) < 0.01  # a random router has near-ties


def test_a_hybrid_may_state_only_an_interval_and_hold_one_row_as_a_vector(converted, tmp_path):
    path, tokens = converted["qwen3_next"] / "plain.gguf", random_tokens(20)
    metadata, tensors = read_gguf(path)
    del metadata["qwen3next.attention.recurrent_layers"]
    tensors |= {name: (data[0], kind) for name, (data, kind) in tensors.items() if "gate_inp_shexp" in name}
    older = write_gguf(tmp_path / "older.gguf", metadata, tensors)

    np.testing.assert_array_equal(logprobs_of(older, tokens, VOCAB), logprobs_of(path, tokens, VOCAB))


def prompt_logprobs(folder, runner, **options):
    options |= {"runner": runner, "quantization": "none", "kv_cache_tokens": 1024, "tokenizer": folder}
    with LLM(folder / "plain.gguf", **options) as llm:
        (output,) = llm.generate(random_tokens(60), SamplingParams(max_tokens=1, prompt_logprobs=0))
    return [each.logprob for position in output.prompt_logprobs[1:] for each in position.values()]


@pytest.mark.parametrize("name", ON_TORCH)
def test_the_torch_runner_gives_them_too(name, converted):
    np.testing.assert_allclose(*(prompt_logprobs(converted[name], runner) for runner in ("torch", "native")), atol=2e-4)


def test_the_torch_runner_leaves_merged_projections_to_the_kernels(converted):
    with pytest.raises(StartupError, match="attn_qkv_gate tensors; pass --runner native"):
        LLM(converted["qwen3_5"] / "fused.gguf", tokenizer=converted["qwen3_5"], runner="torch")


@pytest.mark.parametrize("runner", ["torch", "native"])
def test_an_override_equals_a_file_that_says_so(converted, runner):
    overridden = prompt_logprobs(converted["llama"], runner, rope_scaling={"type": "linear", "factor": 4.0})
    np.testing.assert_allclose(overridden, prompt_logprobs(converted["linear rope"], "native"), atol=2e-4)


def test_a_long_context_takes_the_long_factors(converted):
    folder, tokens = converted["phi3 with longrope"], random_tokens(20)
    runners = [
        native_runner(model, quantization="none", max_model_len=300) for model in (folder, folder / "plain.gguf")
    ]

    np.testing.assert_allclose(*(native_logprobs(runner, tokens, VOCAB) for runner in runners), atol=2e-4)
    assert native_runner(folder / "plain.gguf").info.max_positions == 256
