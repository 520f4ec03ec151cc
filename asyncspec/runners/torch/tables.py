"""A list of integers for each seat, on the host and on the device. A step's cost is that of what it changes."""

from itertools import chain
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import ArrayLike, DTypeLike, NDArray
from torch import Tensor
from torch.nn.functional import pad

Ints = NDArray[np.int64]

_ROWS, _COLUMNS = 64, 1024  # a table grows by multiples of these


class Changes(Struct, frozen=True):
    """The list of `seats[i]` is cut to `kept[i]` entries, and gets the next `added[i]` of the values."""

    seats: Ints
    kept: Ints
    added: Ints
    values: Ints

    @classmethod
    def of(cls, seats: ArrayLike, kept: ArrayLike, values: list[list[int]]) -> "Changes":
        added, flat = np.fromiter(map(len, values), np.int64), np.fromiter(chain.from_iterable(values), np.int64)
        return cls(np.asarray(seats, np.int64), np.asarray(kept, np.int64), added, flat)


class Table:
    """Both copies are int32 [seats, entries], and move when they grow. Every entry starts as 0."""

    def __init__(self, device: torch.device) -> None:
        self.host = np.zeros((_ROWS, _COLUMNS), np.int32)
        self.device = torch.zeros(self.host.shape, dtype=torch.int32, device=device)

    def apply(self, changes: Changes) -> None:
        if not len(changes.seats):
            return
        rows, columns = self.host.shape
        more_rows = max(0, -((rows - int(changes.seats.max()) - 1) // _ROWS) * _ROWS)
        more_columns = max(0, -((columns - int((changes.kept + changes.added).max())) // _COLUMNS) * _COLUMNS)
        if more_rows or more_columns:
            self.host = np.pad(self.host, [(0, more_rows), (0, more_columns)])
            self.device = pad(self.device, (0, more_columns, 0, more_rows))
        if len(changes.values):
            places = ranges(changes.seats * self.host.shape[1] + changes.kept, changes.added)
            self.host.put(places, changes.values)
            where, values = upload([places, changes.values], np.int64, self.device.device)
            self.device.view(-1).index_copy_(0, where, values.int())

    def gather(self, seats: Ints, counts: Ints) -> Tensor:
        """The first `counts[i]` entries of each of the seats, end to end. The device copies them, and the host none."""
        ends = counts.cumsum()
        shifts, repeats = upload([seats * self.host.shape[1] - ends + counts, counts], np.int64, self.device.device)
        places = shifts.repeat_interleave(repeats, output_size=int(ends[-1]))
        return self.device.view(-1).index_select(0, places.add_(torch.arange(len(places), device=places.device)))


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """The integers of each range, end to end."""
    shifts: Ints = starts - lengths.cumsum() + lengths
    return shifts.repeat(lengths) + np.arange(int(lengths.sum()))


def upload(values: ArrayLike | list[Any], dtype: DTypeLike, device: torch.device) -> Tensor:
    """Copies to the device without waiting."""
    return pinned(values, dtype, device).to(device, non_blocking=True)


def pinned(values: ArrayLike | list[Any], dtype: DTypeLike, device: torch.device) -> Tensor:
    """A host tensor that the device can copy later. That is safe: torch reuses pinned memory only after a copy ends."""
    host = torch.from_numpy(np.asarray(values, dtype))
    return host.pin_memory() if device.type == "cuda" else host
