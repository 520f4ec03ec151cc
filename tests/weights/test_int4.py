"""Our own four bits, and the cache of them."""

import os
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from asyncspec.models.kept import FOLDER_VARIABLE
from tests.models import smollm
from tests.runners.cpu.helpers import ARTICLE, copy_model, logprobs_of, mean_kl, native_runner, random_tokens

TOKENS = random_tokens(10)


def test_a_trained_model_stays_close_to_its_exact_weights(smollm_tokenizer):
    tokens, size = smollm_tokenizer.encode(ARTICLE), smollm_tokenizer.vocab_size

    assert mean_kl(*(logprobs_of(smollm(), tokens, size, quantization) for quantization in ("none", "int4"))) < 0.05


@pytest.mark.slow
def test_a_model_is_nearly_as_large_as_its_q4_k_m_file():
    file_bytes = 105_454_112  # from llama.cpp's converter and llama-quantize

    assert 0.97 * file_bytes < native_runner(smollm(), quantization="int4").info.weight_bytes <= file_bytes


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """As if packing were slow."""
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "cache"))
    monkeypatch.setattr("asyncspec.runners.cpu.runner.WORTH_SECONDS", 0)
    return tmp_path / "cache"


@pytest.fixture
def model(tiny_model, tmp_path):
    return copy_model(tiny_model, tmp_path / "model")


def int4(model):
    return logprobs_of(model, TOKENS, quantization="int4")


def negate_matrices(model):
    tensors = load_file(model / "model.safetensors")
    save_file(
        {name: -each if "down" in name else each for name, each in tensors.items()},
        model / "model.safetensors",
        {"format": "pt"},
    )


def test_a_second_start_reads_the_cache_and_not_the_matrices(model, cache, monkeypatch):
    expected = int4(model)
    monkeypatch.setattr("asyncspec.runners.cpu.weights.np.ascontiguousarray", lambda rows: rows * 0)

    np.testing.assert_array_equal(int4(model), expected)
    assert next(cache.iterdir()).read_bytes().startswith(b"asyncspec packed weights, version 1\n")


def test_a_stale_entry_is_replaced_though_the_size_and_the_time_are_the_same(model, cache, tmp_path):
    old, before = int4(model), (model / "model.safetensors").stat()
    abandoned = Path(f"{next(cache.iterdir())}.abc")
    abandoned.mkdir()
    os.utime(abandoned, (0, 0))
    negate_matrices(model)
    os.utime(model / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    new = int4(model)

    assert len(list(cache.iterdir())) == 1
    assert mean_kl(old, new) > 0.1
    np.testing.assert_array_equal(new, int4(copy_model(model, tmp_path / "elsewhere")))


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1000],
        lambda data: data + b"\0",
        lambda data: data[:9000] + bytes([data[9000] ^ 1]) + data[9001:],
        lambda data: data.replace(b"version 1", b"version 9"),
    ],
)
def test_a_damaged_entry_is_rebuilt(damage, model, cache):
    expected, (entry,) = int4(model), cache.iterdir()
    sound = entry.read_bytes()
    entry.write_bytes(damage(sound))

    np.testing.assert_array_equal(int4(model), expected)
    assert entry.read_bytes() == sound


def test_a_cache_that_cannot_be_written_costs_only_a_warning(model, cache, caplog):
    cache.write_text("a file")

    assert np.isfinite(int4(model)).all()
    assert f"set {FOLDER_VARIABLE} to another folder" in caplog.text


def test_quick_packing_and_int8_keep_nothing(model, cache, monkeypatch):
    logprobs_of(model, TOKENS, quantization="int8")
    monkeypatch.setattr("asyncspec.runners.cpu.runner.WORTH_SECONDS", 3600)
    int4(model)

    assert not cache.exists()
