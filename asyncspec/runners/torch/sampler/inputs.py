"""A plan and its masks as arrays, which reach the device in one upload."""

import math
from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray
from torch import Tensor

from asyncspec.runners.torch.batch import ints
from asyncspec.runners.torch.sampler.history import History
from asyncspec.runners.torch.tables import Ints
from asyncspec.types.mask import Mask
from asyncspec.types.plan import Plan, Sampling

Words = NDArray[np.int32]
Rows = NDArray[np.void]

# What the device is told of a row. Each field is one word, and one that ends in `_at` is an index into `Inputs.words`.
ROW = np.dtype(
    [
        ("temperature", "f4"),
        ("top_k", "i4"),  # 0: off
        ("top_p", "f4"),
        ("log_min_p", "f4"),
        ("truncated", "i4"),  # whether any of those three applies
        ("penalised", "i4"),
        ("presence", "f4"),
        ("frequency", "f4"),
        ("repetition", "f4"),
        ("logprobs", "i4"),  # alternatives to report; -1: no logprobs
        ("biases", "i4"),
        # The fields above change only with the seat's sampling.
        ("biases_at", "i4"),  # their tokens in ascending order, and then their values
        ("line", "i4"),  # of the history
        ("key_low", "i4"),
        ("key_high", "i4"),
        ("forced", "i4"),  # -1: not forced
        ("guess", "i4"),  # the draft's token at this position, or _NO_GUESS
        ("drafted", "i4"),  # how many tokens of the draft come before this position
        ("draft_at", "i4"),
        ("mask_at", "i4"),  # 0: no mask
    ]
)
FIELDS: tuple[str, ...] = ROW.names or ()
_NO_GUESS = -2  # differs from every pick, so a run ends at its last row


class Inputs(Struct, frozen=True):
    vocab_size: int
    all_rows: Rows  # the runs' rows, end to end
    run_rows: Ints  # how many each run has
    scored: Ints  # the indices of those that have logits
    rows: Rows  # those rows
    host_words: Words  # `rows`, and then all that they refer to
    words: Tensor  # the same on the device
    counts: Tensor  # the history


class Seats:
    """Each seat's sampling as a row, its bias as an array, and its history."""

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self._vocab_size = vocab_size
        self._device = device
        self._history = History(vocab_size, device)
        self._samplings: dict[int, Sampling] = {}
        self._biases: dict[int, Words] = {}
        self._rows = np.zeros(0, ROW)

    def inputs(self, plan: Plan, masks: Sequence[Sequence[Mask | None]]) -> Inputs:
        lengths = [len(run.rows) for run in plan]
        if lengths != [*map(len, masks)]:
            raise ValueError("Each row of each run needs a mask or None.")
        run_rows = ints(lengths)
        runs, biases = self._recall(plan)
        rows = runs.repeat(run_rows[run_rows > 0])
        tokens = _describe_rows(rows, plan, run_rows)
        scored = np.flatnonzero((rows["forced"] < 0) | (rows["logprobs"] >= 0))

        size = len(scored) * len(FIELDS)
        rows["draft_at"] += size
        rows["biases_at"] += size + len(tokens)
        distinct = self._place_masks(rows, masks, size + len(tokens) + sum(map(len, biases)))
        scored_rows = rows.take(scored)
        host, words = _upload([scored_rows.view(np.int32), tokens, *biases, *distinct], self._device)
        return Inputs(self._vocab_size, rows, run_rows, scored, scored_rows, host, words, self._history.counts)

    def _recall(self, plan: Plan) -> tuple[Rows, list[Words]]:
        """For each run with rows, what they have in common. Also the biases, from which `biases_at` counts."""
        runs = [run for run in plan if run.rows]
        seats = [index if run.seat is None else run.seat for index, run in enumerate(plan) if run.rows]
        for run, seat in zip(runs, seats, strict=True):
            if run.sampling != self._samplings.get(seat):
                self._set(seat, run.sampling)
        rows = self._rows.take(ints(seats))
        if penalised := rows["penalised"].nonzero()[0].tolist():
            rows["line"][penalised] = self._history.update([runs[i] for i in penalised], [seats[i] for i in penalised])
        rows["biases_at"] = 2 * (rows["biases"].cumsum() - rows["biases"])
        return rows, [self._biases[seats[i]] for i in rows["biases"].nonzero()[0].tolist()]

    def _set(self, seat: int, sampling: Sampling) -> None:
        if seat >= len(self._rows):
            self._rows = np.concatenate([self._rows, np.zeros(seat + 1, ROW)])
        if not sampling.penalised:
            self._history.release(seat)
        tokens = sorted(token for token in sampling.logit_bias if 0 <= token < self._vocab_size)
        if tokens:
            values = np.array([sampling.logit_bias[token] for token in tokens], np.float32)
            self._biases[seat] = np.concatenate([tokens, values.view(np.int32)], dtype=np.int32)
        top_k = sampling.top_k if 0 < sampling.top_k < self._vocab_size else 0
        min_p = np.float32(min(sampling.min_p, 1))
        settings = (
            sampling.temperature,
            top_k,
            sampling.top_p,
            math.log(min_p) if min_p > 0 else -math.inf,
            bool(sampling.temperature and (top_k or sampling.top_p < 1 or sampling.min_p)),
            sampling.penalised,
            sampling.presence_penalty,
            sampling.frequency_penalty,
            sampling.repetition_penalty,
            -1 if sampling.logprobs is None else min(sampling.logprobs, self._vocab_size),
            len(tokens),
        )
        self._rows[seat] = settings + (0,) * (len(FIELDS) - len(settings))
        self._samplings[seat] = sampling

    def _place_masks(self, rows: Rows, masks: Sequence[Sequence[Mask | None]], at: int) -> list[Words]:
        """Returns the masks to put from word `at` on. Rows that share one share its copy."""
        flat, size = [*chain.from_iterable(masks)], -(-self._vocab_size // 32)
        distinct = {id(mask): mask[:size] for mask in flat if mask is not None}
        if any(len(mask) < size for mask in distinct.values()):
            raise ValueError("A mask must span the vocabulary.")
        if distinct:
            places = dict(zip(distinct, range(at, at + size * len(distinct), size), strict=True))
            rows["mask_at"] = [places.get(id(mask), 0) for mask in flat]
        return [mask.view(np.int32) for mask in distinct.values()]


def _describe_rows(rows: Rows, plan: Plan, run_rows: Ints) -> Words:
    """Sets the fields that differ within a run. Returns each row's own token, from which `draft_at` counts."""
    flat = [row for run in plan for row in run.rows]
    rows["key_low"], rows["key_high"] = np.array([row.key for row in flat], "<u8").view("<i4").reshape(-1, 2).T
    rows["forced"] = [-1 if row.forced is None else row.forced for row in flat]
    tokens = np.array([token for run in plan if run.rows for token in run.tokens[-len(run.rows) :]], np.int32)
    ends = run_rows.cumsum()
    firsts = (ends - run_rows).repeat(run_rows)
    rows["drafted"], rows["draft_at"] = np.arange(len(flat)) - firsts, firsts + 1
    rows["guess"][:-1] = tokens[1:]
    rows["guess"][ends[run_rows > 0] - 1] = _NO_GUESS
    return tokens


def _upload(parts: list[Words], device: torch.device) -> tuple[Words, Tensor]:
    """Joins the parts in pinned memory, so that megabytes of masks are copied only once on the host."""
    joined = torch.empty(sum(map(len, parts)), dtype=torch.int32, pin_memory=device.type == "cuda")
    return np.concatenate(parts, out=joined.numpy()), joined.to(device, non_blocking=True)
