"""Quantized weights as data: what their numbers mean, and where a file keeps their bits. Kernels know no formats."""

from collections.abc import Iterable
from typing import Literal, Self

from msgspec import Struct

CHUNK = 256  # inputs; every span and block divides it


class Field(Struct, frozen=True):
    """One number for each `span` inputs. A half_power is a byte e that stands for 2 ** (e - 128)."""

    type: Literal["I8", "half_power", "F16", "BF16", "F32"]
    span: int


class Layout(Struct, frozen=True, kw_only=True):
    """A weight is scale * outer_scale * (level - zero - zeros) + offset * outer_offset, less the fields it lacks.

    The scale's span is at least 16. `zeros` or an `offset`, never both, has that span too. An outer span is CHUNK.
    """

    bits: int  # of a level: 2 to 6, or 8, and signed only then
    zero: int = 0
    table: tuple[int, ...] = ()  # if there is one, four bits choose the level from it
    scale: Field
    outer_scale: Field | None = None
    zeros: Field | None = None
    offset: Field | None = None
    outer_offset: Field | None = None
    rotated: bool = False  # by the Walsh-Hadamard transform of each 64 weights


# Each four-bit float, doubled, plus 12. Some instruction sets multiply faster if no level is negative.
_E2M1 = tuple(12 + sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))
MXFP4 = Layout(bits=4, zero=12, table=_E2M1, scale=Field("half_power", 32))


class Part(Struct, frozen=True):
    """Some bits of each of a block's numbers. Positions count little-endian bits. No part spans two 32-bit words."""

    width: int
    positions: tuple[int, ...]


class Stored(Struct, frozen=True):
    """Each number is its parts put together, the lowest bits first, times a sign, plus a constant."""

    parts: tuple[Part, ...]
    times: Literal[1, -1] = 1
    plus: int = 0

    @classmethod
    def of(cls, *parts: tuple[int, Iterable[int]], times: Literal[1, -1] = 1, plus: int = 0) -> Self:
        return cls(tuple(Part(width, tuple(positions)) for width, positions in parts), times, plus)


class Encoding(Struct, frozen=True, kw_only=True):
    """A row of weights is a row of blocks. Each block has every field of the layout."""

    name: str = ""
    layout: Layout
    size: int  # weights in a block
    bytes: int  # at most twice CHUNK
    levels: Stored
    scale: Stored
    outer_scale: Stored | None = None
    zeros: Stored | None = None
    offset: Stored | None = None
    outer_offset: Stored | None = None


def in_turn(width: int, count: int = 1, *, byte: int = 0) -> tuple[int, Iterable[int]]:
    """A part whose numbers follow one another from that byte on."""
    return width, range(8 * byte, 8 * byte + width * count, width)
