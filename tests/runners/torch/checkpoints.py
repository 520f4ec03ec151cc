"""Pairs of tiny checkpoints: a quantized one, and a float32 one that holds the very same values."""

import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.models import save_tiny_model
from tests.runners.cpu.variants import HYBRID, QWEN_VISION
from tests.runners.torch.driving import dense_logprobs, paged_logprobs, random_texts
from tests.weights.test_quantized import SIZES, awq, compressed, gptq, pair, scales

EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}  # all are chosen, so rounding cannot change the choice


def compressed_int4(**options):
    return compressed(
        "pack-quantized", lambda rows, columns: (rows, columns // 32), num_bits=4, group_size=32, **options
    )


def compressed_fp8():
    return compressed("float-quantized", lambda rows, columns: (rows, 1), num_bits=8, type="float", strategy="channel")


def block_fp8(block=(32, 64)):
    def quantize(outputs, inputs):
        codes = (torch.randn(outputs, inputs) * 6).to(torch.float8_e4m3fn)
        parts = {"weight": codes, "weight_scale_inv": scales(outputs // block[0], inputs // block[1]).float()}
        return parts, Fp8Dequantize(None).convert(parts)["weight"]

    return {"quant_method": "fp8", "weight_block_size": block}, quantize


def mxfp4():
    def quantize(experts, inputs, outputs):
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        powers = torch.randint(119, 123, blocks.shape[:-1], dtype=torch.uint8)
        return {"_blocks": blocks, "_scales": powers}, convert_moe_packed_tensors(blocks, powers)

    return {"quant_method": "mxfp4"}, quantize, ("up_proj", "down_proj")


FOUR_BITS = {  # the method's name in the summary, and its recipe
    "awq": ("AWQ", lambda: awq(128)),
    "gptq": ("GPTQ", lambda: gptq(group=64)),
    "gptq in activation order": ("GPTQ", lambda: gptq(shuffled=True)),
    "compressed": ("compressed-tensors", compressed_int4),
    "compressed with zeros": ("compressed-tensors", lambda: compressed_int4(symmetric=False)),
}


def save_pair(folder, recipe, family="llama", **config):
    sizes = {} if "text_config" in config else SIZES
    return tuple(map(str, pair(save_tiny_model(folder / "model", family, **sizes | config), folder, *recipe)))


def save_hybrid_pair(folder, recipe, **config):
    """A multimodal Qwen3.5. As in published ones, the narrow projections and the vision half are not quantized."""
    text = SIZES | HYBRID | {"num_hidden_layers": 2, "full_attention_interval": 2, "linear_value_head_dim": 32} | config
    narrow = ["lm_head", *(f"model.language_model.layers.0.linear_attn.in_proj_{name}" for name in "ab")]
    settings = recipe[0] | {"ignore" if "config_groups" in recipe[0] else "modules_to_not_convert": narrow}
    wide = ("_proj.weight", "_qkv.weight", "_z.weight")
    return save_pair(folder, (settings, recipe[1], wide), "qwen3_5", text_config=text, vision_config=QWEN_VISION)


def error_of(runner, plain, lengths=(21, 3), chunks=(2, 19)):
    """The largest difference in a logprob from transformers' own forward pass over the plain checkpoint."""
    texts = random_texts(lengths)
    return (paged_logprobs(runner, texts, chunks) - dense_logprobs(plain, texts)).abs().max()
