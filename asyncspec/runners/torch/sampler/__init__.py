"""The sampler of types/plan.py, for all rows at once: Triton kernels on a GPU, and plain torch anywhere else."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from asyncspec.runners.torch.sampler import plain
from asyncspec.runners.torch.sampler.inputs import Seats
from asyncspec.runners.torch.sampler.results import (
    download,
    find_likeliest,
    new_results,
    read_picks,
    report_asked_tokens,
)
from asyncspec.types.mask import Mask
from asyncspec.types.plan import Picks, Plan, Row, Run, Sampling

logger = logging.getLogger(__name__)

# Logits sampled at a time, to bound the memory of temporaries. The kernels need 4 bytes each, and plain torch dozens.
_TRITON_CHUNK, _PLAIN_CHUNK = 2**25, 2**24


class Sampler:
    def __init__(self, vocab_size: int, device: torch.device) -> None:
        """Ids from `vocab_size` on take part in the softmax, but are never returned."""
        self._seats = Seats(vocab_size, device)
        self._sample, self._chunk = plain.sample, _PLAIN_CHUNK
        if _wants_triton(device):
            try:
                self._start_triton(vocab_size, device)
            except Exception as error:  # Triton fails in many ways: no package, C compiler, Python.h or libcuda
                logger.warning("Sampling uses plain torch, which is slower, because Triton failed: %r", error)
                self._sample, self._chunk = plain.sample, _PLAIN_CHUNK

    @torch.inference_mode()
    def pick(
        self, plan: Plan, logits: Tensor, masks: Sequence[Sequence[Mask | None]]
    ) -> tuple[Tensor, Callable[[], list[Picks]]]:
        """`logits` is [scored rows, ids]. Returns each row's pick on the device, and what waits for the picks."""
        inputs = self._seats.inputs(plan, masks)
        if len(logits) != len(inputs.rows) or logits.shape[1] < inputs.vocab_size:
            raise ValueError("The logits must have a row for each scored row, and span the vocabulary.")
        results = new_results(inputs)
        size = max(1, self._chunk // logits.shape[1])
        for first in range(0, len(logits), size):
            self._sample(inputs, logits, slice(first, min(first + size, len(logits))), results)
        report_asked_tokens(plan, inputs, logits, results)
        teach, wait = find_likeliest(plan, inputs, logits, size), download(results)
        return results[:, 0], lambda: teach(read_picks(inputs, wait()))

    def _start_triton(self, vocab_size: int, device: torch.device) -> None:
        """Each kernel has one variant, so any pick compiles all that serving needs."""
        from asyncspec.runners.torch.sampler import kernels

        self._sample, self._chunk = kernels.sample, _TRITON_CHUNK
        self.pick([Run([0], 0, [], [Row(0)], Sampling())], torch.zeros(1, vocab_size, device=device), [[None]])[1]()


def _wants_triton(device: torch.device) -> bool:
    return device.type == "cuda"
