"""Faster forms of two kinds of module. Each computes what the module did, up to rounding."""

import platform
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm
from transformers.pytorch_utils import Conv1D

_PACKING_ROWS = 4  # the batch size that oneDNN chooses its layout for


def tune(model: Any) -> None:
    packs = model.device.type == "cpu" and _can_pack(model.dtype)
    for module in model.modules():
        if "forward" in vars(module):  # transformers has wrapped it, as it does a sharded layer in its collectives
            continue
        if packs and type(module) in (nn.Linear, Conv1D) and module.weight.dtype == model.dtype:
            _pack(module)
        elif type(module).__name__.endswith("RMSNorm"):
            _fuse(module)


def _can_pack(dtype: torch.dtype) -> bool:
    if platform.machine() != "x86_64" or not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _pack(module: Any) -> None:
    """torch's own product repacks the weight at every call, so that a few rows cost several times what one does.

    Speculation needs them to cost about the same, and they do with a weight that oneDNN has packed once.
    """
    weight = module.weight.T if type(module) is Conv1D else module.weight
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _PACKING_ROWS)
    del module.weight
    module.weight = packed
    module.forward = partial(_packed_linear, packed, module.bias)


def _packed_linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return outputs


def _fuse(module: Any) -> None:
    """One kernel for eight. Families define this norm in different ways, so a trial decides whether it is this one."""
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
