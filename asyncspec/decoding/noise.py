"""The sampler's noise: a hash of (seed, choice, position, token), so that nothing else can change a pick.

The engine hashes the first three into a row's 64-bit key. A runner finishes the job for each token:

    mix(x)  = x ^= x >> 16; x *= 0x7FEB352D; x ^= x >> 15; x *= 0x846CA68B; x ^= x >> 16      (32-bit unsigned)
    h       = mix(mix(token ^ low32(key)) + high32(key))
    v       = min((float32(h) + 0.5) / 2**32, 1 - 2**-24)
    gumbel  = -log(-log1p(-v))

Large noise comes from small `v`, where float32 is dense, so rare tokens keep their true frequency.
"""

import math
from functools import cache

_BITS, _LOW = 2**64 - 1, 2**32 - 1


def _mix(x: int) -> int:
    """The SplitMix64 step."""
    x = (x + 0x9E3779B97F4A7C15) & _BITS
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _BITS
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _BITS
    return x ^ x >> 31


_mix_position = cache(_mix)  # there are no more positions than the model's context has


def choice_key(seed: int, choice: int) -> int:
    return _mix(_mix(seed) ^ choice)


def row_key(choice_key: int, position: int) -> int:
    """`position` counts output tokens, from 0."""
    return choice_key ^ _mix_position(position)


def gumbel(key: int, token: int) -> float:
    """A token's noise in a row, but for rounding, so only a drafter may use it."""
    hashed = _mix32(_mix32(token ^ key & _LOW) + (key >> 32) & _LOW)
    return -math.log(-math.log1p(-(hashed + 0.5) / 2**32))


def _mix32(x: int) -> int:
    x = (x ^ x >> 16) * 0x7FEB352D & _LOW
    x = (x ^ x >> 15) * 0x846CA68B & _LOW
    return x ^ x >> 16
