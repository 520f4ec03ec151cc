"""The sampler of types/plan.py, for all rows at once. It waits for the device only at the one transfer back."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from asyncspec.runners.torch.batch import scored_rows
from asyncspec.runners.torch.tables import upload
from asyncspec.types.events import Logprob
from asyncspec.types.mask import Mask
from asyncspec.types.plan import Picks, Plan, Row, Run

_CHUNK_LOGITS = 2**24  # logits sampled at a time, to bound the memory of temporaries
_NAN_PICK = -1  # the pick of a row with a NaN
_MIN_TEMPERATURE = 1e-30  # a lower temperature counts as 0, since dividing by it could overflow
_FLOAT32 = torch.finfo(torch.float32)


class _ScoredRow(Struct, frozen=True):
    """A row that has logits."""

    run: Run
    index: int  # in run.rows
    mask: Mask | None

    @property
    def row(self) -> Row:
        return self.run.rows[self.index]


class Sampler:
    def __init__(self, vocab_size: int, device: torch.device) -> None:
        """Ids from `vocab_size` on take part in the softmax, but are never returned."""
        self._vocab_size = vocab_size
        self._histories: dict[int | None, tuple[list[int], list[int]]] = {}

    def pick(
        self, plan: Plan, logits: Tensor, masks: Sequence[Sequence[Mask | None]]
    ) -> tuple[Tensor, Callable[[], list[Picks]]]:
        """`logits` is [scored rows, ids]. Returns each row's pick on the device, and what waits for the picks."""
        return _pick([self._recall(run) for run in plan], logits, masks, self._vocab_size)

    def _recall(self, run: Run) -> Run:
        if not (run.rows and run.sampling.penalised):
            return run
        if run.kept_output:
            prompt, output = self._histories[run.seat]
            run = replace(run, prompt=prompt, output=output[: run.kept_output] + run.output)
        self._histories[run.seat] = run.prompt, run.output
        return run


