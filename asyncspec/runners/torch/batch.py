"""A plan laid out as the model sees it: all runs end to end, as one sequence of batch size 1."""

from collections.abc import Iterable
from itertools import chain

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from asyncspec.runners.torch.recurrent.uses import Uses
from asyncspec.runners.torch.tables import Changes, Ints, Table, ranges
from asyncspec.types.plan import PAGE_SIZE, Plan

SHORT_SPAN = 64  # the most tokens of a span that is attended like a decode


class Batch(Struct, frozen=True):
    """What every rank needs of a plan. The first three have an entry for each run."""

    seats: Ints
    starts: Ints
    lengths: Ints
    tokens: Ints  # ~i stands for the pick of scored row i of the previous batch
    scored: Ints  # the indices of the tokens that need logits
    pages: Changes
    uses: Uses | None  # if every run has a state

    @classmethod
    def of(cls, plan: Plan) -> "Batch":
        seats = ints(index if run.seat is None else run.seat for index, run in enumerate(plan))
        lengths, rows = ints(len(run.tokens) for run in plan), ints(len(run.rows) for run in plan)
        scored = ranges(lengths.cumsum() - rows, rows)
        needed = [row.forced is None or run.sampling.logprobs is not None for run in plan for row in run.rows]
        return cls(
            seats,
            ints(run.start for run in plan),
            lengths,
            ints(chain.from_iterable([run.tokens for run in plan])),
            scored if all(needed) else scored[needed],
            Changes.of(seats, [run.kept_pages for run in plan], [run.pages for run in plan]),
            Uses.of(plan) if all(run.state for run in plan) else None,
        )

    def short_first(self) -> "Batch":
        """With the long runs moved to the end. The scored rows keep their order."""
        long = self.lengths > SHORT_SPAN
        if (long[:-1] <= long[1:]).all():
            return self
        runs = long.argsort(kind="stable")
        places = ranges((self.lengths.cumsum() - self.lengths)[runs], self.lengths[runs])
        return replace(
            self,
            seats=self.seats[runs],
            starts=self.starts[runs],
            lengths=self.lengths[runs],
            tokens=self.tokens[places],
            scored=places.argsort()[self.scored],
            uses=self.uses[runs] if self.uses else None,
        )


class Spans(Struct, frozen=True):
    """Span `i` is the queries at `lengths[i]` positions from `starts[i]` on, of the sequence in `seats[i]`."""

    seats: Ints
    starts: Ints
    lengths: Ints
    pages: Table  # each seat's

    def __getitem__(self, part: slice) -> "Spans":
        return Spans(self.seats[part], self.starts[part], self.lengths[part], self.pages)

    @property
    def page_counts(self) -> Ints:
        return -(-(self.starts + self.lengths) // PAGE_SIZE)

    def locate(self) -> tuple[Ints, Ints]:
        """Each token's position, and where its key and value go: page * PAGE_SIZE + offset."""
        positions = ranges(self.starts, self.lengths)
        pages = self.pages.host[self.seats.repeat(self.lengths), positions // PAGE_SIZE].astype(np.int64)
        return positions, pages * PAGE_SIZE + positions % PAGE_SIZE


def ints(values: Iterable[int]) -> Ints:
    return np.fromiter(values, np.int64)
