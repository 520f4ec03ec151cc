"""FP8 with a scale for each tensor, output or block. No integer holds it exactly, so it is read as floats."""

import numpy as np
from numpy.typing import NDArray

from asyncspec.models.quantized.parts import Parts, Settings, modules_with
from asyncspec.models.tensor import Bytes, Tensor, Tensors

_OF_ACTIVATIONS = ("input_scale", "input_zero_point", "activation_scale", ".k_scale", ".v_scale", ".kv_scale")


def _e4m3() -> NDArray[np.float32]:
    exponent, fraction = np.divmod(np.arange(128), 8)
    sizes = np.where(exponent, np.ldexp(8 + fraction, exponent - 10), np.ldexp(fraction, -9))
    sizes[-1] = np.nan
    return np.concatenate([sizes, -sizes]).astype(np.float32)


_VALUES = _e4m3()


def obstacle(settings: Settings) -> str | None:
    return None if settings.get("fmt", "e4m3") == "e4m3" else "FP8 other than E4M3"


def convert(found: Tensors, settings: Settings) -> None:
    for name in [name for name in found if name.endswith(_OF_ACTIVATIONS)]:  # the kernels choose their own
        del found[name]
    for parts in modules_with(found, "weight"):
        if found[f"{parts.module}weight"].dtype == "F8_E4M3":
            found[f"{parts.module}weight"] = _weight(parts, settings.get("weight_block_size") or [1, 1])


def _weight(parts: Parts, block: list[int | None]) -> Tensor:
    codes = parts.take("weight", "F8_E4M3", None, None)
    scales = parts.take("weight_scale_inv" if parts.has("weight_scale_inv") else "weight_scale", None)
    grid = scales.floats(0, scales.rows)  # despite the first name, it multiplies
    places = []
    for size, count, step in zip(codes.shape, grid.shape, block, strict=True):
        places.append(np.arange(size) // (size if count == 1 else 1 if count == size else step or 1))
        if places[-1][-1] != count - 1:
            raise ValueError(f"the scales of {parts.module}weight do not fit it")

    def read(first: int, count: int) -> Bytes:
        factors = grid[places[0][first : first + count]].take(places[1], axis=1)
        return (_VALUES[codes.read(first, count)] * factors).view(np.uint8)

    return Tensor(codes.shape, "F32", read)
