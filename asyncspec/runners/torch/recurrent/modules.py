"""Takes over the part of transformers' Gated DeltaNet layers that mixes tokens. The projections stay its own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from msgspec import Struct
from torch import Tensor
from torch.nn.functional import softplus

from asyncspec.runners.torch import transformers_internals

# (which recurrent layer, a row for each token) -> [tokens, value heads, value size]. A row is all that the recurrence
# needs of a token: its query, key and value before the convolution, and then the inputs of its strength and its decay.
Mix = Callable[[int, Tensor], Tensor]

_mix: ContextVar[Mix | None] = ContextVar("mix", default=None)


class Terms(NamedTuple):
    """Of the delta rule, in float32. Each is [rows, heads, ...]."""

    query: Tensor
    key: Tensor
    value: Tensor
    decay: Tensor  # its logarithm
    strength: Tensor


class Recurrence(Struct, frozen=True):
    """The shape of a model's recurrent layers, and their few weights that are not projections, in float32."""

    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    activation: Callable[[Tensor], Tensor]
    filters: Tensor  # [layers, taps, 1, channels]
    rates: Tensor  # [layers, 1, value heads], negative
    biases: Tensor  # likewise

    @property
    def layers(self) -> int:
        return len(self.filters)

    @property
    def history(self) -> int:
        """How many earlier rows the convolution reads."""
        return self.filters.shape[1] - 1

    @property
    def row_size(self) -> int:
        return self.filters.shape[3] + 2 * self.value_heads

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.value_heads, self.key_size, self.value_size

    def terms(self, layers: slice, taps: Tensor) -> Terms:
        """`taps` is [layers, taps, rows, row size], the last tap being the row itself. The layers come end to end."""
        filters, keys = self.filters[layers], self.key_heads * self.key_size
        inputs, strength, decay = taps.split_with_sizes([filters.shape[3], self.value_heads, self.value_heads], -1)
        total = inputs[:, 0] * filters[:, 0]
        for tap in range(1, filters.shape[1]):
            total.addcmul_(inputs[:, tap], filters[:, tap])
        query, key, value = self.activation(total).flatten(0, 1).tensor_split([keys, 2 * keys], 1)
        return Terms(
            query.view(-1, self.key_heads, self.key_size),
            key.view(-1, self.key_heads, self.key_size),
            value.view(-1, self.value_heads, self.value_size),
            (self.rates[layers] * softplus(decay[:, -1] + self.biases[layers])).flatten(0, 1),
            strength[:, -1].float().sigmoid().flatten(0, 1),
        )


def take_over(model: Any) -> Recurrence | None:
    """None for a model without such layers."""
    layers = transformers_internals.delta_layers(model)
    if not layers:
        return None
    for index, layer in enumerate(layers):
        layer.module.forward = partial(_forward, index, layer)
    config = model.config.get_text_config()
    return Recurrence(
        config.linear_num_key_heads,
        config.linear_key_head_dim,
        config.linear_num_value_heads,
        config.linear_value_head_dim,
        layers[0].activation,
        torch.stack([layer.filters.permute(2, 1, 0) for layer in layers]).float(),
        -torch.stack([layer.log_rates[None] for layer in layers]).float().exp(),
        torch.stack([layer.biases[None] for layer in layers]).float(),
    )


@contextmanager
def mixing(mix: Mix | None) -> Iterator[None]:
    """Outside this block, as in the trials at start, each token passes its own value on."""
    previous = _mix.set(mix)
    try:
        yield
    finally:
        _mix.reset(previous)


def _forward(index: int, layer: transformers_internals.DeltaLayer, hidden_states: Tensor, **unused: Any) -> Tensor:
    rows, gate = layer.project(hidden_states)
    mix, channels = _mix.get(), len(layer.filters)
    mixed = mix(index, rows) if mix else rows[:, channels - gate[0].numel() : channels].view_as(gate)
    return layer.finish(mixed.to(gate.dtype), gate)
