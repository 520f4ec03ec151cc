"""Each quantized format against its own library's widening of it. `make test` fetches AutoAWQ's and AutoGPTQ's."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from asyncspec.types.errors import StartupError, UnsupportedError
from tests.models import save_tiny_model
from tests.runners.cpu.helpers import copy_model, logprobs_of, mean_kl, native_runner, random_tokens
from tests.runners.cpu.variants import MODELS

TOKENS = random_tokens(20)
SIZES = {"hidden_size": 128, "intermediate_size": 384, "initializer_range": 0.05}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"), **SIZES)


def module_of(path):
    """One file of a library, since importing the whole needs a GPU."""
    if not (found := Path(sys.prefix, "quantizers", path)).exists():
        pytest.skip("`make test` has not fetched it")
    return runpy.run_path(str(found))


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape).to(torch.int32)


def scales(*shape, bits=4, dtype=torch.float16):
    return ((torch.rand(shape) + 0.5) * 0.12 / 2**bits).to(dtype)


def pair(model, folder, settings, quantize, suffixes=("proj.weight", "w1.weight", "w2.weight", "w3.weight")):
    """A quantized checkpoint and a plain one. `quantize` maps a shape to a weight's parts, and to the weight."""
    torch.manual_seed(0)
    quantized, plain = (
        copy_model(model, folder / "quantized", quantization_config=settings),
        copy_model(model, folder / "plain"),
    )
    stored, wide = (load_file(plain / "model.safetensors") for _ in range(2))
    for name in [name for name in wide if name.endswith(suffixes)]:
        parts, weight = quantize(*stored.pop(name).shape)
        stored |= {name.removesuffix("weight") + part: value.contiguous() for part, value in parts.items()}
        wide[name] = weight.float().contiguous()
    save_file(stored, quantized / "model.safetensors")
    save_file(wide, plain / "model.safetensors")
    return quantized, plain


def assert_same_model(quantized, plain, precision):
    expected = logprobs_of(plain, TOKENS)
    np.testing.assert_allclose(logprobs_of(quantized, TOKENS), expected, atol=1e-4)
    assert mean_kl(expected, logprobs_of(quantized, TOKENS, quantization="int8")) < 0.001
    assert precision in native_runner(quantized).info.precision


