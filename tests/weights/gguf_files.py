"""Tiny GGUF files with random weights, written by the gguf package."""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

from tests.models import CHAT_TEMPLATE, SPECIAL, byte_level_tokenizer

LLAMA_CPP = Path(sys.prefix) / "llama.cpp"
needs_llama_cpp = pytest.mark.skipif(not LLAMA_CPP.exists(), reason="`make test` has not fetched llama.cpp's files")

VOCAB, HIDDEN = 448, 256
# Where a block of each type has its float16 scales, and the size of a typical weight when those are 1.
SCALES = {
    "Q4_0": ([0], 5),
    "Q4_1": ([0, 2], 9),
    "Q5_0": ([0], 9),
    "Q5_1": ([0, 2], 18),
    "Q8_0": ([0], 70),
    "Q2_K": ([80, 82], 18),
    "Q3_K": ([108], 40),
    "Q4_K": ([0, 2], 320),
    "Q5_K": ([0, 2], 650),
    "Q6_K": ([208], 1400),
    "IQ4_NL": ([0], 70),
    "IQ4_XS": ([0], 1200),
    "MXFP4": ([], 0),
    "IQ2_XXS": ([0], 50),
}


def random_weight(rng, kind, shape):
    """Every bit is random but those of the outermost scales."""
    if kind in ("F32", "F16", "BF16"):
        return gguf.quantize(rng.normal(0, 0.05, shape).astype(np.float32), gguf.GGMLQuantizationType[kind]), kind
    size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = rng.integers(256, size=(np.prod(shape) // size, block_bytes), dtype=np.uint8)
    places, typical = SCALES[kind]
    for place in places:
        blocks[:, place : place + 2] = rng.normal(0, 0.05 / typical, (len(blocks), 1)).astype(np.float16).view(np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = rng.integers(119, 123, len(blocks))
    return blocks.reshape(*shape[:-1], -1), kind


def tiny_llama(*kinds, experts=0, size=512):
    """Its metadata, and its tensors with their types. The matrices take these types in turn."""
    model = json.loads(byte_level_tokenizer().to_str())["model"]
    padding = [f"[PAD{token}]" for token in range(len(model["vocab"]), VOCAB)]
    types = [gguf.TokenType.CONTROL if text in SPECIAL else gguf.TokenType.NORMAL for text in model["vocab"]]
    metadata = {
        "general.architecture": "llama",
        "llama.block_count": 2,
        "llama.context_length": 1024,
        "llama.embedding_length": HIDDEN,
        "llama.feed_forward_length": size,
        "llama.attention.head_count": 4,
        "llama.attention.head_count_kv": 2,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [*model["vocab"], *padding],
        "tokenizer.ggml.token_type": [*map(int, types), *[int(gguf.TokenType.UNUSED)] * len(padding)],
        "tokenizer.ggml.merges": [" ".join(merge) for merge in model["merges"]],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    } | ({"llama.expert_count": experts, "llama.expert_used_count": 2} if experts else {})

    stacked, suffix = ((experts,), "_exps") if experts else ((), "")
    layer = {
        f"attn_{part}": (rows, HIDDEN) for part, rows in [("q", HIDDEN), ("k", 128), ("v", 128), ("output", HIDDEN)]
    }
    layer |= {f"ffn_{part}{suffix}": (*stacked, size, HIDDEN) for part in ("gate", "up")}
    layer |= {f"ffn_down{suffix}": (*stacked, HIDDEN, size)} | ({"ffn_gate_inp": (experts, HIDDEN)} if experts else {})
    shapes = {f"blk.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    shapes |= dict.fromkeys(["token_embd", "output"], (VOCAB, HIDDEN))
    rng, kinds = np.random.default_rng(0), kinds or ["F32"]
    tensors = {name: random_weight(rng, kinds[i % len(kinds)], shape) for i, (name, shape) in enumerate(shapes.items())}
    for name in ["output_norm", *(f"blk.{index}.{part}_norm" for index in range(2) for part in ("attn", "ffn"))]:
        tensors[name] = rng.normal(1, 0.2, HIDDEN).astype(np.float32), "F32"
    return metadata, {f"{name}.weight": tensor for name, tensor in tensors.items()}


def widened(tensors):
    """As the gguf package reads them."""
    return {
        name: (gguf.dequantize(data, gguf.GGMLQuantizationType[kind]), "F32") for name, (data, kind) in tensors.items()
    }


def read_gguf(path):
    """The metadata and the tensors of a file of floats."""
    reader = gguf.GGUFReader(path)
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return metadata, {tensor.name: (tensor.data, "F32") for tensor in reader.tensors}


def write_gguf(path, metadata, tensors, **options):
    """Returns the path of the file, or of its first part."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(writer.format_shard_names(Path(path))[0])
