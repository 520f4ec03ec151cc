"""A model's head apart from its layers, so that a CUDA graph can end before it, and only rows that pick pay for it."""

from contextlib import suppress
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor, nn

from asyncspec.runners.torch.attention import Attend, call_model
from asyncspec.runners.torch.trials import dense_attend


class Head(Struct, frozen=True):
    linear: nn.Module
    scale: float
    softcap: float | None

    def __call__(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.linear(hidden)
        if self.softcap:
            return logits.div_(self.softcap).tanh_().mul_(self.softcap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


class _AtTheHead(Exception):
    """Ends transformers' forward pass early."""


def find_head(model: Any) -> Head | None:
    """None if a trial shows that the model does more to its logits than scale or soft-cap them."""
    linear = model.get_output_embeddings()
    if linear is None:
        return None
    positions, inputs = torch.arange(4, device=model.device), []
    with linear.register_forward_pre_hook(lambda module, arguments: inputs.extend(arguments)):
        expected = call_model(model, positions + 10, positions, positions, dense_attend).double()
    if len(inputs) != 1 or inputs[0].shape[:-1] != (1, len(positions)):
        return None
    hidden = inputs[0][0]
    if (raw := linear(hidden).double()).shape != expected.shape:
        return None
    scale = float((expected * raw).sum() / (raw * raw).sum())  # families have many names for it
    head = Head(linear, scale, getattr(model.config.get_text_config(), "final_logit_softcapping", None))
    error = (head(hidden) - expected).norm()
    return head if error <= max(1e-5, torch.finfo(model.dtype).eps) * expected.norm() else None


def head_input(model: Any, head: Head, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    """[tokens, hidden size], from transformers' own code."""
    inputs: list[Tensor] = []

    def stop(module: nn.Module, arguments: tuple[Tensor]) -> None:
        inputs.append(arguments[0][0])
        raise _AtTheHead

    with head.linear.register_forward_pre_hook(stop), suppress(_AtTheHead):
        call_model(model, tokens, positions, None, attend)
    return inputs[0]
