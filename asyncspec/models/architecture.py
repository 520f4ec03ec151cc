"""A model as the kernels see it: operations, and the weights of each. A family file builds it from a config."""

import itertools
import math
from collections.abc import Iterator
from typing import Self

from msgspec import Struct
from msgspec.structs import astuple, replace

from asyncspec.models.weight import Weight


class Linear(Struct, frozen=True):
    weight: Weight  # [output][input]
    bias: Weight | None = None
    scale: float = 1.0  # of the results. This and `cap` are not for `qkv`, a router, or an Mlp's `gate` and `up`
    cap: float | None = None  # a scaled result x becomes cap * tanh(x / cap)

    @classmethod
    def of(cls, module: str, outputs: int, inputs: int, *, bias: bool | None = False) -> Self:
        weight = Weight.of(f"{module}.weight", outputs, inputs)
        return cls(weight, Weight.of(f"{module}.bias", outputs) if bias else None)

    def __getitem__(self, outputs: int | slice) -> Self:
        return replace(self, weight=self.weight[outputs], bias=self.bias and self.bias[outputs])

    def by_head(self, *sizes: int) -> list[Self]:
        """Of outputs that come a head at a time, in parts of these sizes: every head's first part, and so on."""
        heads, ends = range(0, self.weight.shape[0], sum(sizes)), itertools.accumulate(sizes, initial=0)
        return [self[head + first : head + last] for first, last in itertools.pairwise(ends) for head in heads]


class Norm(Struct, frozen=True):
    """An RMS norm, which multiplies by (weight + offset) * scale."""

    weight: Weight
    offset: float = 0.0
    scale: float = 1.0


class Rope(Struct, frozen=True):
    """Turns dimension i of a head with dimension i + len(frequencies). Any further dimensions stay as they are."""

    frequencies: list[float]
    scale: float = 1.0  # of the dimensions that turn


class Activation(Struct, frozen=True):
    """g * sigmoid(slope * g + cubic * g**3) * (u + offset), with g = min(gate, limit) and u = up within ±limit."""

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    offset: float = 0.0


SILU = Activation()
TANH_GELU = Activation(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))


class SelfAttention(Struct, frozen=True, kw_only=True):
    norm: Norm
    qkv: list[Linear]  # whose outputs, end to end, are the queries, keys and values
    output: Linear
    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # of the scores
    rope: Rope | None
    window: int | None  # how many positions a token sees, its own included
    query_norm: Norm | None = None  # of each head, before the rotation
    key_norm: Norm | None = None
    normalizes_values: bool = False  # by a norm without weights
    sinks: Weight | None = None  # one more score for each head, which has no value
    shares: int | None = None  # an earlier layer like it, whose keys and values it reads; `qkv` is then only queries
    gated: bool = False  # whether `qkv` ends with a gate for each output of the heads, which its sigmoid multiplies
    post_norm: Norm | None = None

    def with_gates(self, queries: Linear, keys: Linear, values: Linear) -> Self:
        """`queries` gives each head's query and then its gate."""
        parts = queries.by_head(self.head_dim, self.head_dim)
        return replace(self, qkv=[*parts[: self.heads], keys, values, *parts[self.heads :]], gated=True)


class DeltaNet(Struct, frozen=True, kw_only=True):
    """A gated delta rule: each value head keeps a matrix S of [key_dim][value_dim] in place of keys and values.

    Queries, keys and values go through the convolution and a SiLU. Queries and keys are then divided by
    sqrt(sum of squares + 1e-6), and queries by sqrt(key_dim) too. For each token, with the head's own numbers:

        S *= exp(rate * softplus(step + step_bias))
        S += outer(key, sigmoid(strength) * (value - key @ S))
        result = output_norm(query @ S) * silu(gate)
    """

    norm: Norm
    inputs: list[Linear]  # whose outputs, end to end, are the queries, keys, values, gates, strengths and steps
    convolution: Weight  # [channel][tap], for the first three of those; the last tap is for the token itself
    rates: Weight  # for each value head, as is `step_bias`
    logarithmic: bool = True  # whether a rate is -exp() of what `rates` holds
    step_bias: Weight
    output_norm: Norm  # of each value head
    output: Linear
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    tiled: bool = False  # whether value head h has key head h % key_heads, not h // (value_heads / key_heads)


class Mlp(Struct, frozen=True):
    gate: Linear
    up: Linear
    down: Linear


class Dense(Struct, frozen=True):
    norm: Norm
    mlp: Mlp
    post_norm: Norm | None = None
    gate: Linear | None = None  # with one output, whose sigmoid multiplies the result


class Mixture(Struct, frozen=True, kw_only=True):
    """A token goes to the experts that the router scores highest, weighted by a softmax of the scores."""

    norm: Norm
    router_norm: Norm
    router: Linear
    experts: list[Mlp]  # all of one size
    chosen: int
    renormalized: bool = True  # whether the softmax is over the chosen experts alone
    expert_scales: Weight | None = None
    post_norm: Norm | None = None


class LayerInput(Struct, frozen=True):
    """Activates the layer's part of the LayerEmbedding, with the state as the gate."""

    gate: Linear
    output: Linear
    post_norm: Norm


class Layer(Struct, frozen=True):
    """Adds three things to the state in turn: `mixer`, the sum of `dense` and `mixture`, and `input`.

    A part's `norm` applies to what it reads, and its `post_norm` to what it adds.
    """

    mixer: SelfAttention | DeltaNet
    dense: Dense | None = None
    mixture: Mixture | None = None
    post_norm: Norm | None = None  # of that sum
    input: LayerInput | None = None
    scale: Weight | None = None  # one number, which multiplies the state at the end


class LayerEmbedding(Struct, frozen=True):
    """For each layer, a part of the token's row of `table`, plus a normalized part of its projected embedding."""

    table: Linear
    projection: Linear
    norm: Norm


class Architecture(Struct, frozen=True, kw_only=True):
    max_positions: int
    norm_epsilon: float
    activation: Activation
    embedding: Linear  # a row for each token
    layer_embedding: LayerEmbedding | None = None
    layers: list[Layer]
    norm: Norm
    head: Linear
    tied: bool  # whether one tensor may stand for both the embedding and the head
    spare: list[str] = []  # how the names begin of tensors that a checkpoint may hold, and that nothing reads

    @property
    def window(self) -> int | None:
        """The longest of any layer that has one."""
        windows = [layer.mixer.window or 0 for layer in self.layers if isinstance(layer.mixer, SelfAttention)]
        return max(windows, default=0) or None


def weights_in(part: object) -> Iterator[Weight]:
    if isinstance(part, Weight):
        yield part
    elif isinstance(part, Struct | list) and not isinstance(part, Rope):
        for child in astuple(part) if isinstance(part, Struct) else part:
            yield from weights_in(child)
