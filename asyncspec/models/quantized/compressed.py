"""compressed-tensors, as llm-compressor writes it: packed integers, or FP8."""

import numpy as np

from asyncspec.models.quantized import fp8
from asyncspec.models.quantized.parts import Levels, Parts, Settings, grouped, modules_with, unpack, words
from asyncspec.models.tensor import Bytes, Tensor, Tensors


def obstacle(settings: Settings) -> str | None:
    if settings.get("transform_config") or (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return "compressed-tensors with transforms or sparse storage"
    if settings.get("quantization_status") not in ("compressed", "frozen"):  # older files say frozen
        return "compressed-tensors that are not yet compressed"
    for group in settings["config_groups"].values():
        weights, stored = group.get("weights") or {}, group.get("format") or settings.get("format")
        kind = weights.get("type"), weights.get("num_bits")
        if kind != ("float", 8) and (stored, *kind) not in [("pack-quantized", "int", bits) for bits in (2, 4, 8)]:
            return f"compressed-tensors as {stored} with {kind[1]} bits"
    return None


def convert(found: Tensors, settings: Settings) -> None:
    for parts in modules_with(found, "weight_packed"):
        found[f"{parts.module}weight"] = _weight(parts)
    schemes = [group["weights"] for group in settings["config_groups"].values()]
    blocks = (each.get("block_structure") or [1, each.get("group_size")] for each in schemes if each["type"] == "float")
    fp8.convert(found, {"weight_block_size": next(blocks, None)})


def _weight(parts: Parts) -> Tensor:
    stated = parts.take("weight_shape", "I64", 2)
    outputs, inputs = stated.read(0, 1).view(np.int64)[0].tolist()
    packed, scales = parts.take("weight_packed", "I32", outputs, None), parts.take("weight_scale", None, outputs, None)
    count, (bits, rest) = scales.shape[1], divmod(32 * packed.shape[1], max(1, inputs))
    if rest or inputs < 1 or inputs % count:
        raise ValueError(f"{parts.module}weight_shape does not fit its weight")
    symmetric = not parts.has("weight_zero_point")
    zeros = None if symmetric else parts.take("weight_zero_point", "I32", -(-outputs * bits // 32), count)
    indexed = parts.has("weight_g_idx")
    groups = words(parts.take("weight_g_idx", "I32", inputs))[0] if indexed else np.arange(inputs) // (inputs // count)

    def levels(outputs: slice) -> Bytes:
        return unpack(packed.read(outputs.start, outputs.stop - outputs.start), bits)

    def load() -> tuple[Levels, Bytes | None]:
        return levels, unpack(words(zeros).T, bits).T if zeros else None

    return grouped("compressed", bits, scales, groups, load, symmetric=symmetric)
