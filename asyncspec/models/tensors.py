"""Finds a model's tensors in safetensors files and checks them. The kernels then read the bytes themselves."""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Annotated, BinaryIO

import msgspec
from msgspec import Meta, Struct

from asyncspec.models.architecture import Architecture, Shapes
from asyncspec.models.checkpoint import Checkpoint
from asyncspec.types.errors import StartupError

_DTYPES = {"BF16": ("bfloat16", 2), "F16": ("float16", 2), "F32": ("float32", 4)}  # our name, and item size
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_Count = Annotated[int, Meta(ge=0)]


class Tensor(Struct, frozen=True):
    file: int  # an open descriptor
    offset: int
    dtype: str
    shape: tuple[int, ...]


class ModelTensors(Struct, frozen=True):
    layers: list[dict[str, Tensor]]
    ends: dict[str, Tensor]  # the embedding, the final norm and, unless it is tied, the head

    def exact_dtype(self) -> str:
        """The narrowest type that holds every matrix unchanged."""
        groups = (*self.layers, self.ends)
        dtypes = {tensor.dtype for group in groups for tensor in group.values() if len(tensor.shape) == 2}
        return dtypes.pop() if len(dtypes) == 1 else "float32"


class _Entry(Struct):
    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


@contextmanager
def open_tensors(checkpoint: Checkpoint, architecture: Architecture) -> Iterator[ModelTensors]:
    with ExitStack() as stack:
        found: dict[str, Tensor] = {}
        for path in checkpoint.weight_files():
            try:
                found |= _read_header(stack.enter_context(path.open("rb")))
            except (OSError, ValueError, msgspec.DecodeError) as error:
                raise StartupError(f"{path.name} of {checkpoint.name} cannot be loaded: {error}.") from None
        try:
            tensors = _arrange(found, architecture)
        except ValueError as error:
            raise StartupError(f"The weights of {checkpoint.name} do not match its config.json: {error}.") from None
        yield tensors


def _read_header(file: BinaryIO) -> dict[str, Tensor]:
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
        if entry.dtype not in _DTYPES:
            raise ValueError(f"{name} is {entry.dtype}, and the CPU kernels read only {', '.join(_DTYPES)}")
        dtype, item_bytes = _DTYPES[entry.dtype]
        begin, end = entry.data_offsets
        if end - begin != math.prod(entry.shape) * item_bytes:
            raise ValueError(f"the bytes of {name} do not fit its shape")
        if data_start + end > size:
            raise ValueError(f"it is truncated before the end of {name}")
        tensors[name.removeprefix("model.")] = Tensor(file.fileno(), data_start + begin, dtype, entry.shape)
    return tensors


def _arrange(found: dict[str, Tensor], architecture: Architecture) -> ModelTensors:
    """Sorts the tensors into layers and ends, and empties `found`. Raises ValueError if they do not fit."""

    def take(prefix: str, shapes: Shapes) -> dict[str, Tensor]:
        for name, shape in shapes.items():
            if prefix + name not in found:
                raise ValueError(f"{prefix}{name} is missing")
            if (actual := found[prefix + name].shape) != shape:
                raise ValueError(f"{prefix}{name} has shape {list(actual)}, not {list(shape)}")
        return {name: found.pop(prefix + name) for name in shapes}

    end_shapes = architecture.end_shapes()
    if architecture.tied:
        del end_shapes["lm_head.weight"]
        if head := found.pop("lm_head.weight", None):  # a tied pair may be saved under either name, or both
            found.setdefault("embed_tokens.weight", head)
    ends = take("", end_shapes)
    layers = [take(f"layers.{index}.", architecture.layer_shapes()) for index in range(len(architecture.windows))]
    if found:
        raise ValueError(f"{min(found)} has no place in the model")
    return ModelTensors(layers, ends)
