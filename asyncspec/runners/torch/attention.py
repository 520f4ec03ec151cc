"""Paged attention behind transformers' attention interface.

The model is called with no cache and no mask, and each of its attention calls comes back to the caller's `Attend`.
Layers are told apart by the order of their calls, which also serves models that attend twice in one block.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from msgspec import Struct
from torch import Tensor, nn
from transformers import AttentionInterface

from asyncspec.runners.torch.batch import Spans
from asyncspec.types.plan import PAGE_SIZE

IMPLEMENTATION = "asyncspec"
NO_INTERFACE = "its code does not use transformers' attention interface"

# (module, query, key, value, the model's other arguments) -> output. Tensors are [tokens, heads, head size].
Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, dict[str, Any]], Tensor]

# Set during `call_model`. It cannot be an argument, because some models do not pass their arguments on to attention.
_attend: ContextVar[Attend] = ContextVar("attend")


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
    def empty(cls, count: int, layer: Layer, dtype: torch.dtype, device: torch.device) -> "Pages":
        """Uninitialised, so that host memory is taken only as it is used. No backend reads an unwritten slot."""
        shapes = [(count, PAGE_SIZE, layer.kv_heads, size) for size in (layer.key_size, layer.value_size)]
        return cls(*(torch.empty(shape, dtype=dtype, device=device) for shape in shapes))


Write = Callable[[Tensor, Tensor, Pages], None]  # puts one layer's keys and values of a step in their slots


class Backend(Protocol):
    def plan(self, spans: Spans) -> None:
        """Prepares one step's metadata, for all layers."""

    def attend(self, layer: Layer, query: Tensor, pages: Pages, sinks: Tensor | None) -> Tensor:
        """Causal attention over pages that already hold this step's keys and values."""


class PagedPass(Struct):
    """The `Attend` of one forward pass."""

    backend: Backend
    layers: list[Layer]
    cache: list[Pages]
    write: Write
    calls: int = 0

    def __call__(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, extra: dict[str, Any]) -> Tensor:
        layer, pages = self.layers[self.calls], self.cache[self.calls]
        self.calls += 1
        dtype = pages.keys.dtype  # some models rotate queries and keys in float32
        self.write(key.to(dtype), value.to(dtype), pages)
        return self.backend.attend(layer, query.to(dtype), pages, extra.get("s_aux"))


def call_model(model: Any, tokens: Tensor, positions: Tensor, scored: Tensor | None, attend: Attend) -> Tensor:
    """Logits for the `scored` tokens alone, or for all, after the model's own scaling or soft-capping."""
    kept = 0 if scored is None else scored
    previous = _attend.set(attend)
    try:
        output = model(input_ids=tokens[None], position_ids=positions[None], logits_to_keep=kept, use_cache=False)
    finally:
        _attend.reset(previous)
    logits: Tensor = output.logits[0]
    return logits


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **extra: Any
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, head size] and returns [1, tokens, heads, head size], as transformers expects."""
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    extra["attention_mask"] = attention_mask
    return _attend.get()(module, query.contiguous(), key, value, extra)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
