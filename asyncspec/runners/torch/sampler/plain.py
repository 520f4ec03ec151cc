"""The sampler in plain torch operators. Each stage takes only the rows that ask for it."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from asyncspec.runners.torch.sampler.inputs import ROW, Inputs, Rows
from asyncspec.runners.torch.tables import ranges, upload

_LOWEST = torch.finfo(torch.float32).min


def sample(inputs: Inputs, logits: Tensor, chunk: slice, results: Tensor) -> None:
    """Fills `results[chunk]`."""
    rows, raw, results = inputs.rows[chunk], logits[chunk], results[chunk]
    values = raw[:, : inputs.vocab_size].to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    _add_biases(inputs, rows, values)
    _change(rows["penalised"] > 0, rows, values, lambda *some: _penalised(inputs, *some))
    _change(rows["mask_at"] > 0, rows, values, lambda *some: _masked(inputs, *some))
    impossible = ~(values.amax(1, keepdim=True) > -torch.inf)  # as is a row with a NaN
    _change(rows["temperature"] > 0, rows, values, _scores)
    picks = values.argmax(1, keepdim=True).masked_fill_(impossible, -1)
    forced = _column(rows, "forced", values)
    picks = torch.where(forced < 0, picks, forced)
    results[:, :1], results[:, 1:2] = picks, picks != _column(rows, "guess", values)

    if len(reported := np.flatnonzero(rows["logprobs"] >= 0)):
        index = upload(reported, np.int64, raw.device)
        pairs = _logprobs(raw[index].float(), picks[index], inputs.vocab_size, results.shape[1] // 2 - 2)
        results[:, 2:].index_copy_(0, index, pairs)


def _change(chosen: NDArray[np.bool_], rows: Rows, values: Tensor, change: Callable[[Rows, Tensor], Tensor]) -> None:
    if chosen.all():
        values.copy_(change(rows, values))
    elif chosen.any():
        index = upload(chosen.nonzero()[0], np.int64, values.device)
        values.index_copy_(0, index, change(rows[chosen], values[index]))


def _column(rows: Rows, field: str, like: Tensor) -> Tensor:
    return upload(rows[field].copy(), ROW[field], like.device)[:, None]


def _add_biases(inputs: Inputs, rows: Rows, values: Tensor) -> None:
    if (counts := rows["biases"]).any():
        at, words = ranges(rows["biases_at"], counts), inputs.host_words
        places = upload(np.arange(len(rows)).repeat(counts) * inputs.vocab_size + words[at], np.int64, values.device)
        biases = upload(words[at + counts.repeat(counts)].view(np.float32), np.float32, values.device)
        values.view(-1).index_add_(0, places, biases)


def _penalised(inputs: Inputs, rows: Rows, values: Tensor) -> Tensor:
    counts = inputs.counts.index_select(0, _column(rows, "line", values)[:, 0])
    draft = inputs.host_words[ranges(rows["draft_at"], rows["drafted"])]
    places = np.arange(len(rows)).repeat(rows["drafted"]) * inputs.vocab_size + draft
    index = upload(places[(draft >= 0) & (draft < inputs.vocab_size)], np.int64, values.device)
    counts.view(-1).index_add_(0, index, counts.new_full(index.shape, 2))

    settings = [_column(rows, field, values) for field in ("repetition", "frequency", "presence")]
    if _is_queued(values):  # finding the few tokens that have been seen would wait for the device
        return torch.where(counts > 0, _penalise(values, counts, *settings), values)
    seen = counts.nonzero(as_tuple=True)
    return values.index_put_(seen, _penalise(values[seen], counts[seen], *(each[seen[0], 0] for each in settings)))


def _penalise(values: Tensor, counts: Tensor, repetition: Tensor, frequency: Tensor, presence: Tensor) -> Tensor:
    changed = torch.where(values > 0, values / repetition, values * repetition)
    penalties = (frequency * (counts >> 1)).add_(presence).masked_fill_(counts < 2, 0)
    return changed.sub_(penalties).clamp_(min=_LOWEST)  # a penalty never rules a token out


def _is_queued(values: Tensor) -> bool:
    return values.is_cuda


def _masked(inputs: Inputs, rows: Rows, values: Tensor) -> Tensor:
    size = -(-inputs.vocab_size // 32)
    words = inputs.words[_column(rows, "mask_at", values) + torch.arange(size, device=values.device)]
    bits = words.view(torch.uint8)[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=values.device) & 1
    return values.masked_fill_(bits.flatten(1)[:, : inputs.vocab_size] == 0, -torch.inf)


def _scores(rows: Rows, values: Tensor) -> Tensor:
    """What a sampled row takes the largest of. It is greedy if its temperature is so low that its peak overflows."""
    scaled = values / _column(rows, "temperature", values)
    finite = scaled.amax(1, keepdim=True).isfinite()
    _change((rows["top_k"] > 0) | (rows["top_p"] < 1), rows, scaled, _within_top)
    _change(rows["log_min_p"] > -np.inf, rows, scaled, _within_min_p)
    noise = gumbel(_column(rows, "key_low", values), _column(rows, "key_high", values), values.shape[1])
    return torch.where(finite, scaled.add_(noise), values)


def _within_top(rows: Rows, values: Tensor) -> Tensor:
    """Top-k and top-p each give a lowest logit to keep, so tokens that tie with it are kept too."""
    ranked = values.sort(descending=True).values
    kth = ranked.gather(1, (_column(rows, "top_k", values).long() - 1) % values.shape[1])
    mass = (ranked - ranked[:, :1]).exp_().masked_fill_(ranked < kth, 0).cumsum_(1)
    top_p = _column(rows, "top_p", values)
    reached = (mass[:, :-1] < top_p * mass[:, -1:]).sum(1, keepdim=True)
    floor = kth.maximum(ranked.gather(1, reached).masked_fill_(top_p >= 1, -torch.inf))
    return values.masked_fill_(values < floor, -torch.inf)


def _within_min_p(rows: Rows, values: Tensor) -> Tensor:
    return values.masked_fill_(values < values.amax(1, keepdim=True) + _column(rows, "log_min_p", values), -torch.inf)


def gumbel(key_low: Tensor, key_high: Tensor, vocab_size: int) -> Tensor:
    """The noise of decoding/noise.py, for keys [rows, 1]. int32 stands in for uint32, which torch barely supports."""
    tokens = torch.arange(vocab_size, dtype=torch.int32, device=key_low.device)
    hashed = _mix(_mix(tokens ^ key_low).add_(key_high))
    uniform = hashed.view(torch.uint32).float().add_(0.5).mul_(2.0**-32).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _mix(x: Tensor) -> Tensor:
    """Each shift is followed by a mask, which clears the sign bits that it brought in."""
    x ^= x >> 16 & 0xFFFF
    x *= 0x7FEB352D
    x ^= x >> 15 & 0x1FFFF
    x *= 0x846CA68B - 2**32
    x ^= x >> 16 & 0xFFFF
    return x


def _logprobs(raw: Tensor, picks: Tensor, vocab_size: int, alternatives: int) -> Tensor:
    ids = picks.clamp(min=0)
    if alternatives:
        ids = torch.cat([ids, _likeliest(raw[:, :vocab_size], alternatives)], 1)
    logprobs = raw.log_softmax(1).gather(1, ids)
    ids[:, 1:].masked_fill_(raw.gather(1, ids[:, 1:]) == -torch.inf, -1)
    return torch.stack([ids.int(), logprobs.view(torch.int32)], 2).flatten(1)


def _likeliest(logits: Tensor, count: int) -> Tensor:
    """The top ids, the lower first in a tie. `topk` has no such rule, so it sorts int64 keys of logit and id."""
    bits = logits.view(torch.int32)
    ranks = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits).long()
    return ((ranks << 32) - torch.arange(logits.shape[1], device=logits.device)).topk(count).indices