def awq(group):
    widen = module_of("awq/utils/packing_utils.py")["dequantize_gemm"]

    def quantize(outputs, inputs):
        parts = {"qweight": words(inputs, outputs // 8), "qzeros": words(inputs // group, outputs // 8)}
        parts["scales"] = scales(inputs // group, outputs)
        return parts, widen(parts["qweight"], parts["qzeros"], parts["scales"].float(), 4, group).T

    return {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM", "zero_point": True}, quantize


@pytest.mark.parametrize("group", [32, 128])
def test_awq(group, llama, tmp_path):
    assert_same_model(*pair(llama, tmp_path, *awq(group)), "AWQ 4-bit")


def gptq(bits=4, group=32, *, shuffled=False, version="gptq"):
    kind = module_of("auto_gptq/nn_modules/qlinear/qlinear_cuda.py")["QuantLinear"]
    ones = sum(1 << shift for shift in range(0, 32, bits))

    def quantize(outputs, inputs):
        layer = kind(bits, group, inputs, outputs, bias=True, weight_dtype=torch.float32)
        layer.qweight, layer.scales = words(*layer.qweight.shape), scales(*layer.scales.shape, bits=bits).float()
        layer.qzeros = words(*layer.qzeros.shape) & ~ones  # so that a zero plus one still fits
        layer.g_idx = layer.g_idx[torch.randperm(inputs)] if shuffled else layer.g_idx
        parts = layer.state_dict() | {"scales": layer.scales.half()}
        return parts | ({"qzeros": layer.qzeros | ones} if version == "gptq_v2" else {}), layer(torch.eye(inputs)).T

    return {"quant_method": "gptq", "bits": bits, "group_size": group, "checkpoint_format": version}, quantize


@pytest.mark.parametrize(
    "options",
    [{}, {"group": -1}, {"group": 16, "version": "gptq_v2"}, {"shuffled": True}, {"bits": 8}, {"bits": 2, "group": 64}],
    ids=str,
)
def test_gptq(options, llama, tmp_path):
    assert_same_model(*pair(llama, tmp_path, *gptq(**options)), f"GPTQ {options.get('bits', 4)}-bit")


def test_experts_may_each_have_their_own_order_of_inputs(tmp_path):
    model = save_tiny_model(tmp_path / "mixtral", "mixtral", num_local_experts=3, **SIZES)

    assert_same_model(*pair(model, tmp_path, *gptq(shuffled=True)), "GPTQ 4-bit")


def by_32(rows, columns):
    return rows, columns // 32


def compressed(stored, grid, **options):
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**options))
    compressor = BaseCompressor.get_value_from_registry(stored)

    def quantize(outputs, inputs):
        shape = grid(outputs, inputs)
        parts = {
            "weight": torch.randn(outputs, inputs) * 0.05,
            "weight_scale": scales(*shape, bits=options["num_bits"]),
        }
        if not scheme.weights.symmetric:
            parts["weight_zero_point"] = torch.randint(-3, 3, shape, dtype=torch.int8)
        parts = compressor.compress(parts, scheme) | ({"input_scale": torch.ones(1)} if "float" in stored else {})
        return parts, compressor.decompress(parts | {"weight_scale": parts["weight_scale"].float()}, scheme)["weight"]

    settings = {"quant_method": "compressed-tensors", "format": stored, "quantization_status": "frozen"}
    return settings | {"config_groups": {"group_0": scheme.model_dump(mode="json")}}, quantize


@pytest.mark.parametrize(
    ("grid", "options"),
    [
        (lambda rows, columns: (rows, columns // 128), {"num_bits": 4, "group_size": 128}),
        (by_32, {"num_bits": 4, "group_size": 32, "symmetric": False}),
        (lambda rows, columns: (rows, 1), {"num_bits": 8, "strategy": "channel"}),
    ],
)
def test_compressed_integers(grid, options, llama, tmp_path):
    checkpoints = pair(llama, tmp_path, *compressed("pack-quantized", grid, **options))

    assert_same_model(*checkpoints, f"compressed {options['num_bits']}-bit")


@pytest.mark.parametrize(
    ("grid", "options"),
    [
        (lambda rows, columns: (1,), {"strategy": "tensor"}),
        (lambda rows, columns: (rows, 1), {"strategy": "channel"}),
        (lambda rows, columns: (-(-rows // 48), columns // 32), {"strategy": "block", "block_structure": [48, 32]}),
    ],
)
def test_compressed_fp8(grid, options, llama, tmp_path):
    checkpoints = pair(llama, tmp_path, *compressed("float-quantized", grid, num_bits=8, type="float", **options))

    assert_same_model(*checkpoints, "int8")


def fp8():
    def quantize(outputs, inputs):
        codes, factors = (
            (torch.randn(outputs, inputs) * 6).to(torch.float8_e4m3fn),
            scales(outputs // 32, inputs // 64).float(),
        )
        parts = {"weight": codes, "weight_scale_inv": factors}
        return parts, Fp8Dequantize(None).convert(parts)["weight"]

    return {"quant_method": "fp8", "weight_block_size": [32, 64]}, quantize


def test_fp8_in_blocks_as_transformers_has_it(llama, tmp_path):
    assert_same_model(*pair(llama, tmp_path, *fp8()), "int8")


@pytest.mark.parametrize(
    ("name", "method", "precision"),
    [
        ("qwen3_5_moe with vision", lambda: gptq(group=32, shuffled=True), "GPTQ 4-bit"),
        ("qwen3_next", lambda: awq(32), "AWQ 4-bit"),
        ("qwen3_5", lambda: compressed("pack-quantized", by_32, num_bits=4, group_size=32), "compressed 4-bit"),
        ("qwen3_5", fp8, "int8"),
    ],
)
def test_a_hybrid_whose_small_projections_stay_floats(name, method, precision, tmp_path):
    family, options = MODELS[name]
    experts = {"num_experts": 2, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
    sizes = SIZES if name == "qwen3_5" else SIZES | experts  # both are chosen, since a random router has near-ties
    options = options | ({"text_config": options["text_config"] | sizes} if "text_config" in options else sizes)
    large = ("_proj.weight", "_qkv.weight", "_qkvz.weight", "_z.weight")

    assert_same_model(
        *pair(save_tiny_model(tmp_path / family, family, **options), tmp_path, *method(), large), precision
    )


def test_the_mxfp4_of_gpt_oss(tmp_path):
    sizes = SIZES | {"intermediate_size": 96, "num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16}
    model = save_tiny_model(tmp_path / "gpt_oss", "gpt_oss", **sizes)

    def quantize(experts, inputs, outputs):
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        powers = torch.randint(119, 123, blocks.shape[:-1], dtype=torch.uint8)
        return {"_blocks": blocks, "_scales": powers}, convert_moe_packed_tensors(blocks, powers)

    assert_same_model(*pair(model, tmp_path, {"quant_method": "mxfp4"}, quantize, ("up_proj", "down_proj")), "MXFP4")


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("qzeros", None, "qzeros is missing"),
        ("scales", lambda scales: scales[:, 1:], "scales has shape .* does not fit"),
        ("scales", lambda scales: scales / 0, "down_proj.weight holds a number that is not finite"),
        ("g_idx", lambda groups: groups + 1, "names one that has no scale"),
    ],
)
def test_parts_that_do_not_fit_stop_the_start(part, change, cause, llama, tmp_path):
    quantized, _ = pair(llama, tmp_path, *gptq())
    tensors, name = load_file(quantized / "model.safetensors"), f"model.layers.1.mlp.down_proj.{part}"
    value = tensors.pop(name)
    save_file(tensors | ({name: change(value).contiguous()} if change else {}), quantized / "model.safetensors")

    with pytest.raises(StartupError, match=cause):
        native_runner(quantized)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        ({"quant_method": "awq", "version": "gemv"}, "GEMM"),
        ({"quant_method": "gptq", "bits": 3}, "2, 4 or 8 bits"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "repacked for a GPU"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}, "transforms"),
        ({"quant_method": "compressed-tensors", "quantization_status": "compressed"}, "of this form"),
        ("awq", "of this form"),
    ],
)
def test_other_formats_are_left_to_the_torch_runner(settings, cause, llama, tmp_path):
    with pytest.raises(UnsupportedError, match=cause):
        native_runner(copy_model(llama, tmp_path, quantization_config=settings))
