"""The delta rule over ragged spans of rows, each of which goes on from a state of its own."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from asyncspec.runners.torch import transformers_internals
from asyncspec.runners.torch.recurrent.modules import Recurrence, Terms
from asyncspec.runners.torch.tables import Ints, ranges, upload

# (all states, the spans' terms end to end) -> [rows, value heads, value size]
Scan = Callable[[Tensor, Terms], Tensor]
# (each span's slot among the states, its length, whether the states move to the spans' ends) -> what each layer calls
Scanner = Callable[[Ints, Ints, bool], Scan]

_CHUNK = 64
_GROUP_BYTES = {"cpu": 2**22, "cuda": 2**26}  # of the states of a group, which are copied several times


class _Group(Struct, frozen=True):
    """Spans padded to one length, with rows that change no state."""

    slots: Tensor
    rows: Tensor  # [spans, length]
    real: Tensor  # [spans, length, 1]


def plain_scan(recurrence: Recurrence, slots: Ints, lengths: Ints, moves: bool) -> Scan:
    """transformers' own, in plain torch. Spans within a factor of two of each other share a call."""
    device = recurrence.filters.device
    most = max(1, _GROUP_BYTES[device.type] // (4 * int(np.prod(recurrence.state_shape))))
    firsts, classes = lengths.cumsum() - lengths, np.ceil(np.log2(lengths))
    groups, order, done = [], np.empty(lengths.sum(), np.int64), 0
    for alike in (np.flatnonzero(classes == each) for each in np.unique(classes)):
        for spans in np.split(alike, range(most, len(alike), most)):
            steps, counts = np.arange(lengths[spans].max()), lengths[spans, None]
            rows = firsts[spans, None] + np.minimum(steps, counts - 1)
            real = upload((steps < counts)[..., None], np.float32, device)
            groups.append(_Group(upload(slots[spans], np.int64, device), upload(rows, np.int64, device), real))
            order[ranges(firsts[spans], lengths[spans])] = done + np.flatnonzero(steps < counts)
            done += rows.size
    return partial(_scan_groups, groups, upload(order, np.int64, device), moves)


def _scan_groups(groups: list[_Group], order: Tensor, moves: bool, states: Tensor, terms: Terms) -> Tensor:
    outputs = []
    for group in groups:
        query, key, value, decay, strength = (term[group.rows] for term in terms)
        output, after = transformers_internals.plain_delta_rule()(
            query,
            key,
            value,
            decay * group.real,
            strength * group.real,
            chunk_size=min(_CHUNK, group.rows.shape[1]),  # it pads to a whole chunk
            initial_state=states.index_select(0, group.slots),
            output_final_state=moves,
            use_qk_l2norm_in_kernel=True,
        )
        if moves:
            states.index_copy_(0, group.slots, after)
        outputs.append(output.flatten(0, 1))
    return torch.cat(outputs).index_select(0, order)
