"""A tensor of a checkpoint, or a part of one, before any file is open."""

import math
from typing import Self

from msgspec import Struct
from msgspec.structs import replace


class Weight(Struct, frozen=True):
    """Indexed like an array, on its first axis."""

    name: str  # of the tensor, without the "model." that most checkpoints put first
    whole: tuple[int, ...]  # the shape that the tensor must have
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in numbers, as is the offset
    offset: int = 0
    swapped: bool = False  # whether a checkpoint of floats stores the last two axes the other way round

    @classmethod
    def of(cls, name: str, *shape: int) -> Self:
        return cls(name, shape, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    def __getitem__(self, index: int | slice) -> Self:
        (size, *shape), (stride, *strides) = self.shape, self.strides
        if isinstance(index, int):
            first = range(size)[index]
        else:
            kept = range(size)[index]
            first, shape, strides = kept.start, [len(kept), *shape], [stride * kept.step, *strides]
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=self.offset + first * stride)
