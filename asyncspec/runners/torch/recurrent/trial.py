"""Tries flash-linear-attention's kernel against plain torch at start, which also compiles it."""

import logging
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from asyncspec.runners.torch.recurrent.fla_internals import kernel_scan
from asyncspec.runners.torch.recurrent.modules import Recurrence
from asyncspec.runners.torch.recurrent.scans import Scanner, plain_scan
from asyncspec.runners.torch.trials import Random, find_fault

logger = logging.getLogger(__name__)

_SLOTS, _LENGTHS = np.array([2, 0]), np.array([1, 3])


def proven_kernel(recurrence: Recurrence) -> Scanner | None:
    def exercise(scanner: Scanner, random: Random) -> Iterator[Tensor]:
        states = random(_SLOTS.max() + 1, *recurrence.state_shape)
        for moves in False, True:
            taps = random(1, recurrence.history + 1, _LENGTHS.sum(), recurrence.row_size)
            yield scanner(_SLOTS, _LENGTHS, moves)(states, recurrence.terms(slice(1), taps)).flatten(1)
            yield states.flatten(1)

    device = recurrence.filters.device
    kernel, plain = partial(kernel_scan, device), partial(plain_scan, recurrence)
    if reason := find_fault(partial(exercise, kernel), partial(exercise, plain), torch.float32, device):
        logger.warning("Recurrent layers run in plain torch, without CUDA graphs, because fla-core %s.", reason)
        return None
    return kernel
