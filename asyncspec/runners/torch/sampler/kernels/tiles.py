"""The first kernel: bias, penalties, mask, temperature and noise, for one tile of one row."""

import triton
import triton.language as tl

from asyncspec.runners.torch.sampler.kernels import layout as at
from asyncspec.runners.torch.sampler.kernels.layout import (
    GROUP,
    INFINITY,
    LOWEST,
    TILE,
    TILE_GROUPS,
    VARYING,
    first_peak,
    gumbel,
    load_float,
    load_logits,
    weights,
)


@triton.jit(do_not_specialize=VARYING)
def summarise(
    logits: tl.tensor,
    logit_type: tl.int32,
    stride: tl.int64,
    vocab_size: tl.int32,
    words: tl.tensor,
    first: tl.int32,
    values: tl.tensor,
    groups: tl.tensor,
    summaries: tl.tensor,
    counts: tl.tensor,
    TILES: tl.constexpr,
) -> None:
    index, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row = at.find_row(words, first + index)
    own = tile * TILE_GROUPS + tl.arange(0, TILE_GROUPS)
    tokens = own[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    values += index * tl.num_programs(1) * TILE
    groups += index * at.GROUP_PARTS * TILES * TILE_GROUPS + own
    summaries += index * at.SUMMARY_PARTS * TILES + tile
    x = load_logits(logits, logit_type, (first + index) * stride, tokens, vocab_size)

    if tl.load(row + at.LOGPROBS) >= 0:
        raw_peaks = tl.max(x, 1)
        raw_peak = tl.max(raw_peaks)
        tl.store(groups + at.GROUP_RAW_PEAKS * TILES * TILE_GROUPS, raw_peaks)
        tl.store(summaries + at.RAW_PEAK * TILES, raw_peak)
        tl.store(summaries + at.RAW_MASS * TILES, tl.sum(weights(x, raw_peak)))
    if tl.load(row + at.FORCED) >= 0:
        return

    if tl.load(row + at.BIASES) > 0:
        x += _biases(words + tl.load(row + at.BIASES_AT), tl.load(row + at.BIASES), tokens)
    if tl.load(row + at.PENALISED) > 0:
        line = counts + tl.load(row + at.LINE).to(tl.int64) * vocab_size
        x = _penalised(x, tl.load(line + tokens, tokens < vocab_size, 0), row, words, tokens)
        x = tl.where(tokens < vocab_size, x, -INFINITY)  # a draft may have an id that is outside
    if tl.load(row + at.MASK_AT) > 0:
        bits = tl.load(words + tl.load(row + at.MASK_AT) + (tokens >> 5), tokens < vocab_size, 0)
        x = tl.where(bits >> (tokens & 31) & 1 != 0, x, -INFINITY)

    # A NaN beats everything, as token -1.
    peak, token = first_peak(tl.where(x == x, x, INFINITY), tl.where(x == x, tokens, -1))
    tl.store(summaries + at.PEAK * TILES, peak)
    tl.store(summaries + at.PEAK_TOKEN * TILES, token)
    temperature = load_float(row + at.TEMPERATURE)
    if temperature > 0:
        x = tl.div_rn(x, temperature)  # on a GPU, `/` is approximate
        score, token = first_peak(x + gumbel(row, tokens), tokens)
        tl.store(summaries + at.SCORE * TILES, score)
        tl.store(summaries + at.SCORE_TOKEN * TILES, token)
        if tl.load(row + at.TRUNCATED) > 0:
            tl.store(values + tokens, x)
            tl.store(groups + at.GROUP_PEAKS * TILES * TILE_GROUPS, tl.max(x, 1))
            tl.store(summaries + at.MASS * TILES, tl.sum(weights(x, tl.div_rn(peak, temperature))))


@triton.jit
def _biases(biased: tl.tensor, count: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Each token looks itself up by bisection."""
    found, left = tl.zeros_like(tokens), count
    while left > 1:
        further = found + left // 2
        found = tl.where(tl.load(biased + further) <= tokens, further, found)
        left -= left // 2
    return tl.where(tl.load(biased + found) == tokens, load_float(biased + count + found), 0.0)


@triton.jit
def _penalised(x: tl.tensor, counts: tl.tensor, row: tl.tensor, words: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    draft = words + tl.load(row + at.DRAFT_AT)
    for position in range(tl.load(row + at.DRAFTED)):
        counts += tl.where(tokens == tl.load(draft + position), 2, 0)
    repetition = load_float(row + at.REPETITION)
    changed = tl.where(x > 0, tl.div_rn(x, repetition), x * repetition)
    penalty = load_float(row + at.FREQUENCY) * (counts >> 1).to(tl.float32) + load_float(row + at.PRESENCE)
    changed -= tl.where(counts > 1, penalty, 0.0)
    return tl.where(counts > 0, tl.where(changed < LOWEST, LOWEST, changed), x)  # a penalty never rules a token out
