"""Each GGUF type against the gguf package's own widening of it."""

import numpy as np
import pytest

from asyncspec.models.gguf.encodings import ENCODINGS
from asyncspec.runners.cpu._native import instruction_sets
from asyncspec.runners.cpu.runner import INSTRUCTION_SET_VARIABLE
from tests.runners.cpu.helpers import logprobs_of, mean_kl, native_runner, random_tokens
from tests.weights.gguf_files import tiny_llama, widened, write_gguf

TOKENS = random_tokens(20)
MIXED = [*ENCODINGS, "F16", "BF16", "F32"]


@pytest.mark.parametrize(
    ("kinds", "options"),
    [
        *(([kind], {}) for kind in ENCODINGS),
        (["Q4_0", "Q5_1", "MXFP4"], {"size": 96}),  # half of a group is padding
        (MIXED, {}),
        (MIXED[5:], {"experts": 3}),
    ],
    ids=lambda value: "+".join(value),
)
def test_a_file_keeps_its_exact_weights_on_every_instruction_set(kinds, options, tmp_path, monkeypatch):
    metadata, tensors = tiny_llama(*kinds, **options)
    path = write_gguf(tmp_path / "model.gguf", metadata, tensors)
    expected = logprobs_of(write_gguf(tmp_path / "wide.gguf", metadata, widened(tensors)), TOKENS)

    results = []
    for instruction_set in instruction_sets():
        monkeypatch.setenv(INSTRUCTION_SET_VARIABLE, instruction_set)
        np.testing.assert_array_equal(logprobs_of(path, TOKENS), expected)
        results.append(logprobs_of(path, TOKENS, quantization="int8"))
        np.testing.assert_array_equal(results[-1], results[0])
    assert mean_kl(expected, results[0]) < 0.001  # what rounding the activations costs
    assert mean_kl(expected, expected[::-1]) > 0.1


def test_int4_does_not_round_a_files_integers_again(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", *tiny_llama("Q4_K", "Q4_K", "Q6_K"))

    assert native_runner(path, quantization="int4").info.precision == "Q4_K + Q6_K"
    np.testing.assert_array_equal(*(logprobs_of(path, TOKENS, quantization=each) for each in ("int4", "int8")))


def test_a_rare_type_is_widened_to_int8_with_a_warning(tmp_path, caplog):
    metadata, tensors = tiny_llama("IQ2_XXS")
    wide = logprobs_of(write_gguf(tmp_path / "wide.gguf", metadata, widened(tensors)), TOKENS, quantization="int8")
    assert not caplog.text

    rare = logprobs_of(write_gguf(tmp_path / "model.gguf", metadata, tensors), TOKENS, quantization="int8")
    np.testing.assert_array_equal(rare, wide)
    assert "cannot hold IQ2_XXS, so those weights of model.gguf are widened to int8" in caplog.text
