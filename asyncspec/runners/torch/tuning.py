"""Faster forms of two kinds of module. Each computes what the module did, up to rounding."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.functional import rms_norm
from transformers import Conv1D

from asyncspec.runners.torch.torch_internals import can_pack_weights, pack_weight, packed_linear

_PACKING_ROWS = 4  # the batch size that oneDNN chooses its layout for


def optimize_modules(model: Any) -> None:
    packs = model.device.type == "cpu" and can_pack_weights(model.dtype)
    for module in model.modules():
        if "forward" in vars(module):  # transformers wrapped it, for example to add a sharded layer's collectives
            continue
        if packs and type(module) in (nn.Linear, Conv1D) and module.weight.dtype == model.dtype:
            _pack(module)
        elif type(module).__name__.endswith("RMSNorm"):
            _fuse(module)


def _pack(module: Any) -> None:
    """Packs the weight once, so that a few rows cost about what one does, as speculation needs.

    torch's own product repacks it at every call, which makes a few rows several times slower than one.
    """
    weight = module.weight.T if type(module) is Conv1D else module.weight
    packed = pack_weight(weight, _PACKING_ROWS)
    del module.weight
    module.weight = packed
    module.forward = partial(packed_linear, packed, module.bias)


def _fuse(module: Any) -> None:
    """Replaces eight kernels with torch's one. Families define RMS norm differently, so the results are compared."""
    weight, epsilon = getattr(module, "weight", None), getattr(module, "variance_epsilon", None)
    if weight is None or epsilon is None or weight.ndim != 1:
        return
    fused = partial(rms_norm, normalized_shape=weight.shape, weight=weight, eps=epsilon)
    trial = torch.linspace(-1, 2, 2 * len(weight), dtype=weight.dtype, device=weight.device).view(1, 2, -1)
    expected = module(trial)
    if expected.dtype == weight.dtype and torch.allclose(
        fused(trial), expected, rtol=4 * torch.finfo(weight.dtype).eps
    ):
        module.forward = fused
