"""Where the kernels find things, and the arithmetic that both use."""

import torch
import triton
import triton.language as tl

from asyncspec.runners.torch.sampler.inputs import FIELDS

TILE = tl.constexpr(4096)  # tokens that a program holds at a time
GROUP = tl.constexpr(64)  # consecutive tokens that share a peak
TILE_GROUPS = tl.constexpr(TILE.value // GROUP.value)

INFINITY = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
LOGIT_TYPES = torch.float32, torch.bfloat16, torch.float16

# A row's fields, as in inputs.py.
ROW_WORDS = tl.constexpr(len(FIELDS))
TEMPERATURE, TOP_K, TOP_P, LOG_MIN_P, TRUNCATED, PENALISED, PRESENCE, FREQUENCY, REPETITION, LOGPROBS = map(
    tl.constexpr, range(10)
)
BIASES, BIASES_AT, LINE, KEY_LOW, KEY_HIGH, FORCED, GUESS, DRAFTED, DRAFT_AT, MASK_AT = map(
    tl.constexpr, range(10, len(FIELDS))
)

# A row's temporaries are all float32, which holds a token exactly. A *value* is a logit after bias, penalties, mask
# and temperature, a *score* is a value with its noise, and a *mass* is a sum of exp(value - peak).
# `values` is [tiles * TILE], `groups` is [GROUP_PARTS, groups] and `summaries` is [SUMMARY_PARTS, tiles].
GROUP_PEAKS, GROUP_RAW_PEAKS, GROUP_LIST, GROUP_PARTS = map(tl.constexpr, range(4))
PEAK, PEAK_TOKEN, SCORE, SCORE_TOKEN, MASS, RAW_PEAK, RAW_MASS, SUMMARY_PARTS = map(tl.constexpr, range(8))

# Triton's disk cache is keyed on the constants that a kernel names, but not on those that it reads from a module.
_CONSTANTS = tl.constexpr(str({name: value for name, value in globals().items() if isinstance(value, tl.constexpr)}))

# Triton would compile again for an integer that is 1 or a multiple of 16, and for a pointer with another alignment.
VARYING = ["logits", "logit_type", "stride", "first", "width", "result_words"]


@triton.jit
def find_row(words: tl.tensor, index: tl.tensor) -> tl.tensor:
    tl.static_assert(_CONSTANTS != "")  # names them for the cache
    return words + index * ROW_WORDS


@triton.jit
def load_float(address: tl.tensor) -> tl.tensor:
    return tl.load(address).to(tl.float32, bitcast=True)


@triton.jit
def load_logits(
    logits: tl.tensor, logit_type: tl.tensor, start: tl.tensor, tokens: tl.tensor, end: tl.tensor
) -> tl.tensor:
    """`logits` points at int16 whatever its type, so one variant serves all. Tokens from `end` on are -infinity."""
    inside = tokens < end
    if logit_type == 0:
        raw = tl.load(logits.to(tl.pointer_type(tl.float32)) + start + tokens, inside, 0.0)
    else:
        bits = tl.load(logits + start + tokens, inside, 0)
        if logit_type == 1:
            raw = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
        else:
            raw = bits.to(tl.float16, bitcast=True).to(tl.float32)
    return tl.where(inside, raw, -INFINITY)


@triton.jit
def first_peak(values: tl.tensor, names: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The largest value, and the lowest of the names that have it."""
    peak = tl.max(values)
    return peak, tl.min(tl.where(values == peak, names, 2**24))


@triton.jit
def weights(values: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """A peak of -infinity gives zeros, not NaN."""
    return tl.exp(values - tl.maximum(peak, LOWEST))


@triton.jit
def gumbel(row: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The noise of decoding/noise.py."""
    hashed = _mix(tokens.to(tl.uint32) ^ tl.load(row + KEY_LOW).to(tl.uint32))
    hashed = _mix(hashed + tl.load(row + KEY_HIGH).to(tl.uint32))
    uniform = tl.minimum((hashed.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # The interpreter has no log1p. This is as exact: the quotient undoes the rounding of 1 - uniform.
    rest = 1 - uniform
    return -tl.log(tl.where(rest == 1, uniform, tl.log(rest) * tl.div_rn(uniform, rest - 1)))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x7FEB352D
    x = (x ^ x >> 15) * 0x846CA68B
    return x ^ x >> 16
