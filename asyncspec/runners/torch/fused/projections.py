"""Linear layers that read one input, as one matrix product where their weights allow."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear


class Projections:
    """Gives the outputs of some of a module's linear layers, side by side."""

    def __init__(self, owner: nn.Module, *names: str) -> None:
        self._owner, self._names = owner, names
        self._parts: list[Any] = [getattr(owner, name) for name in names]

    def __call__(self, inputs: Tensor) -> Tensor:
        outputs: list[Tensor] = [part(inputs) for part in self._parts]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)

    def join(self, dtype: torch.dtype) -> None:
        """Replaces plain layers with one, in their owner too, so that their memory is freed. Others stay apart."""
        parts = self._parts
        plain = [_is_plain(part, dtype) for part in parts]  # every rank must try them all, as they may hold collectives
        if len(parts) == 1 or not all(plain) or len({part.bias is None for part in parts}) > 1:
            return
        weight = torch.cat([part.weight for part in parts])
        joined = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        joined.weight = nn.Parameter(weight, requires_grad=False)
        if parts[0].bias is not None:
            joined.bias = nn.Parameter(torch.cat([part.bias for part in parts]), requires_grad=False)
        for name, part in zip(self._names, parts, strict=True):
            part.weight = None  # a sharded layer is in a reference cycle, so it outlives its last use
            delattr(self._owner, name)
        self._owner.add_module("joined_proj", joined)
        self._parts = [joined]


def _is_plain(module: Any, dtype: torch.dtype) -> bool:
    """transformers wraps some layers, to quantize their inputs or gather their outputs, so the results are compared."""
    if type(module) is not nn.Linear or module.weight.dtype != dtype:
        return False
    trial = torch.linspace(-1, 2, module.weight.shape[1], dtype=dtype, device=module.weight.device)[None]
    return torch.equal(module(trial), linear(trial, module.weight, module.bias))
