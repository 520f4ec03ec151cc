"""MXFP4, as gpt-oss has its experts: blocks of 32 four-bit floats, each with a power of two."""

import numpy as np

from asyncspec.models.encoding import MXFP4, Encoding, Stored, in_turn
from asyncspec.models.quantized.parts import Parts, Settings, modules_with
from asyncspec.models.tensor import Bytes, Tensor, Tensors

_ENCODING = Encoding(
    name="MXFP4", layout=MXFP4, size=32, bytes=17, levels=Stored.of(in_turn(4, 32, byte=1)), scale=Stored.of(in_turn(8))
)


def obstacle(settings: Settings) -> None:
    return None


def convert(found: Tensors, settings: Settings) -> None:
    for parts in modules_with(found, "_blocks"):
        found[parts.module] = _weight(parts)


def _weight(parts: Parts) -> Tensor:
    blocks = parts.take("_blocks", "U8", None, None, None, 16)
    *outer, width, _ = blocks.shape
    scales = parts.take("_scales", "U8", *outer, width)

    def read(first: int, count: int) -> Bytes:
        powers, codes = scales.read(first, count).reshape(-1, 1), blocks.read(first * width, count * width)
        return np.concatenate([powers, codes], axis=1).reshape(count, -1)

    return Tensor((*outer, 32 * width), _ENCODING, read)
