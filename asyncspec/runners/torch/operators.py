"""The operators between a decoder's matrix products, and their plain torch forms."""

from collections.abc import Callable
from functools import partial

import torch
from msgspec import Struct
from torch import Tensor
from torch.nn.functional import gelu, rms_norm, silu

from asyncspec.runners.torch.attention import Pages, Write

Rotate = Callable[[Tensor, Tensor], None]  # queries and keys in place, each [tokens, heads, head size]

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"silu": silu, "gelu_tanh": partial(gelu, approximate="tanh")}


class Norm(Struct, frozen=True):
    """An RMS norm over the last axis."""

    weight: Tensor
    epsilon: float
    one_plus: bool  # the factor is 1 + weight, which half precision could not hold


def _norm(inputs: Tensor, norm: Norm) -> Tensor:
    if norm.one_plus:
        return rms_norm(inputs.float(), norm.weight.shape, norm.weight.float() + 1, norm.epsilon).to(inputs.dtype)
    return rms_norm(inputs, norm.weight.shape, norm.weight, norm.epsilon)


def _add_norm(inputs: Tensor, residual: Tensor, norm: Norm) -> Tensor:
    return _norm(residual.add_(inputs), norm)


def _activation(gate_up: Tensor, name: str) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return ACTIVATIONS[name](gate).mul_(up)


def _rope(cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Rotate:
    pairs = cos.shape[1]
    own, partner = (torch.cat(halves, 1)[:, None].to(dtype) for halves in [(cos, cos), (-sin, sin)])

    def rotate(query: Tensor, key: Tensor) -> None:
        for part in query[..., : 2 * pairs], key[..., : 2 * pairs]:
            swapped = part.roll(pairs, -1)
            part.mul_(own).addcmul_(swapped, partner)

    return rotate


def _cache_write(slots: Tensor, page_count: int) -> Write:
    def write(key: Tensor, value: Tensor, pages: Pages) -> None:
        pages.keys.flatten(0, 1).index_copy_(0, slots, key)
        pages.values.flatten(0, 1).index_copy_(0, slots, value)

    return write


class Operators(Struct, frozen=True):
    """The last two are called once in a step, and return what each layer calls."""

    norm: Callable[[Tensor, Norm], Tensor] = _norm
    # (inputs, residual, norm): adds the inputs to the residual in place, and returns its norm. It may spoil the inputs.
    add_norm: Callable[[Tensor, Tensor, Norm], Tensor] = _add_norm
    # (gate and up side by side, a name in ACTIVATIONS) -> the activated gate times up
    activation: Callable[[Tensor, str], Tensor] = _activation
    # (cos, sin, the queries' dtype), both float32 [tokens, pairs]. Element i of a head turns with element i + pairs.
    rope: Callable[[Tensor, Tensor, torch.dtype], Rotate] = _rope
    # (each token's slot, the pages in the cache)
    cache_write: Callable[[Tensor, int], Write] = _cache_write


PLAIN = Operators()
