"""What the kernels read a model's weights through, and the form in which they are to hold each matrix."""

import math
from collections import Counter

import numpy as np
from msgspec import Struct

from asyncspec.models.architecture import Architecture
from asyncspec.models.encoding import Encoding, Layout
from asyncspec.models.tensor import FLOAT_BYTES, Bytes, Reader, Tensor, Tensors
from asyncspec.models.weight import Weight
from asyncspec.runners.cpu.int4 import choose_layouts
from asyncspec.runners.cpu.roles import places_of


class Table(Struct, frozen=True):
    name: str
    rows: int
    columns: int
    stored: str | Encoding
    packed: str | Layout  # "int8", or as it is stored, or "F32", or a layout of int4.py
    order: tuple[int, ...]
    read: Reader

    @property
    def bytes(self) -> int:
        """Once it is packed, nearly."""
        size = self.packed.bits / 8 if isinstance(self.packed, Layout) else FLOAT_BYTES.get(self.packed, 1)
        return math.ceil(self.rows * self.columns * size)


class Weights:
    def __init__(self, architecture: Architecture, tensors: Tensors, quantization: str) -> None:
        self._tensors = tensors
        places = places_of(architecture)
        embedding, head = architecture.embedding.weight, architecture.head.weight
        if embedding != head and tensors[embedding.name] is tensors[head.name]:
            del places[embedding]
        layouts = choose_layouts(places) if quantization == "int4" else {}
        self.tables = {}
        for weight, place in places.items():
            tensor = tensors[weight.name]
            # A slight change of a router's scores changes the experts. A control is tiny, and scales a whole result.
            exact = quantization == "none" or place.role == "router"
            exact |= place.role == "control" and not isinstance(tensor.dtype, Encoding)
            self.tables[weight] = _table(weight, tensor, None if exact else layouts.get(place, "int8"))
        self.bytes = sum(table.bytes for table in self.tables.values())
        self.tables.setdefault(embedding, self.tables[head])

    @property
    def precision(self) -> str:
        """The forms of the quantized weights, the commonest first."""
        sizes = Counter[str]()
        for table in self.tables.values():
            if isinstance(table.packed, Layout):
                sizes[table.stored.name if isinstance(table.stored, Encoding) else "int4"] += table.bytes
            elif table.packed == "int8":
                sizes["int8"] += table.bytes
        return " + ".join(name for name, _ in sizes.most_common())

    def vector(self, weight: Weight) -> list[float]:
        """All its numbers, in order, whatever its shape."""
        places = weight.offset + np.dot(weight.strides, np.indices(weight.shape).reshape(len(weight.shape), -1))
        rows, columns = np.divmod(places, weight.whole[-1])
        first = int(rows[0])
        values = self._tensors[weight.name].floats(first, int(rows[-1]) + 1 - first)[rows - first, columns]
        if not np.isfinite(values).all():
            raise RuntimeError(f"{weight.name} holds a number that is not finite")
        return list(values.tolist())


def _table(weight: Weight, tensor: Tensor, rounded: str | Layout | None) -> Table:
    """`rounded` is what floats become. With None, every weight stays exact, and as a float."""
    rows, columns = weight.shape
    start, step = weight.offset // columns, weight.strides[0] // columns

    def read(first: int, count: int) -> Bytes:
        return np.ascontiguousarray(tensor.read(start + first * step, (count - 1) * step + 1)[::step])

    packed: str | Layout
    if rounded is None:
        packed = tensor.dtype if isinstance(tensor.dtype, str) else "F32"
    else:
        packed = tensor.dtype.layout if isinstance(tensor.dtype, Encoding) else rounded
    return Table(weight.name, rows, columns, tensor.dtype, packed, tensor.order, read)
