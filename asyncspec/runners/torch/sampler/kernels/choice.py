"""The second kernel: a row's pick, its comparison with the draft, and its logprobs."""

import triton
import triton.language as tl

from asyncspec.runners.torch.sampler.kernels import layout as at
from asyncspec.runners.torch.sampler.kernels.layout import (
    GROUP,
    INFINITY,
    TILE,
    TILE_GROUPS,
    VARYING,
    first_peak,
    load_float,
    load_logits,
    weights,
)
from asyncspec.runners.torch.sampler.kernels.truncation import best_kept


@triton.jit(do_not_specialize=VARYING)
def choose(
    logits: tl.tensor,
    logit_type: tl.int32,
    stride: tl.int64,
    vocab_size: tl.int32,
    words: tl.tensor,
    first: tl.int32,
    values: tl.tensor,
    groups: tl.tensor,
    summaries: tl.tensor,
    width: tl.int32,
    results: tl.tensor,
    result_words: tl.int32,
    TILES: tl.constexpr,
) -> None:
    index, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(vocab_size, TILE)
    row = at.find_row(words, first + index)
    results += (first + index) * result_words
    values += index * tiles * TILE
    groups += index * at.GROUP_PARTS * TILES * TILE_GROUPS
    summaries += index * at.SUMMARY_PARTS * TILES

    pick = tl.load(row + at.FORCED)
    if pick < 0:
        pick = _pick(row, values, groups, summaries, tiles, TILES)
    tl.store(results, pick)
    tl.store(results + 1, (pick != tl.load(row + at.GUESS)).to(tl.int32))

    alternatives = tl.load(row + at.LOGPROBS)
    if alternatives >= 0:
        start = (first + index) * stride
        peaks = _part(summaries, at.RAW_PEAK, tiles, TILES, -INFINITY)
        peak = tl.max(peaks)
        mass = tl.sum(_part(summaries, at.RAW_MASS, tiles, TILES, 0.0) * weights(peaks, peak))
        for beyond in range(vocab_size, width, TILE):  # ids that the tokenizer lacks count in the softmax
            raw = load_logits(logits, logit_type, start, beyond + tl.arange(0, TILE), width)
            higher = tl.maximum(peak, tl.max(raw))
            peak, mass = higher, mass * weights(peak, higher) + tl.sum(weights(raw, higher))
        normaliser = peak + tl.log(mass)
        _report(results + 2, pick, load_logits(logits, logit_type, start, tl.maximum(pick, 0), width) - normaliser)

        # The next alternative is in the group with the highest peak, whose peak then falls to its next logit.
        names = tl.arange(0, TILES * TILE_GROUPS)
        group_peaks = _part(groups, at.GROUP_RAW_PEAKS, tiles * TILE_GROUPS, TILES * TILE_GROUPS, -INFINITY)
        last, token = tl.full((), INFINITY, tl.float32), tl.full((), -1, tl.int32)
        for rank in range(alternatives):
            _, group = first_peak(group_peaks, names)
            tokens = group * GROUP + tl.arange(0, GROUP)
            near = load_logits(logits, logit_type, start, tokens, vocab_size)
            last, token = first_peak(_ranked_after(near, tokens, last, token), tokens)
            group_peaks = tl.where(names == group, tl.max(_ranked_after(near, tokens, last, token)), group_peaks)
            _report(results + 4 + 2 * rank, tl.where(last > -INFINITY, token, -1), last - normaliser)


@triton.jit
def _pick(
    row: tl.tensor, values: tl.tensor, groups: tl.tensor, summaries: tl.tensor, tiles: tl.tensor, TILES: tl.constexpr
) -> tl.tensor:
    peaks = _part(summaries, at.PEAK, tiles, TILES, -INFINITY)
    peak, pick = first_peak(peaks, _part(summaries, at.PEAK_TOKEN, tiles, TILES, 0.0).to(tl.int32))
    pick = tl.where(peak > -INFINITY, pick, -1)
    temperature = load_float(row + at.TEMPERATURE)
    peak = tl.div_rn(peak, temperature)
    if (temperature > 0) & (tl.abs(peak) < INFINITY):  # a temperature so low that the peak overflows is greedy
        scores = _part(summaries, at.SCORE, tiles, TILES, -INFINITY)
        _, pick = first_peak(scores, _part(summaries, at.SCORE_TOKEN, tiles, TILES, 0.0).to(tl.int32))
        if tl.load(row + at.TRUNCATED) > 0:
            masses = _part(summaries, at.MASS, tiles, TILES, 0.0) * weights(tl.div_rn(peaks, temperature), peak)
            group_peaks = _part(groups, at.GROUP_PEAKS, tiles * TILE_GROUPS, TILES * TILE_GROUPS, -INFINITY)
            listed = groups + at.GROUP_LIST * TILES * TILE_GROUPS
            pick = best_kept(row, values, group_peaks, listed, peak, tl.sum(masses), pick)
    return pick


@triton.jit
def _part(parts: tl.tensor, PART: tl.constexpr, count: tl.tensor, SIZE: tl.constexpr, OTHER: tl.constexpr) -> tl.tensor:
    entries = tl.arange(0, SIZE)
    return tl.load(parts + PART * SIZE + entries, entries < count, OTHER)


@triton.jit
def _ranked_after(raw: tl.tensor, tokens: tl.tensor, last: tl.tensor, token: tl.tensor) -> tl.tensor:
    return tl.where((raw < last) | ((raw == last) & (tokens > token)), raw, -INFINITY)


@triton.jit
def _report(pair: tl.tensor, token: tl.tensor, logprob: tl.tensor) -> None:
    tl.store(pair, token)
    tl.store(pair + 1, logprob.to(tl.int32, bitcast=True))
