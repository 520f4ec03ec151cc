"""A strict CPU stand-in for torch's four-bit CUDA kernel, with the checks and the layout of its int4mm.cu.

The product itself is that of torch's four-bit CPU kernel, which reads the same scales and offsets.
"""

import itertools

import torch

from asyncspec.runners.torch.weights import int4


def places(outputs, inputs, tiles):
    """For each nibble of each word, the weight that it holds, counted along the rows."""
    tile, stretch, lane, word = torch.meshgrid(
        *map(torch.arange, (outputs // 8, inputs // (16 * tiles), 32, tiles // 2)), indexing="ij"
    )
    first = (8 * tile + lane // 4) * inputs + 16 * (stretch * tiles + 2 * word) + 2 * (lane % 4)
    return torch.stack([first + 8 * byte + odd for odd, byte in itertools.product(range(2), range(4))], -1)


def convert(pairs, tiles):
    assert pairs.dtype == torch.uint8 and pairs.ndim == 2 and pairs.is_contiguous()
    assert tiles in (2, 4, 8) and 2 * pairs.shape[1] % (16 * tiles) == 0
    levels = torch.stack([pairs >> 4, pairs & 15], -1).flatten()[places(len(pairs), 2 * pairs.shape[1], tiles)]
    return (levels.long() << torch.arange(0, 32, 4)).sum(-1).int()


def multiply(rows, words, group_size, factors):
    (count, inputs), outputs, tiles = rows.shape, 8 * len(words), 2 * words.shape[3]
    assert rows.dtype == factors.dtype == torch.bfloat16 and words.dtype == torch.int32
    assert rows.is_contiguous() and words.is_contiguous() and factors.is_contiguous()
    assert count > 0 and group_size in (32, 64, 128, 256)
    assert words.shape[1:3] == (inputs // (16 * tiles), 32) and factors.shape == (inputs // group_size, outputs, 2)
    levels = torch.empty(outputs * inputs, dtype=torch.int32)
    levels[places(outputs, inputs, tiles)] = words[..., None] >> torch.arange(0, 32, 4, dtype=torch.int32) & 15
    packed = torch._convert_weight_to_int4pack_for_cpu(levels.view(outputs, inputs), 1)
    return torch._weight_int4pack_mm_for_cpu(rows.float(), packed, group_size, factors.float()).bfloat16()


def install(monkeypatch):
    monkeypatch.setattr(int4, "has_kernel", lambda device: True)
    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", convert)
    monkeypatch.setattr(torch, "_weight_int4pack_mm", multiply)
