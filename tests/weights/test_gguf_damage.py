"""A GGUF file that is wrong stops the start, with its cause."""

import random
import struct
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from asyncspec.models.files import ModelFiles
from asyncspec.types.errors import StartupError, UnsupportedError
from tests.runners.cpu.helpers import native_runner
from tests.weights.gguf_files import tiny_llama, write_gguf

HUGE = struct.pack("<Q", 1 << 60)


def load(path):
    ModelFiles(str(path))
    native_runner(path)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return Path(write_gguf(tmp_path_factory.mktemp("sound") / "model.gguf", *tiny_llama("Q4_K"))).read_bytes()


def overwritten(marker, skip, new):
    """Changes the bytes that come `skip` after the marker."""

    def change(data):
        start = data.index(marker) + len(marker) + skip
        return data[:start] + new + data[start + len(new) :]

    return change


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"<!DOCTYPE html>", "not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: data[:20], "truncated or damaged within its header"),
        (lambda data: data[:3000], "truncated or damaged within its header"),
        (lambda data: data[:-100], "truncated before the end of 'blk.1.ffn_norm.weight'"),
        (overwritten(b"GGUF", 0, b"\0\0\0\3"), "version 2 or 3, little-endian"),
        (overwritten(b"GGUF", 4, HUGE), "claims 1,152,921,504,606,846,976 tensors"),
        (overwritten(b"GGUF", 12, HUGE), "metadata keys, and the limit is 65,536"),
        (overwritten(b"GGUF", 20, HUGE), "damaged within its header"),
        (overwritten(b"ggml.tokens", 8, HUGE), "items in one array"),
        (overwritten(b"ggml.tokens", 16, HUGE), "damaged within its header"),
        (overwritten(b"token_embd.weight", 12, HUGE), "has the name or the bytes of another|truncated before"),
        (overwritten(b"token_embd.weight", 4, b"\xff\0"), "a shape that Q4_K cannot hold"),
        (overwritten(b"token_embd.weight", 20, b"\xee"), "unknown type 238"),
        (overwritten(b"token_embd.weight", 24, bytes(8)), "the bytes of another"),
    ],
)
def test_damaged_bytes(change, cause, sound, tmp_path):
    (tmp_path / "model.gguf").write_bytes(change(sound))

    with pytest.raises(StartupError, match=f"model.gguf cannot be loaded: .*({cause})"):
        load(tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"llama.block_count": 4000}, "blk.3999.attn_norm.weight is missing"),
        ({"llama.block_count": 1}, "'blk.1.attn_k.weight' has no place"),
        ({"llama.block_count": "two"}, "llama.block_count is wrong"),
        ({"llama.embedding_length": None}, "lacks llama.embedding_length"),
        ({"llama.feed_forward_length": 1 << 23}, r"has shape \[512, 256\], and its metadata implies \[8388608, 256\]"),
        ({"llama.attention.head_count": 0}, "head_count is wrong"),
        ({"llama.attention.head_count_kv": 3}, "4 attention heads over"),
        ({"llama.expert_count": 4096}, "routers are not for 4096 experts"),
        ({"llama.attention.clamp_kqv": 8.0}, "'attention.clamp_kqv'"),
        ({"llama.attention.causal": False}, "is_causal"),
        ({"llama.nextn_predict_layers": 2}, "attn_norm.weight is missing"),
        ({"prism.hadamard.version": 1}, "rotated inputs"),
        ({"llama.rope.dimension_count": 32}, "partial_rotary_factor"),
        ({"tokenizer.ggml.token_type": [1]}, "token_type is shorter"),
        ({"tokenizer.ggml.tokens": [1]}, "tokens is wrong"),
        ({"tokenizer.ggml.merges": None}, "lacks tokenizer.ggml.merges"),
    ],
)
def test_metadata_that_does_not_fit(changes, cause, tmp_path):
    metadata, tensors = tiny_llama("Q4_0")

    with pytest.raises(StartupError, match=cause):
        load(write_gguf(tmp_path / "model.gguf", metadata | changes, tensors))


@pytest.mark.parametrize(("kind", "bits"), [("Q4_K", b"\0\x7c"), ("Q4_0", b"\1\xfe"), ("MXFP4", b"\xff")])
def test_a_scale_that_is_not_finite(kind, bits, tmp_path):
    metadata, tensors = tiny_llama(kind)
    tensors["blk.1.ffn_down.weight"][0][77, : len(bits)] = np.frombuffer(bits, np.uint8)

    with pytest.raises(StartupError, match=r"blk\.1\.ffn_down\.weight holds a number that is not finite"):
        load(write_gguf(tmp_path / "model.gguf", metadata, tensors))


def test_a_part_that_is_missing_or_renamed(tmp_path):
    first = Path(write_gguf(tmp_path / "model.gguf", *tiny_llama("Q4_0"), split_max_tensors=8))
    (tmp_path / "model-00002-of-00003.gguf").unlink()
    with pytest.raises(StartupError, match=r"model-00002-of-00003\.gguf cannot be loaded: No such file"):
        load(first)
    with pytest.raises(StartupError, match="a part of a split file"):
        load(first.rename(tmp_path / "renamed.gguf"))


def test_no_change_to_the_header_gives_another_kind_of_error(sound, tmp_path):
    rng, refused = random.Random(0), 0
    places = [*range(sound.index(b"ggml.tokens") + 40), *range(sound.index(b"blk.0"), sound.index(b"blk.1"))]
    for _ in range(150):
        data = bytearray(sound)
        data[rng.choice(places)] = rng.choice([0, 1, 9, 127, 255])
        (tmp_path / "model.gguf").write_bytes(data)
        with suppress(StartupError, UnsupportedError):
            refused += 1
            load(tmp_path / "model.gguf")
            refused -= 1

    assert 50 < refused < 150
