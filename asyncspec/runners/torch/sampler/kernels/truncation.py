"""Top-k, top-p and min-p without sorting.

If the token with the best score is kept, it is the pick. If it is not, neither is any token with a value no larger, so
the next to try is the best above it. Each try leaves a uniform share of the mass above, so top-p takes 1 - log(top_p)
tries on average. A try reads only the groups that reach above its token, and none if that is the likeliest.
"""

import triton
import triton.language as tl

from asyncspec.runners.torch.sampler.kernels import layout as at
from asyncspec.runners.torch.sampler.kernels.layout import GROUP, INFINITY, TILE_GROUPS, first_peak, gumbel, load_float

# Noise spans less than 26, so a token this far below the peak never wins, and 2**20 of them weigh less than a rounding.
_REACH = tl.constexpr(32.0)
_BOUND_STEPS = tl.constexpr(14)  # of the bisection that bounds the k-th largest value


@triton.jit
def best_kept(
    row: tl.tensor,
    values: tl.tensor,
    peaks: tl.tensor,
    listed: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    token: tl.tensor,
) -> tl.tensor:
    """`token` has the best score of all, `total` is the row's mass, and `peaks` are those of its groups."""
    top_k, top_p = tl.load(row + at.TOP_K), load_float(row + at.TOP_P)
    floor = peak + load_float(row + at.LOG_MIN_P)
    value = tl.load(values + token)

    # Top-p is a share of the top k's mass. The k-th value is above `low` and at most `high`, and that mass is between
    # the masses above the two. They close in only as far as a decision needs. Without top-k they start out equal.
    low, high, low_mass, high_mass = peak - _REACH - tl.abs(peak) * 1e-6, peak, total, total
    if (top_k > 0) & (value < peak):
        low, high_mass = _below_kth(peaks, top_k, low, high), tl.zeros_like(total)
        if top_p < 1:
            _, low_mass = _above(values, peaks, listed, peak, low)

    kept = value == peak
    while not kept:
        kept = (value > low) & (value >= floor)
        if kept & ((top_k > 0) | (top_p < 1)):
            count, mass = _above(values, peaks, listed, peak, value)
            kept = (top_k == 0) | (count < top_k)
            if kept & (top_p < 1):
                high, high_mass = tl.minimum(high, value), tl.maximum(high_mass, mass + tl.exp(value - peak))
                middle = low * 0.5 + high * 0.5
                while (top_p * high_mass <= mass) & (mass < top_p * low_mass) & (low < middle) & (middle < high):
                    middle_count, middle_mass = _above(values, peaks, listed, peak, middle)
                    if middle_count >= top_k:
                        low, low_mass = middle, middle_mass
                    else:
                        high = middle
                    if middle_count <= top_k:
                        high_mass = middle_mass
                    middle = low * 0.5 + high * 0.5
                kept = mass < top_p * low_mass
        if not kept:
            token = _best_above(row, values, peaks, listed, tl.maximum(value, low), floor)
            value = tl.load(values + token)
            kept = value == peak
    return token


@triton.jit
def _below_kth(peaks: tl.tensor, top_k: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Raises `low` while k groups still reach above it, since then k tokens do."""
    for _ in range(_BOUND_STEPS):
        middle = low * 0.5 + high * 0.5
        enough = tl.sum((peaks > middle).to(tl.int32)) >= top_k
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle)
    return low


@triton.jit
def _above(
    values: tl.tensor, peaks: tl.tensor, listed: tl.tensor, peak: tl.tensor, level: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The number and the mass of the tokens above `level`."""
    length = _list_groups(peaks > level, listed)
    counts, masses = tl.zeros((TILE_GROUPS, GROUP), tl.int32), tl.zeros((TILE_GROUPS, GROUP), tl.float32)
    for start in range(0, length, TILE_GROUPS):
        _, x = _load_groups(values, listed, start, length)
        counts += (x > level).to(tl.int32)
        masses += tl.where(x > level, tl.exp(x - peak), 0.0)
    return tl.sum(counts), tl.sum(masses)


@triton.jit
def _best_above(
    row: tl.tensor, values: tl.tensor, peaks: tl.tensor, listed: tl.tensor, level: tl.tensor, floor: tl.tensor
) -> tl.tensor:
    """The token with the best score among those above `level` and not below `floor`. The peak is among them."""
    length = _list_groups((peaks > level) & (peaks >= floor), listed)
    best, winner = tl.full((), -INFINITY, tl.float32), tl.full((), 0, tl.int32)
    for start in range(0, length, TILE_GROUPS):
        tokens, x = _load_groups(values, listed, start, length)
        score, token = first_peak(tl.where((x > level) & (x >= floor), x + gumbel(row, tokens), -INFINITY), tokens)
        best, winner = tl.maximum(score, best), tl.where(score > best, token, winner)
    return winner


@triton.jit
def _list_groups(wanted: tl.tensor, listed: tl.tensor) -> tl.tensor:
    """Writes the wanted groups in order, and returns how many they are. Threads read each other's entries."""
    ones = wanted.to(tl.int32)
    tl.debug_barrier()
    tl.store(listed + tl.cumsum(ones) - 1, tl.arange(0, wanted.shape[0]), wanted)
    tl.debug_barrier()
    return tl.sum(ones)


@triton.jit
def _load_groups(
    values: tl.tensor, listed: tl.tensor, start: tl.tensor, length: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    entries = start + tl.arange(0, TILE_GROUPS)[:, None]
    tokens = tl.load(listed + entries, entries < length, 0.0).to(tl.int32) * GROUP + tl.arange(0, GROUP)[None, :]
    return tokens, tl.load(values + tokens, entries < length, -INFINITY)
