"""AWQ's GEMM format: a word holds one input of eight outputs, the even ones first."""

import numpy as np

from asyncspec.models.quantized.parts import Integers, Levels, Parts, Settings, grouped, modules_with, words
from asyncspec.models.tensor import Bytes, Tensor, Tensors


def obstacle(settings: Settings) -> str | None:
    version = str(settings.get("format") or settings.get("version") or "gemm").lower()
    if version != "gemm" or settings.get("bits", 4) != 4 or settings.get("backend") == "llm-awq":
        return "AWQ other than AutoAWQ's four-bit GEMM"
    return None


def convert(found: Tensors, settings: Settings) -> None:
    for parts in modules_with(found, "qweight"):
        found[f"{parts.module}weight"] = _weight(parts)


def _weight(parts: Parts) -> Tensor:
    packed = parts.take("qweight", "I32", None, None)
    inputs, width = packed.shape
    scales = parts.take("scales", None, None, 8 * width)
    zeros = parts.take("qzeros", "I32", scales.shape[0], width)
    if inputs % scales.shape[0]:
        raise ValueError(f"{parts.module}scales does not divide its weight into groups")

    def load() -> tuple[Levels, Bytes]:
        whole = words(packed)

        def levels(outputs: slice) -> Bytes:
            first, skipped = divmod(outputs.start, 8)
            return _by_output(whole[:, first : -(-outputs.stop // 8)])[skipped : outputs.stop - 8 * first]

        return levels, _by_output(words(zeros))

    return grouped("AWQ", 4, scales.swapped(), np.arange(inputs) // (inputs // scales.shape[0]), load)


def _by_output(packed: Integers) -> Bytes:
    columns = np.ascontiguousarray(packed.T)  # far quicker than transposing the levels, which are eight times as many
    levels = [(columns >> shift).astype(np.uint8) & 15 for shift in (0, 16, 4, 20, 8, 24, 12, 28)]
    return np.stack(levels, 1).reshape(-1, len(packed))
