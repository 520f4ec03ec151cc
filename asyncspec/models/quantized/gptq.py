"""GPTQ: a word holds several inputs of one output, and an index gives each input's group."""

import numpy as np

from asyncspec.models.quantized.parts import Levels, Parts, Settings, grouped, modules_with, unpack, words
from asyncspec.models.tensor import Bytes, Tensor, Tensors


def obstacle(settings: Settings) -> str | None:
    if _format(settings) not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
        return "GPTQ that was repacked for a GPU"
    return None if settings.get("bits") in (2, 4, 8) else "GPTQ other than of 2, 4 or 8 bits"


def convert(found: Tensors, settings: Settings) -> None:
    for parts in modules_with(found, "qweight"):
        found[f"{parts.module}weight"] = _weight(parts, zeros_less_one=_format(settings) == "gptq")


def _format(settings: Settings) -> str:
    return str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()


def _weight(parts: Parts, *, zeros_less_one: bool) -> Tensor:
    """The shapes tell the bits, which may differ from one module to the next."""
    packed = parts.take("qweight", "I32", None, None)
    scales = parts.take("scales", None, None, packed.shape[1])
    count, outputs = scales.shape
    zeros = parts.take("qzeros", "I32", count, None)
    bits = max(1, 32 * zeros.shape[1] // outputs)
    inputs = 32 * packed.shape[0] // bits
    groups = words(parts.take("g_idx", "I32", inputs))[0] if parts.has("g_idx") else np.arange(inputs) * count // inputs

    def load() -> tuple[Levels, Bytes]:
        whole, stated = words(packed), unpack(words(zeros), bits).T
        meant = (stated + np.uint8(zeros_less_one)) & np.uint8(2**bits - 1)
        return lambda outputs: unpack(whole[:, outputs].T, bits), meant

    return grouped("GPTQ", bits, scales.swapped(), groups, load)
