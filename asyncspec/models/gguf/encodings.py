"""The bits of each GGUF type that the kernels hold exactly."""

from collections.abc import Iterable

from msgspec.structs import replace

from asyncspec.models.encoding import MXFP4, Encoding, Field, Layout, Stored, in_turn

_HALF, _OUTER = Field("F16", 32), Field("F16", 256)
_BYTE_16, _BYTE_32 = Field("I8", 16), Field("I8", 32)
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _planes(width: int, count: int, *, byte: int, run: int) -> tuple[int, Iterable[int]]:
    """The numbers fill the lowest bits of `run` bytes, then the next bits of the same bytes, and so on."""
    held = run * 8 // width
    return width, [8 * (byte + i // held * run + i % run) + i % held // run * width for i in range(count)]


def _half(byte: int) -> Stored:
    return Stored.of(in_turn(16, byte=byte))


def _small(bits: int, *, offset: bool) -> Encoding:
    """Q4_0, Q4_1, Q5_0 and Q5_1: one or two halves, any fifth bits, and the nibbles."""
    start = 4 if offset else 2
    high = [in_turn(1, 32, byte=start)] * (bits - 4)
    layout = Layout(bits=bits, scale=_HALF)
    return Encoding(
        layout=replace(layout, offset=_HALF) if offset else replace(layout, zero=1 << bits - 1),
        size=32,
        bytes=start + 4 * bits,
        levels=Stored.of(_planes(4, 32, byte=start + 4 * len(high), run=16), *high),
        scale=_half(0),
        offset=_half(2) if offset else None,
    )


def _six_bits(byte: int, nibble: int) -> Stored:
    """The scales or minima of Q4_K and Q5_K. Four fill the low bits of bytes, and lend the top two to the others."""
    starts = [8 * (byte + i) for i in range(4)]
    low = starts + [8 * (12 + i) + 4 * nibble for i in range(4)]
    return Stored.of((4, low), (2, [start + shift for shift in (4, 6) for start in starts]))


_Q4_K = Encoding(
    layout=Layout(bits=4, scale=_BYTE_32, outer_scale=_OUTER, offset=_BYTE_32, outer_offset=_OUTER),
    size=256,
    bytes=144,
    levels=Stored.of(_planes(4, 256, byte=16, run=32)),
    scale=_six_bits(4, 0),
    outer_scale=_half(0),
    offset=replace(_six_bits(8, 1), times=-1),
    outer_offset=_half(2),
)

_UNNAMED = {
    "Q4_0": _small(4, offset=False),
    "Q4_1": _small(4, offset=True),
    "Q5_0": _small(5, offset=False),
    "Q5_1": _small(5, offset=True),
    "Q8_0": Encoding(
        layout=Layout(bits=8, scale=_HALF), size=32, bytes=34, levels=Stored.of(in_turn(8, 32, byte=2)), scale=_half(0)
    ),
    "Q2_K": Encoding(
        layout=Layout(bits=2, scale=_BYTE_16, outer_scale=_OUTER, offset=_BYTE_16, outer_offset=_OUTER),
        size=256,
        bytes=84,
        levels=Stored.of(_planes(2, 256, byte=16, run=32)),
        scale=Stored.of((4, range(0, 128, 8))),
        outer_scale=_half(80),
        offset=Stored.of((4, range(4, 128, 8)), times=-1),
        outer_offset=_half(82),
    ),
    "Q3_K": Encoding(
        layout=Layout(bits=3, zero=4, scale=_BYTE_16, outer_scale=_OUTER),
        size=256,
        bytes=110,
        levels=Stored.of(_planes(2, 256, byte=32, run=32), _planes(1, 256, byte=0, run=32)),
        scale=Stored.of(_planes(4, 16, byte=96, run=8), _planes(2, 16, byte=104, run=4), plus=-32),
        outer_scale=_half(108),
    ),
    "Q4_K": _Q4_K,
    "Q5_K": replace(
        _Q4_K,
        layout=replace(_Q4_K.layout, bits=5),
        bytes=176,
        levels=Stored.of(_planes(4, 256, byte=48, run=32), _planes(1, 256, byte=16, run=32)),
    ),
    "Q6_K": Encoding(
        layout=Layout(bits=6, zero=32, scale=_BYTE_16, outer_scale=_OUTER),
        size=256,
        bytes=210,
        levels=Stored.of(_planes(4, 256, byte=0, run=64), _planes(2, 256, byte=128, run=32)),
        scale=Stored.of(in_turn(8, 16, byte=192)),
        outer_scale=_half(208),
    ),
    "IQ4_NL": replace(_small(4, offset=False), layout=Layout(bits=4, table=_IQ4, scale=_HALF)),
    "IQ4_XS": Encoding(
        layout=Layout(bits=4, table=_IQ4, scale=_BYTE_32, outer_scale=_OUTER),
        size=256,
        bytes=136,
        levels=Stored.of(_planes(4, 256, byte=8, run=16)),
        scale=Stored.of(in_turn(4, 8, byte=4), in_turn(2, 8, byte=2), plus=-32),
        outer_scale=_half(0),
    ),
    "MXFP4": Encoding(
        layout=MXFP4,
        size=32,
        bytes=17,
        levels=Stored.of(_planes(4, 32, byte=1, run=16)),
        scale=Stored.of(in_turn(8)),
    ),
}
ENCODINGS = {name: replace(encoding, name=name) for name, encoding in _UNNAMED.items()}
