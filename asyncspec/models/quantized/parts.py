"""The tensors that together hold one quantized weight, and what the formats of grouped integers share."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncspec.models.encoding import CHUNK, Encoding, Field, Layout, Stored, in_turn
from asyncspec.models.tensor import FLOAT_BYTES, Bytes, Tensor, Tensors, floats, recent
from asyncspec.types.errors import UnsupportedError

Settings = dict[str, Any]  # a quantization_config
Integers = NDArray[np.integer]
Levels = Callable[[slice], Bytes]  # from some outputs to their unsigned integers


class Parts:
    """Takes a module's tensors out of the checkpoint's. Raises ValueError if they do not fit one another."""

    def __init__(self, found: Tensors, module: str) -> None:
        self.found, self.module = found, module

    def has(self, name: str) -> bool:
        return self.module + name in self.found

    def take(self, name: str, dtype: str | None, *shape: int | None) -> Tensor:
        """None stands for any type of float, or for any size."""
        if not (tensor := self.found.pop(self.module + name, None)):
            raise ValueError(f"the tensor {self.module}{name} is missing")
        if tensor.dtype not in ([dtype] if dtype else FLOAT_BYTES) or (shape and len(tensor.shape) != len(shape)):
            raise UnsupportedError.lacking(f"{self.module}{name} as {tensor.dtype} of shape {list(tensor.shape)}")
        if 0 in tensor.shape or any(size not in (None, own) for size, own in zip(shape, tensor.shape, strict=False)):
            raise ValueError(f"{self.module}{name} has shape {list(tensor.shape)}, which does not fit its weight")
        return tensor


def modules_with(found: Tensors, suffix: str) -> Iterator[Parts]:
    for name in [name for name in found if name.endswith(suffix)]:
        yield Parts(found, name.removesuffix(suffix))


def words(tensor: Tensor) -> NDArray[np.int32]:
    return tensor.read(0, tensor.rows).view(np.int32)


def unpack(packed: Integers, bits: int) -> Bytes:
    """Along the last axis, the lowest bits first."""
    data = np.ascontiguousarray(packed).view(np.uint8)
    return np.stack([data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1).reshape(*data.shape[:-1], -1)


def grouped(
    name: str,
    bits: int,
    scales: Tensor,
    groups: Integers,
    load: Callable[[], tuple[Levels, Bytes | None]],
    *,
    symmetric: bool = False,
) -> Tensor:
    """Weights that are (level - zero) * scale. `scales` is [output][group], and `groups` has the group of each input.

    `load` gives the levels and, unless they are all in the middle, the zeros.
    """
    if bits not in (2, 4, 8):
        raise UnsupportedError.lacking(f"weights of {bits} bits")
    if groups.min() < 0 or groups.max() >= scales.shape[1]:
        raise ValueError("a weight's index of groups names one that has no scale")
    order = np.argsort(groups, kind="stable")
    edges = np.flatnonzero(np.diff(groups[order])) + 1
    size = int(np.gcd.reduce([CHUNK, len(groups), *edges]))
    if size < 16:
        raise UnsupportedError.lacking("groups of weights that are not a multiple of 16")
    shuffled, group_of_block = bool((np.diff(groups) < 0).any()), groups[order][::size]

    def read(first: int, count: int) -> Bytes:
        outputs, (levels, zeros) = slice(first, first + count), recent(load)
        blocks = np.zeros((count, len(group_of_block), size + 5), np.uint8)
        blocks[..., :size] = (levels(outputs).take(order, 1) if shuffled else levels(outputs)).reshape(count, -1, size)
        numbers = scales.read(first, count).reshape(count, scales.shape[1], -1)
        blocks[..., size : size + numbers.shape[2]] = numbers[:, group_of_block]
        if zeros is not None:
            blocks[..., -1] = zeros[outputs, group_of_block]
        return blocks.reshape(count, -1)

    encoding = _encoding(f"{name} {bits}-bit", bits, size, scales.dtype, symmetric)
    return Tensor((scales.shape[0], len(groups)), encoding, read, tuple(order.tolist()) if shuffled else ())


def ungrouped(tensor: Tensor) -> tuple[Bytes, NDArray[np.float32], Bytes]:
    """The levels, scales and zeros of a whole result of `grouped`, each [output][block][level, or 1]."""
    assert isinstance(tensor.dtype, Encoding)
    size, layout = tensor.dtype.size, tensor.dtype.layout
    blocks = tensor.read(0, tensor.rows).reshape(tensor.rows, -1, tensor.dtype.bytes)
    numbers = np.ascontiguousarray(blocks[..., size : size + FLOAT_BYTES[layout.scale.type]])
    zeros = blocks[..., -1:] if layout.zeros else np.full_like(blocks[..., -1:], 1 << layout.bits - 1)
    return blocks[..., :size], floats(numbers, layout.scale.type), zeros


def _encoding(name: str, bits: int, size: int, scale_type: Any, symmetric: bool) -> Encoding:
    """A byte for each level, four for the scale and one for the zero."""
    plus = -128 if bits == 8 else 0  # such levels are signed
    zero, zeros = ((1 << bits - 1) + plus, None) if symmetric else (0, Field("I8", size))
    return Encoding(
        name=name,
        layout=Layout(bits=bits, zero=zero, scale=Field(scale_type, size), zeros=zeros),
        size=size,
        bytes=size + 5,
        levels=Stored.of(in_turn(8, size), plus=plus),
        scale=Stored.of(in_turn(8 * FLOAT_BYTES[scale_type], byte=size)),
        zeros=Stored.of(in_turn(8, byte=size + 4), plus=plus) if zeros else None,
    )