def _pick(
    plan: Plan, logits: Tensor, masks: Sequence[Sequence[Mask | None]], vocab_size: int
) -> tuple[Tensor, Callable[[], list[Picks]]]:
    rows = [
        _ScoredRow(run, index, own[index]) for run, own in zip(plan, masks, strict=True) for index in scored_rows(run)
    ]
    alternatives = max((run.sampling.logprobs for run in plan if run.sampling.logprobs is not None), default=None)
    if alternatives is not None:
        alternatives = min(alternatives, vocab_size)
    size = max(1, _CHUNK_LOGITS // logits.shape[1])
    chunks = [
        _sample(rows[at : at + size], logits[at : at + size].float(), vocab_size, alternatives)
        for at in range(0, len(rows), size)
    ]
    found = torch.cat(chunks) if chunks else logits.new_zeros((0, 1), dtype=torch.int32)

    def read() -> list[Picks]:
        results = iter(found.cpu().numpy())
        return [_picks(run, {index: next(results) for index in scored_rows(run)}) for run in plan]

    return found[:, 0], read


def _picks(run: Run, results: dict[int, NDArray[np.int32]]) -> Picks:
    picks = Picks([], [])
    guesses = [*_draft(run), None]
    for index, row in enumerate(run.rows):
        token = int(results[index][0]) if row.forced is None else row.forced
        if token == _NAN_PICK:
            raise ValueError("The model's logits are not numbers.")
        picks.tokens.append(token)
        if run.sampling.logprobs is not None:
            ids, logprobs = results[index].reshape(2, -1)[:, : 1 + run.sampling.logprobs]
            chosen, *top = zip(ids.tolist(), logprobs.view(np.float32).tolist(), strict=True)
            picks.logprobs.append(Logprob(*chosen, top))
        if token != guesses[index]:
            break
    return picks


def _draft(run: Run) -> list[int]:
    return run.tokens[len(run.tokens) - len(run.rows) + 1 :]


def _sample(rows: list[_ScoredRow], raw: Tensor, vocab_size: int, alternatives: int | None) -> Tensor:
    """int32 [rows, 1] of picks. With logprobs, each row is the pick, the top ids, then their logprobs' bits."""
    logits = raw[:, :vocab_size].clone()
    for scored, line in zip(rows, logits, strict=True):
        _bias_and_penalise(scored, line)
    temperatures = [scored.run.sampling.temperature for scored in rows]
    sampled = [value >= _MIN_TEMPERATURE for value in temperatures]
    if any(sampled):
        logits /= _column([value if value >= _MIN_TEMPERATURE else 1.0 for value in temperatures], raw)
    logits.clamp_(_FLOAT32.min, _FLOAT32.max)  # every token stays above a masked one
    _apply_masks(rows, logits)
    if any(sampled):
        _truncate(rows, logits)
        noise = gumbel([scored.row.key for scored in rows], logits.shape[1], logits.device)
        logits += noise.mul_(_column(sampled, raw))
    tokens = logits.argmax(-1, keepdim=True).masked_fill_(raw.amax(-1, keepdim=True).isnan(), _NAN_PICK)
    if alternatives is None:
        return tokens.int()

    forced = upload([[-1 if scored.row.forced is None else scored.row.forced] for scored in rows], np.int64, raw.device)
    ids = torch.cat([torch.where(forced < 0, tokens, forced), _likeliest(raw[:, :vocab_size], alternatives)], 1)
    logprobs = raw.log_softmax(-1).gather(1, ids.clamp(min=0))
    return torch.cat([ids.int(), logprobs.view(torch.int32)], 1)


def _bias_and_penalise(scored: _ScoredRow, logits: Tensor) -> None:
    run, sampling, device = scored.run, scored.run.sampling, logits.device
    if sampling.logit_bias:
        ids = upload([*sampling.logit_bias], np.int64, device)
        logits.index_add_(0, ids, upload([*sampling.logit_bias.values()], np.float32, device))
    if not sampling.penalised:
        return
    output = run.output + _draft(run)[: scored.index]
    if sampling.repetition_penalty != 1:
        ids = upload([*{*run.prompt, *output}], np.int64, device)
        seen, penalty = logits.index_select(0, ids), sampling.repetition_penalty
        logits.index_copy_(0, ids, torch.where(seen > 0, seen / penalty, seen * penalty))
    if output:
        tokens, counts = np.unique(output, return_counts=True)
        penalties = sampling.frequency_penalty * counts.astype(np.float32) + sampling.presence_penalty
        logits.index_add_(0, upload(tokens, np.int64, device), upload(-penalties, np.float32, device))


def _apply_masks(rows: list[_ScoredRow], logits: Tensor) -> None:
    """Masks travel as bits, and are spread out on the device."""
    if all(scored.mask is None for scored in rows):
        return
    vocab_size = logits.shape[1]
    words = np.full((len(rows), -(-vocab_size // 32)), 2**32 - 1, np.uint32)
    for line, scored in zip(words, rows, strict=True):
        if scored.mask is not None:
            line[:] = scored.mask[: len(line)]
    shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
    bits = upload(words.view(np.uint8), np.uint8, logits.device)[:, :, None] >> shifts & 1
    logits.masked_fill_(bits.flatten(1)[:, :vocab_size] == 0, -torch.inf)


def _truncate(rows: list[_ScoredRow], logits: Tensor) -> None:
    """Top-k, top-p and min-p each give a lowest logit to keep, so tokens that tie with it are kept too."""
    samplings = [scored.run.sampling for scored in rows]
    floor = logits.amax(-1, keepdim=True) + _column([sampling.min_p for sampling in samplings], logits).log()
    if any(sampling.top_k or sampling.top_p < 1 for sampling in samplings):
        ranked = logits.sort(descending=True).values
        last = [[min(sampling.top_k or logits.shape[1], logits.shape[1]) - 1] for sampling in samplings]
        kth = ranked.gather(1, upload(last, np.int64, logits.device))
        mass = (ranked - ranked[:, :1]).exp_().masked_fill_(ranked < kth, 0).cumsum_(-1)
        top_p = _column([sampling.top_p for sampling in samplings], logits)
        reached = (mass[:, :-1] < top_p * mass[:, -1:]).sum(-1, keepdim=True)
        floor = floor.maximum(kth).maximum(ranked.gather(1, reached).masked_fill_(top_p >= 1, -torch.inf))
    logits.masked_fill_(logits < floor, -torch.inf)


def gumbel(keys: list[int], vocab_size: int, device: torch.device) -> Tensor:
    """The noise of decoding/noise.py, [keys, vocab_size]. int32 stands in for uint32, which torch barely supports."""
    halves = upload(np.array(keys, "<u8").view("<i4").reshape(-1, 2), np.int32, device)
    tokens = torch.arange(vocab_size, dtype=torch.int32, device=device)
    hashed = _mix(_mix(tokens ^ halves[:, :1]).add_(halves[:, 1:]))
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


def _likeliest(logits: Tensor, count: int) -> Tensor:
    """The top ids, the lower first in a tie. `topk` has no such rule, so it sorts int64 keys of logit and id."""
    bits = logits.view(torch.int32)
    ranks = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits).long()
    return ((ranks << 32) - torch.arange(logits.shape[1], device=logits.device)).topk(count).indices


def _column(values: Sequence[float], like: Tensor) -> Tensor:
    return upload(values, np.float32, like.device)[:, None]
