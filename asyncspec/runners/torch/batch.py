"""A plan laid out as the model sees it: all runs end to end, as one sequence of batch size 1."""

from typing import Any

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from asyncspec.types.plan import PAGE_SIZE, Plan, Run, pages_for


class Span(Struct, frozen=True):
    """The queries at positions `start` to `start + length - 1` of one sequence, and the pages that they can see."""

    start: int
    length: int
    pages: list[int]


class Batch(Struct, frozen=True):
    spans: list[Span]
    tokens: list[int]
    positions: list[int]
    slots: list[int]  # where each token's key and value go: page * PAGE_SIZE + offset
    scored: list[int]  # the indices of the tokens that need logits

    @classmethod
    def of(cls, plan: Plan) -> "Batch":
        batch = cls([], [], [], [], [])
        for run in plan:
            positions = range(run.start, run.start + len(run.tokens))
            batch.spans.append(Span(run.start, len(run.tokens), run.pages))
            batch.tokens.extend(run.tokens)
            batch.positions.extend(positions)
            batch.slots.extend(run.pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for at in positions)
            first_row = len(batch.tokens) - len(run.rows)
            batch.scored.extend(first_row + row for row in scored_rows(run))
        return batch

    def padded(self, tokens: int, spans: int, scratch: int) -> "Batch":
        """Padded to exactly `tokens` and `spans`. One added span holds the padding tokens; any others are empty."""
        spare = tokens - len(self.tokens)
        filler = [Span(0, spare, [scratch] * pages_for(spare))] if spare else []
        empty = [Span(1, 0, [scratch])] * (spans - len(self.spans) - len(filler))
        return Batch(
            spans=self.spans + filler + empty,
            tokens=self.tokens + [0] * spare,
            positions=self.positions + [0] * spare,
            slots=self.slots + [scratch * PAGE_SIZE + at % PAGE_SIZE for at in range(spare)],
            scored=self.scored + [0] * (tokens - len(self.scored)),
        )

    def inputs(self, device: torch.device) -> Tensor:
        """Tokens, positions, slots and scored indices, end to end so that they take one upload."""
        return upload(self.tokens + self.positions + self.slots + self.scored, np.int64, device)


def scored_rows(run: Run) -> list[int]:
    """The indices, in `run.rows`, of the rows that need logits."""
    return [index for index, row in enumerate(run.rows) if row.forced is None or run.sampling.logprobs is not None]


def upload(values: ArrayLike | list[Any], dtype: DTypeLike, device: torch.device) -> Tensor:
    """Copies to the device without waiting. That is safe: torch reuses pinned memory only after the copy ends."""
    host = torch.from_numpy(np.asarray(values, dtype))
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host
