"""A tensor that is read some rows at a time, whatever file or format holds it."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from asyncspec.models.encoding import Encoding

FLOAT_BYTES = {"BF16": 2, "F16": 2, "F32": 4}

Bytes = NDArray[np.uint8]
Reader = Callable[[int, int], Bytes]


class Tensor(Struct, frozen=True, eq=False):
    """A row runs along the last axis, and the other axes together number the rows."""

    shape: tuple[int, ...]
    dtype: str | Encoding  # a string is as safetensors has it
    read: Reader  # from the first row and a count to [row][byte]. Threads call it at once, and it may raise OSError
    order: tuple[int, ...] = ()  # if the columns are shuffled, the input that each multiplies

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    def floats(self, first: int, count: int) -> NDArray[np.float32]:
        return floats(self.read(first, count), self.dtype)

    def stretch(self, start: int, rows: int) -> "Tensor":
        return Tensor((rows, self.shape[-1]), self.dtype, lambda first, count: self.read(start + first, count))

    def swapped(self) -> "Tensor":
        """With the last two axes exchanged."""
        *outer, rows, columns = self.shape

        def slab(index: int) -> NDArray[np.generic]:
            numbers = self.read(index * rows, rows)
            return numbers.view(f"u{numbers.shape[1] // columns}")

        def read(first: int, count: int) -> Bytes:  # the rows must lie within one slab
            index, start = divmod(first, columns)
            return np.ascontiguousarray(recent(slab, index)[:, start : start + count].T).view(np.uint8)

        return Tensor((*outer, columns, rows), self.dtype, read)


Tensors = dict[str, Tensor]


def floats(data: Bytes, dtype: str | Encoding) -> NDArray[np.float32]:
    if dtype == "BF16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return data.view(np.float16 if dtype == "F16" else np.float32).astype(np.float32)


@functools.lru_cache(maxsize=6)  # a matrix is packed from up to three weights, and their scales
def recent(load: Callable[..., Any], *arguments: int) -> Any:
    """Holds on to a few tensors whose rows are scattered over all their bytes."""
    return load(*arguments)


def rows_in_file(file: BinaryIO, offset: int, row_bytes: int) -> Reader:
    """Mapping the file would count its pages as this process's memory, and crash it if the file were cut short."""

    def read(first: int, count: int) -> Bytes:
        rows = np.empty((count, row_bytes), np.uint8)
        if os.preadv(file.fileno(), [rows.data], offset + first * row_bytes) < rows.size:
            raise OSError(f"{os.path.basename(file.name)} was cut short while it was being read")
        return rows

    return read
