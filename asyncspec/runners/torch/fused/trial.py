"""Proves a `Decoder` against transformers' own forward pass.

Each norm and each branch gets the input that it had in transformers' pass. Rounding then cannot add up over the layers,
so the tolerance can be tight even in bfloat16. The positions span the context, as some families change with distance.
"""

from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor, nn

from asyncspec.runners.torch.attention import call_model
from asyncspec.runners.torch.fused.decoder import Decoder
from asyncspec.runners.torch.head import Head
from asyncspec.runners.torch.operators import Norm
from asyncspec.runners.torch.trials import dense_attend

_TOKENS = 15


class _Seen(Struct):
    """What transformers' pass computed, in its order."""

    streams: list[Tensor] = []  # these two are the input and output of each norm that reads the residual stream
    normed: list[Tensor] = []
    head_inputs: list[Tensor] = []
    attended: dict[nn.Module, list[Tensor]] = {}  # queries, keys, values and the output


def largest_error(decoder: Decoder, model: Any, head: Head, max_positions: int) -> Tensor:
    """Of each norm's input and output, of every layer's queries, keys and values, and of the head's input."""
    tokens = torch.arange(_TOKENS, device=model.device) + 10
    positions = torch.arange(_TOKENS, device=model.device) * (max_positions - 1) // (_TOKENS - 1)
    norms = [*(branch.norm for branch in decoder.branches), decoder.final_norm]
    seen = _record(norms, model, head, tokens, positions)
    errors = [_error(decoder.embed(tokens), seen.streams[0]), _error(seen.normed[-1], seen.head_inputs[0])]
    for norm, stream, normed in zip(norms, seen.streams, seen.normed, strict=True):
        errors.append(_error(decoder.operators.norm(stream, norm), normed))

    def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, extra: dict[str, Any]) -> Tensor:
        *expected, output = seen.attended[module]
        errors.extend(map(_error, (query, key, value), expected))
        return output

    step = decoder.begin(positions, model.dtype, attend)
    for branch, normed, (before, after) in zip(decoder.branches, seen.normed, pairwise(seen.streams), strict=False):
        errors.append(_error(before + branch(normed, step), after))
    return torch.stack(errors).max()


def _record(norms: list[Norm], model: Any, head: Head, tokens: Tensor, positions: Tensor) -> _Seen:
    seen, weights = _Seen(), {id(norm.weight) for norm in norms}

    def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, extra: dict[str, Any]) -> Tensor:
        seen.attended[module] = [query, key, value, dense_attend(module, query, key, value, extra)]
        return seen.attended[module][-1]

    def after_norm(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        seen.streams.append(inputs[0][0].clone())
        seen.normed.append(output[0].clone())

    with ExitStack() as hooks:
        hooks.enter_context(head.linear.register_forward_pre_hook(lambda _, inputs: seen.head_inputs.extend(inputs[0])))
        for module in model.modules():
            if any(id(weight) in weights for weight in module.parameters(recurse=False)):
                hooks.enter_context(module.register_forward_hook(after_norm))
        call_model(model, tokens, positions, None, attend)
    return seen


def _error(found: Tensor, expected: Tensor) -> Tensor:
    """Relative, and the median over the tokens, because rounding may send a token to another expert."""
    found, expected = found.flatten(1).float(), expected.flatten(1).float()
    errors: Tensor = (found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-20)
    return errors.nan_to_num(torch.inf).median()
