"""The recurrent layers' part in a CUDA graph: indices of a fixed size, which each step fills in.

Inside a graph, states are only read and rows are only logged. So it serves the steps whose rows all fit in the log.
"""

from functools import partial

import numpy as np
import torch
from msgspec.structs import replace

from asyncspec.runners.torch.recurrent.fla_internals import row_by_row
from asyncspec.runners.torch.recurrent.routes import find_route
from asyncspec.runners.torch.recurrent.states import States, Work
from asyncspec.runners.torch.recurrent.uses import Uses
from asyncspec.runners.torch.tables import Ints, pinned


class PaddedMix:
    def __init__(self, states: States, size: int) -> None:
        """For `size` rows, counting those from the log, in up to as many runs."""
        self._states, self._size, taps = states, size, states.store.history + 1
        self._counts = [taps * size, size, size, size, taps * size, size, size + 1]
        self._indices = torch.zeros(sum(self._counts), dtype=torch.int64, device=states.device)
        found, kept, places, outputs, tapped, slots, bounds = self._indices.split_with_sizes(self._counts)
        leg = tapped.view(taps, size), partial(row_by_row, slots, bounds, False)
        self.mix = states.mix(Work(found, kept, places, outputs, [(*leg, [])]))
        self.load(Uses.of([]))

    def load(self, uses: Uses) -> None:
        """Padding reads zeros, is in no span, and writes to the scratch state."""
        store, size = self._states.store, self._size
        route = find_route(replace(uses, until=uses.since), store)
        (leg,), room = route.legs, self._counts[0]

        def moved(rows: Ints) -> Ints:
            return np.where(rows < len(route.found), rows, rows + room - len(route.found))

        def padded(values: Ints, count: int, filler: int) -> Ints:
            whole = np.full((*values.shape[:-1], count), filler)
            whole[..., : values.shape[-1]] = values
            return whole.ravel()

        parts = [
            padded(route.found, room, store.rows - 1),
            padded(moved(route.kept), size, 0),
            padded(route.places, size, self._states.scratch * (store.history + store.log_rows)),
            padded(route.outputs, size, 0),
            padded(moved(leg.taps), size, 0),
            padded(leg.slots, size, 0),
            padded(np.append(0, leg.lengths.cumsum()), size + 1, leg.lengths.sum()),
        ]
        self._indices.copy_(pinned(np.concatenate(parts), np.int64, self._indices.device), non_blocking=True)
