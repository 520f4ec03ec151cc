"""The states of a model's recurrent layers, and what a step does with them.

Logged rows need no projection. So before the pass, all layers at once take in those that have become final. In the
pass, a decode then only reads its state, and logs its rows.
"""

from functools import partial

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from asyncspec.runners.torch.recurrent.modules import Mix, Recurrence
from asyncspec.runners.torch.recurrent.routes import Store, find_route
from asyncspec.runners.torch.recurrent.scans import Scan, Scanner
from asyncspec.runners.torch.recurrent.uses import Uses
from asyncspec.runners.torch.tables import Ints, upload
from asyncspec.types.config import EngineConfig


class Work(Struct, frozen=True):
    """A `Route` on the device."""

    found: Tensor
    kept: Tensor
    places: Tensor
    outputs: Tensor
    legs: list[tuple[Tensor, Scan, list[tuple[int, int]]]]  # taps, scan and saves


class States:
    def __init__(self, recurrence: Recurrence, scanner: Scanner, dtype: torch.dtype, config: EngineConfig) -> None:
        self._recurrence, self._scanner, self._dtype, self._config = recurrence, scanner, dtype, config
        self.device = recurrence.filters.device
        row_bytes = recurrence.layers * recurrence.row_size * dtype.itemsize
        self.state_bytes = recurrence.layers * 4 * int(np.prod(recurrence.state_shape)) + recurrence.history * row_bytes
        self.log_bytes = config.log_rows * row_bytes
        self.create(0, 0)

    @torch.inference_mode()
    def create(self, live: int, saved: int) -> None:
        """One more live state is scratch, for padding and warming up. One more saved state is all zeros."""
        recurrence = self._recurrence
        store = Store(live + 1, saved + 1, recurrence.history, self._config.log_rows)
        self.store, self.scratch = store, live
        self._states = recurrence.filters.new_empty(recurrence.layers, live + saved + 2, *recurrence.state_shape)
        self._rows = self._states.new_empty((recurrence.layers, store.rows, recurrence.row_size), dtype=self._dtype)
        self._states[:, -1] = 0
        self._rows[:, store.rows - store.history :] = 0

    def check(self, uses: Uses | None) -> None:
        if uses is None or not uses.fit(self.store.live, self.store.saved - 1, self.store.log_rows):
            raise ValueError("A run has no state, or one that lies outside the cache or out of its log's reach.")

    def begin(self, uses: Uses) -> Uses:
        """Does what needs none of the step's own rows, and returns what is left."""
        if len(new := np.flatnonzero((uses.since == 0) | (uses.sources >= 0))):
            self._load(uses[new])
        self.settle(replace(uses, until=uses.settled))
        return replace(uses, since=uses.settled)

    def settle(self, uses: Uses) -> None:
        """Takes the states from `since` to `until`, over rows that are all in the log."""
        if not (rows := int((uses.until - uses.since).sum())):
            return
        uses = replace(uses, starts=uses.until, ends=uses.until)[np.flatnonzero(uses.until > uses.since)]
        # As many layers at a time as take no more memory than one layer of the largest step.
        layers = self._recurrence.layers
        most = max(1, min(layers, self._config.max_rows // rows))
        count = next(count for count in range(most, 0, -1) if layers % count == 0)
        work = self._work(uses, count)
        for first in range(0, layers, count):
            self._run(work, slice(first, first + count), None)

    def plan(self, uses: Uses) -> Mix:
        return self.mix(self._work(uses, 1))

    def mix(self, work: Work) -> Mix:
        return partial(self._mix, work)

    def _load(self, uses: Uses) -> None:
        """Sets these live states to their sources, or to zeros."""
        store = self.store
        sources = store.live + np.where(uses.since == 0, store.saved - 1, uses.sources)
        _copy(self._states, list(zip(sources.tolist(), uses.live.tolist(), strict=True)))
        # An empty log is filled too, since the steps that are timed at start say that a state stands anywhere.
        counts = store.history + store.log_rows * (uses.starts == 0)
        rings = np.stack([store.places(slots, uses.since - store.history, counts) for slots in (sources, uses.live)])
        for origins, places in self._upload(rings).split_with_sizes(counts.tolist(), 1):
            self._rows.index_copy_(1, places, self._rows.index_select(1, origins))

    def _mix(self, work: Work, layer: int, own: Tensor) -> Tensor:
        outputs = self._run(work, slice(layer, layer + 1), own)
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).index_select(0, work.outputs)

    def _work(self, uses: Uses, layers: int) -> Work:
        """A scan takes further layers as further spans."""
        route, shifts = find_route(uses, self.store), np.arange(layers)[:, None] * self._states.shape[1]
        scans = [
            self._scanner((shifts + leg.slots).ravel(), np.tile(leg.lengths, layers), leg.moves) for leg in route.legs
        ]
        legs = [(self._upload(leg.taps), scan, leg.saves) for leg, scan in zip(route.legs, scans, strict=True)]
        found, kept, places, outputs = map(self._upload, (route.found, route.kept, route.places, route.outputs))
        return Work(found, kept, places, outputs, legs)

    def _run(self, work: Work, layers: slice, own: Tensor | None) -> list[Tensor]:
        states, stored, outputs = self._states[layers], self._rows[layers], []
        rows = stored.index_select(1, work.found)
        if own is not None:
            rows = torch.cat([rows, own[None].to(rows.dtype)], 1)
        stored.index_copy_(1, work.places, rows.index_select(1, work.kept))
        for taps, scan, saves in work.legs:
            tapped = rows.index_select(1, taps.flatten()).view(len(rows), *taps.shape, -1)
            outputs.append(scan(states.flatten(0, 1), self._recurrence.terms(layers, tapped)))
            _copy(states, saves)
        return outputs

    def _upload(self, values: Ints) -> Tensor:
        return upload(values, np.int64, self.device)


def _copy(states: Tensor, pairs: list[tuple[int, int]]) -> None:
    """One at a time: a state is megabytes, and indexing would first gather them all in new memory."""
    for origin, target in pairs:
        states[:, target] = states[:, origin]
