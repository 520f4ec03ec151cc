"""Finds an Architecture's tensors in a GGUF file, and checks them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from asyncspec.models.architecture import Architecture, SelfAttention, weights_in
from asyncspec.models.gguf.model import GgufModel
from asyncspec.models.tensor import Bytes, Tensor, Tensors

logger = logging.getLogger(__name__)

_PAIRED = ["llama", "smollm3", "granite", "granitemoe"]  # whose queries and keys llama.cpp's converter shuffles


@contextmanager
def open_tensors(model: GgufModel, architecture: Architecture) -> Iterator[Tensors]:
    """The architecture has the file's names."""
    shapes = {weight.name: weight.whole for weight in weights_in(architecture)}
    for name, shape in shapes.items():
        found = model.entry(name).shape
        if shape not in (found, (1, *found)):  # a matrix of one row may be stored as a vector
            raise model.inconsistent(f"{name} has shape {list(found)}, and its metadata implies {list(shape)}")
    spare = tuple(architecture.spare)
    if extra := [name for name in model.entries if name not in shapes and not name.startswith(spare)]:
        raise model.inconsistent(f"the tensor {min(extra)!r} has no place in the model")
    if rare := model.rare_types():
        logger.warning(
            "The kernels cannot hold %s, so those weights of %s are widened to int8, or as --quantization says.",
            " or ".join(rare),
            model.paths[0].name,
        )
    with model.open_tensors(list(shapes)) as tensors:
        if model.get("general.architecture", str) in _PAIRED:
            for layer in architecture.layers:
                assert isinstance(layer.mixer, SelfAttention)
                _unpair(layer.mixer, tensors)
        yield tensors


def _unpair(attention: SelfAttention, tensors: Tensors) -> None:
    """The file has the two dimensions that turn together side by side. We have them half a head apart."""
    rotated = (attention.heads + attention.kv_heads) * attention.head_dim
    for linear in attention.qkv:
        rows = np.arange(linear.weight.shape[0])
        rows[:rotated] = rows[:rotated].reshape(-1, attention.head_dim // 2, 2).swapaxes(1, 2).ravel()
        rotated = max(0, rotated - len(rows))
        for weight in filter(None, (linear.weight, linear.bias)):
            tensors[weight.name] = _shuffled(tensors[weight.name], rows)


def _shuffled(tensor: Tensor, order: NDArray[np.integer]) -> Tensor:
    def read(first: int, count: int) -> Bytes:
        if len(tensor.shape) == 1:
            return tensor.read(0, 1).reshape(len(order), -1).take(order, 0).reshape(1, -1)
        wanted = order[first : first + count]
        lowest = int(wanted.min())
        return tensor.read(lowest, int(wanted.max()) + 1 - lowest).take(wanted - lowest, 0)

    return Tensor(tensor.shape, tensor.dtype, read)
