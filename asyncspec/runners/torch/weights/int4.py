"""A linear layer of four-bit weights, on torch's own CUDA kernel.

The kernel's two operators are private, and so is the layout of its weights. This file has every use of them.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

# The kernel reads all its inputs again for each 8 outputs, so many rows are better served by a dense product.
# This is an estimate from the bytes that each way moves.
KERNEL_ROWS = 128
_LOW_NIBBLES = 0x0F0F_0F0F_0F0F_0F0F


class Groups(NamedTuple):
    """Weights that are (level - zero) * scale."""

    levels: Tensor  # [outputs, groups, inputs in a group], uint8
    scales: Tensor  # [outputs, groups, 1], float32
    zeros: Tensor  # [outputs, groups, 1], uint8
    order: Tensor | None  # if the columns are shuffled, the input that each multiplies

    def widened(self) -> Tensor:
        return _unshuffled(self.levels.float().sub_(self.zeros).mul_(self.scales).flatten(1), self.order)


def has_kernel(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def fits(bits: int, outputs: int, group_size: int) -> bool:
    return bits == 4 and outputs % 8 == 0 and group_size in (32, 64, 128, 256)


class Int4Linear(nn.Module):
    """Computes in bfloat16, the kernel's only type. A weight is (level - 8) * scale + offset."""

    def __init__(self, groups: Groups, bias: nn.Parameter | None) -> None:
        """Raises RuntimeError if torch refuses the weights, or if they then fail a trial."""
        super().__init__()
        levels = groups.levels.flatten(1)
        self.out_features, self.in_features = levels.shape
        self.group_size = groups.levels.shape[2]
        tiles = math.gcd(self.in_features, 128) // 16  # of 16 inputs, which a thread loads at once
        words = torch._convert_weight_to_int4pack(levels[:, ::2] << 4 | levels[:, 1::2], tiles)
        factors = torch.cat([groups.scales, (8 - groups.zeros.float()) * groups.scales], 2)
        self.words = nn.Parameter(words, requires_grad=False)
        self.factors = nn.Parameter(factors.transpose(0, 1).bfloat16().contiguous(), requires_grad=False)
        self.order = None if groups.order is None else nn.Parameter(groups.order, requires_grad=False)
        self.bias = bias
        self._compare_with(groups.widened())

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, self.in_features).bfloat16()
        rows = rows.contiguous() if self.order is None else rows.index_select(1, self.order)
        if 0 < len(rows) <= KERNEL_ROWS:
            outputs = torch._weight_int4pack_mm(rows, self.words, self.group_size, self.factors)
        else:
            outputs = linear(rows, self._widened())
        outputs = outputs.to(inputs.dtype).view(*inputs.shape[:-1], self.out_features)
        return outputs if self.bias is None else outputs.add_(self.bias)

    @property
    def weight(self) -> Tensor:
        """For the few models whose code reads a projection's weight. It is widened anew each time."""
        return _unshuffled(self._widened(), self.order)

    def _widened(self) -> Tensor:
        """The very numbers that the kernel multiplies by.

        `words` is [8 outputs][up to 128 inputs][output, thread][32 inputs]. Of those 32, a word has the inputs
        16 * byte + 8 * nibble + 2 * thread + half, where `half` is of the word and `byte` is of that half.
        """
        tiles, stretches, _, words = self.words.shape
        pairs = self.words.view(torch.uint8).view(tiles, stretches, 8, 4, words, 2, 2)
        pairs = pairs.permute(0, 2, 1, 4, 6, 3, 5).reshape(-1, 8).view(torch.int64)  # each has 16 inputs, in order
        levels = torch.cat([pairs & _LOW_NIBBLES, pairs >> 4 & _LOW_NIBBLES], 1).view(torch.int8).sub_(8)
        scales, offsets = self.factors.permute(2, 1, 0).contiguous()[..., None]
        return torch.addcmul(offsets, levels.view(self.out_features, -1, self.group_size), scales).flatten(1)

    @torch.no_grad()
    def _compare_with(self, weight: Tensor) -> None:
        """Tries both ways of multiplying. Rounding to bfloat16 accounts for errors of about 0.4%."""
        chance = torch.Generator(weight.device).manual_seed(0)
        inputs = torch.randn(KERNEL_ROWS + 1, self.in_features, generator=chance, device=weight.device)
        for rows in inputs[:3], inputs:
            expected = linear(rows, weight)
            found = self(rows) - (0 if self.bias is None else self.bias)
            if not (found - expected).norm() <= 0.02 * expected.norm():
                raise RuntimeError(f"its product of {len(rows)} rows is wrong")


def _unshuffled(columns: Tensor, order: Tensor | None) -> Tensor:
    return columns if order is None else columns.index_select(1, order.argsort())
