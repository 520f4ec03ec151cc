"""Where states and their rows are kept, and which of them a step reads and writes. All of it is the host's work."""

import numpy as np
from msgspec import Struct

from asyncspec.runners.torch.recurrent.uses import Uses
from asyncspec.runners.torch.tables import Ints, ranges


class Store(Struct, frozen=True):
    """Slots of states are numbered with the live ones first, and then the saved ones.

    Each slot has a ring of rows, in which a row's place follows from its position. A saved state's holds the
    convolution's history. A live state's holds that and the log, so rows pass from one to the other without moving.
    """

    live: int
    saved: int
    history: int
    log_rows: int

    @property
    def rows(self) -> int:
        return (self.live + self.saved) * self.history + self.live * self.log_rows

    def places(self, slots: Ints, firsts: Ints, counts: Ints) -> Ints:
        """Of `counts[i]` rows of each slot, from position `firsts[i]` on."""
        slots = slots.repeat(counts)
        rings = slots * self.history + np.minimum(slots, self.live) * self.log_rows
        places: Ints = rings + ranges(firsts, counts) % (self.history + self.log_rows * (slots < self.live))
        return places


class Leg(Struct, frozen=True):
    """Consecutive rows of some runs, each up to where its state is saved or left, or up to its end."""

    slots: Ints
    lengths: Ints
    taps: Ints  # [taps, rows], among the route's rows
    moves: bool  # otherwise the states are only read
    saves: list[tuple[int, int]]  # from slot to slot, afterwards


class Route(Struct, frozen=True):
    """One layer's work. Its rows are those `found` in the store, and then the step's own."""

    found: Ints
    kept: Ints  # the rows to put in the store,
    places: Ints  # and where
    legs: list[Leg]
    outputs: Ints  # for each of the step's tokens, its place among the rows of the legs


def find_route(uses: Uses, store: Store) -> Route:
    """The live states stand at `since`."""
    runs, history, lengths = np.arange(len(uses.live)), store.history, uses.ends - uses.starts
    counts = uses.starts - uses.since + history
    found = store.places(uses.live, uses.since - history, counts)
    logged_ends, own_firsts = counts.cumsum(), len(found) + lengths.cumsum() - lengths

    def rows(owners: Ints, positions: Ints) -> Ints:
        offsets: Ints = positions - uses.starts[owners]
        return offsets + np.where(offsets < 0, logged_ends[owners], own_firsts[owners])

    first_kept = np.maximum(uses.starts, uses.until - history)
    kept = [rows(runs.repeat(uses.ends - first_kept), ranges(first_kept, uses.ends - first_kept))]
    places = [store.places(uses.live, first_kept, uses.ends - first_kept)]
    legs: list[Leg] = []
    at = uses.since
    while (at < uses.ends).any() or not legs:
        if moves := bool((at < uses.until).any()):
            ahead = np.where(uses.stops > at[:, None], uses.stops, uses.ends[:, None])
            to = np.minimum(ahead.min(1), uses.until)
        else:
            to = uses.ends
        savers, which = ((uses.stops == to[:, None]) & (to > at)[:, None] & moves).nonzero()
        saved = store.live + uses.saved[savers, which]
        kept.append(rows(savers[:, None], to[savers, None] + np.arange(-history, 0)).ravel())
        places.append(store.places(saved, to[savers] - history, np.full_like(saved, history)))
        taps = rows(runs.repeat(to - at), ranges(at, to - at) + np.arange(-history, 1)[:, None])
        saves = list(zip(uses.live[savers].tolist(), saved.tolist(), strict=True))
        legs.append(Leg(uses.live[to > at], (to - at)[to > at], taps, moves, saves))
        at = to
    walked = np.concatenate([leg.taps[-1] for leg in legs])
    outputs = walked.argsort()[len(walked) - lengths.sum() :]
    return Route(found, np.concatenate(kept), np.concatenate(places), legs, outputs)
