"""Finds a model's tensors in safetensors files and checks them. The kernels then read the bytes themselves."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Annotated, BinaryIO

import msgspec
from msgspec import Meta, Struct

from asyncspec.models.architecture import Architecture, weights_in
from asyncspec.models.checkpoint import Checkpoint
from asyncspec.types.errors import StartupError, UnsupportedError

_ITEM_BYTES = {"BF16": 2, "F16": 2, "F32": 4}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_WRAPPERS = re.compile(r"^(model\.|language_model\.)+")
_CHUNK = 1 << 22  # bytes
_Count = Annotated[int, Meta(ge=0)]


class Tensor(Struct, frozen=True):
    file: int  # an open descriptor
    offset: int
    size: int  # in bytes
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]


Tensors = dict[str, Tensor]


class _Entry(Struct):
    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


@contextmanager
def open_tensors(checkpoint: Checkpoint, architecture: Architecture) -> Iterator[Tensors]:
    """The tensor of each of the architecture's weights, by name."""
    if not (paths := checkpoint.weight_files()):
        raise UnsupportedError("its kernels read safetensors files, and the model has none")
    with ExitStack() as stack:
        found: Tensors = {}
        for path in paths:
            try:
                found |= _read_header(stack.enter_context(path.open("rb")))
            except (OSError, ValueError, msgspec.DecodeError) as error:
                raise StartupError(f"{path.name} of {checkpoint.name} cannot be loaded: {error}.") from None
        if architecture.tied:
            _tie(found, architecture.embedding.weight.name, architecture.head.weight.name)
        yield _select(found, architecture, checkpoint.name)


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
        tensor = Tensor(file.fileno(), data_start + begin, end - begin, entry.dtype, entry.shape)
        tensors[_WRAPPERS.sub("", name)] = tensor
    return tensors


def _tie(found: Tensors, *names: str) -> None:
    """A tied pair may be saved under either name, or both. As in transformers, two that differ stay apart."""
    saved = [found[name] for name in names if name in found]
    if len(saved) == 1 or (saved and _equal(*saved)):
        found |= dict.fromkeys(names, saved[0])


def _equal(first: Tensor, second: Tensor) -> bool:
    def chunks(tensor: Tensor) -> Iterator[bytes]:
        for done in range(0, tensor.size, _CHUNK):
            yield os.pread(tensor.file, min(_CHUNK, tensor.size - done), tensor.offset + done)

    alike = (first.dtype, first.shape) == (second.dtype, second.shape)
    return alike and all(map(bytes.__eq__, chunks(first), chunks(second)))


def _select(found: Tensors, architecture: Architecture, owner: str) -> Tensors:
    """Other names or types than the family expects may be a layout that transformers knows. Other shapes are not."""
    shapes = {weight.name: weight.whole for weight in weights_in(architecture)}
    for name, shape in shapes.items():
        if not (tensor := found.get(name)):
            raise UnsupportedError(f"the tensor {name} is missing")
        if tensor.dtype not in _ITEM_BYTES:
            raise UnsupportedError(f"{name} is {tensor.dtype!r}, and its kernels read only {', '.join(_ITEM_BYTES)}")
        if tensor.shape != shape:
            raise StartupError(
                f"The weights of {owner} do not match its config.json: "
                f"{name} has shape {list(tensor.shape)}, not {list(shape)}."
            )
    spare = tuple(architecture.spare)
    if extra := [name for name in found if name not in shapes and not name.startswith(spare)]:
        raise UnsupportedError(f"the tensor {min(extra)!r} has no place in the model")
    return {name: found[name] for name in shapes}
