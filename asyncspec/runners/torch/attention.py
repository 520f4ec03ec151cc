"""Paged attention behind transformers' attention interface.

The model is called with no cache and no mask, and with a keyword argument that its layers hand down to `_attention`.
Layers are told apart by the order of their calls, which also serves models that attend twice in one block.
"""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor, nn
from transformers import AttentionInterface

from asyncspec.runners.protocol import PAGE_SIZE
from asyncspec.runners.torch.batch import Span

IMPLEMENTATION = "asyncspec"

# (module, query, key, value, the model's other arguments) -> output. Tensors are [tokens, heads, head size].
Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, dict[str, Any]], Tensor]


class Layer(Struct, frozen=True):
    """What one attention call asks for. Equal layers share their per-step metadata."""

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    scale: float
    window: int | None = None  # a query sees this many positions, its own included
    softcap: float | None = None
    sinks: bool = False


class Pages(Struct, frozen=True):
    """One layer's cache, each half [pages, PAGE_SIZE, kv heads, head size]."""

    keys: Tensor
    values: Tensor

    @classmethod
    def zeros(cls, count: int, layer: Layer, dtype: torch.dtype, device: torch.device) -> "Pages":
        """Zeros, because a masked slot is still multiplied by its weight of 0, and must not be NaN."""
        shapes = [(count, PAGE_SIZE, layer.kv_heads, size) for size in (layer.key_size, layer.value_size)]
        if device.type == "cuda":
            return cls(*(torch.zeros(shape, dtype=dtype, device=device) for shape in shapes))
        # NumPy's zeros take no memory until they are written.
        return cls(*(torch.from_numpy(np.zeros(shape, f"i{dtype.itemsize}")).view(dtype) for shape in shapes))


class Backend(Protocol):
    def plan(self, spans: list[Span]) -> None:
        """Prepares one step's metadata, for all layers."""

    def attend(self, layer: Layer, query: Tensor, pages: Pages, sinks: Tensor | None) -> Tensor:
        """Causal attention over pages that already hold this step's keys and values."""


class PagedPass(Struct):
    """The `Attend` of one forward pass."""

    backend: Backend
    layers: list[Layer]
    cache: list[Pages]
    slots: Tensor
    calls: int = 0

    def __call__(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, extra: dict[str, Any]) -> Tensor:
        layer, pages = self.layers[self.calls], self.cache[self.calls]
        self.calls += 1
        dtype = pages.keys.dtype  # some models rotate queries and keys in float32
        pages.keys.flatten(0, 1).index_copy_(0, self.slots, key.to(dtype))
        pages.values.flatten(0, 1).index_copy_(0, self.slots, value.to(dtype))
        return self.backend.attend(layer, query.to(dtype), pages, extra.get("s_aux"))


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **extra: Any
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, head size] and returns [1, tokens, heads, head size], as transformers expects."""
    attend: Attend = extra.pop("asyncspec_attend")
    extra["attention_mask"] = attention_mask
    return attend(module, query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1), extra)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
