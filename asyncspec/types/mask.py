"""A set of token ids as a bitmask: token `t` is bit `t % 32` of word `t // 32`."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.uint32]


def mask_of(tokens: Iterable[int], vocab_size: int) -> Mask:
    bits = np.zeros(-(-vocab_size // 32) * 32, dtype=np.uint8)
    bits[list(tokens)] = 1
    return np.packbits(bits, bitorder="little").view(np.uint32)


def all_but(tokens: Iterable[int], vocab_size: int) -> Mask:
    """The bits beyond the vocabulary stay clear, so that an empty mask shows as one."""
    return ~mask_of([*tokens, *range(vocab_size, -(-vocab_size // 32) * 32)], vocab_size)


def contains(mask: Mask, token: int) -> bool:
    return bool(mask.item(token >> 5) >> (token & 31) & 1)
