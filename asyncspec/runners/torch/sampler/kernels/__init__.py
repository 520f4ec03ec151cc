"""The sampler as two Triton kernels.

`summarise` has a program for each tile of each row. It reads the logits once, and leaves a few numbers for each tile,
and the peak of each group of tokens. `choose` has a program for each row. It takes the pick from the tiles' numbers,
and for truncation or alternatives reads again only the groups whose peak is high enough.

Every option is a branch on the row's own fields, and tiles are the same in any batch, so a row neither pays for another
nor depends on it. No argument that varies is specialised, so each kernel is compiled once.
"""

import torch
from torch import Tensor

from asyncspec.runners.torch.sampler.inputs import Inputs
from asyncspec.runners.torch.sampler.kernels.choice import choose
from asyncspec.runners.torch.sampler.kernels.layout import GROUP, GROUP_PARTS, LOGIT_TYPES, SUMMARY_PARTS, TILE
from asyncspec.runners.torch.sampler.kernels.tiles import summarise


def sample(inputs: Inputs, logits: Tensor, chunk: slice, results: Tensor) -> None:
    """Fills `results[chunk]`."""
    if logits.stride(1) != 1:
        logits = logits.contiguous()
    rows, tiles = chunk.stop - chunk.start, -(-inputs.vocab_size // TILE.value)
    padded = 1 << (tiles - 1).bit_length()  # the size of a Triton tensor is a power of 2
    sizes = tiles * TILE.value, GROUP_PARTS.value * padded * TILE.value // GROUP.value, SUMMARY_PARTS.value * padded
    values, groups, summaries = (logits.new_empty((rows, size), dtype=torch.float32) for size in sizes)
    source = logits.view(torch.int16), LOGIT_TYPES.index(logits.dtype), logits.stride(0)
    shared = *source, inputs.vocab_size, inputs.words, chunk.start, values, groups, summaries
    # The CPU kernels round a product before they add to it, so fused multiply-adds would break ties differently.
    summarise[rows, tiles](*shared, inputs.counts, padded, num_warps=8, enable_fp_fusion=False)
    choose[rows,](*shared, logits.shape[1], results, results.shape[1], padded, num_warps=16, enable_fp_fusion=False)
