"""Finds a model's tensors in safetensors files, and checks them."""

import itertools
import math
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, BinaryIO

import msgspec
import numpy as np
from msgspec import Meta, Struct

from asyncspec.models.architecture import Architecture, weights_in
from asyncspec.models.tensor import FLOAT_BYTES, Tensor, Tensors, recent, rows_in_file
from asyncspec.models.weight import Weight
from asyncspec.types.errors import StartupError, UnsupportedError

_ITEM_BYTES = FLOAT_BYTES | {"U8": 1, "F8_E4M3": 1, "I32": 4, "I64": 8}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_WRAPPERS = re.compile(r"^(model\.|language_model\.)+")
_STACKED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")
_COMPARED_ROWS = 1024  # at a time
_Count = Annotated[int, Meta(ge=0)]


class _Entry(Struct):
    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


@contextmanager
def open_tensors(
    paths: list[Path], architecture: Architecture, convert: Callable[[Tensors], None], owner: str
) -> Iterator[Tensors]:
    """The tensor of each of the architecture's weights, by name. `convert` joins the parts of quantized ones."""
    if not paths:
        raise UnsupportedError("its kernels read safetensors files, and the model has none")
    with open_files(paths, owner) as stored:
        weights, spare = {weight.name: weight for weight in weights_in(architecture)}, tuple(architecture.spare)
        named = {short_name(name): tensor for name, tensor in stored.items()}
        found = {name: tensor for name, tensor in named.items() if not name.startswith(spare)}
        try:
            convert(found)
        except ValueError as error:
            raise StartupError(f"{owner} cannot be loaded: {error}.") from None
        if architecture.tied:
            _tie(found, architecture.embedding.weight.name, architecture.head.weight.name)
        _unstack(found, weights)
        yield _select(found, weights, owner)


@contextmanager
def open_files(paths: list[Path], owner: str) -> Iterator[Tensors]:
    """Every tensor, under the name that its file gives it."""
    with ExitStack() as stack:
        stack.callback(recent.cache_clear)
        found: Tensors = {}
        for path in paths:
            try:
                found |= _read_header(stack.enter_context(path.open("rb")))
            except (OSError, ValueError, msgspec.DecodeError) as error:
                raise StartupError(f"{path.name} of {owner} cannot be loaded: {error}.") from None
        yield found


def short_name(name: str) -> str:
    """Without the prefixes in which checkpoints of one model differ."""
    return _WRAPPERS.sub("", name)


def _read_header(file: BinaryIO) -> Tensors:
    size = os.fstat(file.fileno()).st_size
    header_bytes = int.from_bytes(file.read(8), "little")
    if header_bytes > _MAX_HEADER_BYTES:
        raise ValueError("it is not a safetensors file")
    data_start = 8 + header_bytes
    if data_start > size:
        raise ValueError("it is truncated within its header")
    tensors = {}
    for name, raw in msgspec.json.decode(file.read(header_bytes), type=dict[str, msgspec.Raw]).items():
        if name == "__metadata__" or name.endswith("rotary_emb.inv_freq"):  # old checkpoints saved this buffer
            continue
        entry = msgspec.json.decode(raw, type=_Entry)
        begin, end = entry.data_offsets
        if entry.dtype in _ITEM_BYTES and end - begin != math.prod(entry.shape) * _ITEM_BYTES[entry.dtype]:
            raise ValueError(f"the bytes of {name} do not fit its shape")
        if data_start + end > size:
            raise ValueError(f"it is truncated before the end of {name}")
        read = rows_in_file(file, data_start + begin, (end - begin) // (math.prod(entry.shape[:-1]) or 1))
        tensors[name] = Tensor(entry.shape, entry.dtype, read)
    return tensors


def _tie(found: Tensors, *names: str) -> None:
    """A tied pair may be saved under either name, or both. As in transformers, two that differ stay apart."""
    saved = [found[name] for name in names if name in found]
    if len(saved) == 1 or (saved and _equal(*saved)):
        found |= dict.fromkeys(names, saved[0])


def _equal(first: Tensor, second: Tensor) -> bool:
    stretches = [(row, min(_COMPARED_ROWS, first.rows - row)) for row in range(0, first.rows, _COMPARED_ROWS)]
    alike = (first.dtype, first.shape) == (second.dtype, second.shape)
    return alike and all(np.array_equal(first.read(*rows), second.read(*rows)) for rows in stretches)


def _unstack(found: Tensors, wanted: Collection[str]) -> None:
    """Where a family names its experts one by one, a checkpoint may stack them, each gate before its up."""
    for name, tensor in list(found.items()):
        stack = name not in wanted and _STACKED.fullmatch(name)
        if not (stack and tensor.dtype in FLOAT_BYTES and len(tensor.shape) == 3 and all(tensor.shape)):
            continue
        del found[name]
        parts = stack[2].split("_")
        size = tensor.shape[1] // len(parts)
        for index, (expert, part) in enumerate(itertools.product(range(tensor.shape[0]), parts)):
            found[f"{stack[1]}.{expert}.{part}_proj.weight"] = tensor.stretch(index * size, size)


def _is_zero_bias(name: str, tensor: Tensor) -> bool:
    """Many GPTQ checkpoints have one in every module."""
    return name.endswith(".bias") and len(tensor.shape) == 1 and not tensor.read(0, 1).any()


def _select(found: Tensors, weights: dict[str, Weight], owner: str) -> Tensors:
    """Other names or types than the family expects may be a layout that transformers knows. Other shapes are not."""
    selected = {}
    for name, weight in weights.items():
        if not (tensor := found.get(name)):
            raise UnsupportedError(f"the tensor {name} is missing")
        if isinstance(tensor.dtype, str) and tensor.dtype not in FLOAT_BYTES:
            raise UnsupportedError(f"{name} is {tensor.dtype!r}, and its kernels read only {', '.join(FLOAT_BYTES)}")
        swapped = weight.swapped and isinstance(tensor.dtype, str)
        shape = (*weight.whole[:-2], *weight.whole[:-3:-1]) if swapped else weight.whole
        if tensor.shape != shape:
            raise StartupError(
                f"The weights of {owner} do not match its config.json: "
                f"{name} has shape {list(tensor.shape)}, not {list(shape)}."
            )
        selected[name] = tensor.swapped() if swapped else tensor
    if extra := [name for name in found if name not in weights and not _is_zero_bias(name, found[name])]:
        raise UnsupportedError(f"the tensor {min(extra)!r} has no place in the model")
    return selected
