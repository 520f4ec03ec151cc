"""Tries flash-linear-attention's kernels against plain torch at start, which also compiles and tunes them."""

import logging
import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from asyncspec.runners.torch.recurrent.fla_internals import Kernels
from asyncspec.runners.torch.recurrent.modules import Recurrence
from asyncspec.runners.torch.recurrent.scans import Scanner, plain_scan
from asyncspec.runners.torch.trials import Random, find_fault

logger = logging.getLogger(__name__)

_LONGEST = 512  # rows; an estimate of how many take as long, one by one, as launching the chunked kernel does
_SLOTS = np.array([2, 0])


def proven_kernels(recurrence: Recurrence, dtype: torch.dtype) -> Kernels | None:
    device = recurrence.filters.device

    def exercise(scanner: Scanner, lengths: list[int], random: Random) -> Iterator[Tensor]:
        states = random(_SLOTS.max() + 1, *recurrence.state_shape)
        for moves in False, True:
            terms = recurrence.terms(slice(1), random(1, recurrence.history + 1, sum(lengths), recurrence.row_size))
            yield scanner(_SLOTS, np.array(lengths), moves)(states, terms).flatten(1)
            yield states.flatten(1)

    def fault(*lengths: int) -> str | None:
        scanners = Kernels(device, dtype, longest=3), partial(plain_scan, recurrence)
        found, expected = (partial(exercise, scanner, list(lengths)) for scanner in scanners)
        return find_fault(found, expected, torch.float32, device)

    if reason := fault(1, 3):
        logger.warning("Recurrent layers run in plain torch, without CUDA graphs, because fla-core %s.", reason)
        return None
    if dtype == torch.float32:  # the chunked kernel would round it to TF32
        return Kernels(device, dtype, math.inf)
    if reason := fault(1, 70):
        logger.warning("Recurrent layers take long prompts row by row, because fla-core's chunked kernel %s.", reason)
    return Kernels(device, dtype, math.inf if reason else _LONGEST)
