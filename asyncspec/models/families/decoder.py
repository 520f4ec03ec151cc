"""What the families share. A family adds the fields of its config, and overrides the methods where it differs."""

import functools
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from asyncspec.models.architecture import (
    SILU,
    TANH_GELU,
    Activation,
    Architecture,
    DeltaNet,
    Dense,
    Layer,
    Linear,
    Mixture,
    Mlp,
    Norm,
    Rope,
    SelfAttention,
)
from asyncspec.models.families.fields import read_fields
from asyncspec.models.rope import Positive, RopeSettings
from asyncspec.models.weight import Weight
from asyncspec.types.errors import UnsupportedError

Size = Annotated[int, Meta(gt=0, lt=2**24)]
Count = Annotated[int, Meta(gt=0, le=4096)]  # of layers, heads or experts
Positions = Annotated[int, Meta(gt=1, lt=2**30)]
Window = Annotated[int, Meta(ge=0)] | None
LayerTypes = list[Literal["full_attention", "sliding_attention"]] | None

_ACTIVATIONS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": TANH_GELU, "gelu_new": TANH_GELU}


class Decoder(Struct, kw_only=True, dict=True):
    """A field has the name that it has in config.json, and the default that transformers gives it."""

    # The class that `auto_map` may name, where a family's checkpoints carry a copy of transformers' own code.
    copied_class: ClassVar[str | None] = None
    rotates_part: ClassVar[bool] = False  # whether the family heeds partial_rotary_factor

    max_model_len: int | None  # the user's setting

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Size | None = None
    max_position_embeddings: Positions = 2048
    hidden_act: str = "silu"
    rms_norm_eps: Annotated[float, Meta(ge=0)] = 1e-6
    tie_word_embeddings: bool | None = False
    is_causal: Literal[True] | None = None

    # transformers 4 spreads the rotary embedding over these and `rope_scaling`; 5 gathers it in `rope_parameters`.
    rope_theta: Positive = 10000.0
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: int | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None

    def describe(self) -> Architecture:
        return Architecture(
            max_positions=self.max_positions,
            norm_epsilon=self.rms_norm_eps,
            activation=self.activation(),
            embedding=Linear.of("embed_tokens", self.vocab_size, self.hidden_size),
            layers=[self.layer(index, f"layers.{index}") for index in range(self.num_hidden_layers)],
            norm=self.norm("norm"),
            head=Linear.of("lm_head", self.vocab_size, self.hidden_size),
            tied=bool(self.tie_word_embeddings),
        )

    def layer(self, index: int, name: str) -> Layer:
        norm = self.norm(f"{name}.post_attention_layernorm")
        if mixture := self.mixture(index, name, norm):
            return Layer(self.mixer(index, name), mixture=mixture)
        return Layer(self.mixer(index, name), Dense(norm, self.mlp(f"{name}.mlp", self.intermediate_size)))

    def mixer(self, index: int, name: str) -> SelfAttention | DeltaNet:
        return self.attention(index, name)

    def attention(self, index: int, name: str) -> SelfAttention:
        heads, (kv_heads, head_dim) = self.num_attention_heads, self.kv_shape(index)
        if heads % kv_heads:
            raise UnsupportedError.lacking(f"{heads} attention heads over num_key_value_heads {kv_heads}")
        if head_dim % 2 or not head_dim:
            raise UnsupportedError.lacking(f"head_dim {head_dim}")
        window, hidden, module = self.window(index), self.hidden_size, f"{name}.self_attn"
        return SelfAttention(
            norm=self.norm(f"{name}.input_layernorm"),
            qkv=[
                Linear.of(f"{module}.{part}_proj", count * head_dim, hidden, bias=self.has_bias("qkv"))
                for part, count in zip("qkv", (heads, kv_heads, kv_heads), strict=True)
            ],
            output=Linear.of(f"{module}.o_proj", hidden, heads * head_dim, bias=self.has_bias("output")),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            scale=head_dim**-0.5,
            rope=self.rope(index, head_dim),
            window=window if window and window < (self.max_model_len or self.max_positions) else None,
        )

    def mlp(self, module: str, size: int) -> Mlp:
        hidden, bias = self.hidden_size, self.has_bias("mlp")
        gate, up = (Linear.of(f"{module}.{part}_proj", size, hidden, bias=bias) for part in ("gate", "up"))
        return Mlp(gate, up, Linear.of(f"{module}.down_proj", hidden, size, bias=bias))

    def mixture(self, index: int, name: str, norm: Norm) -> Mixture | None:
        """None for a dense layer."""
        return None

    def experts(self, name: str, norm: Norm, count: int, chosen: int, size: int) -> Mixture:
        """Under the names that Qwen gives them."""
        experts = [self.mlp(f"{name}.mlp.experts.{i}", size) for i in range(count)]
        return route(Linear.of(f"{name}.mlp.gate", count, self.hidden_size), experts, chosen, norm)

    def norm(self, module: str, size: int | None = None) -> Norm:
        return Norm(Weight.of(f"{module}.weight", size or self.hidden_size))

    def kv_shape(self, index: int) -> tuple[int, int]:
        """The layer's key-value heads, and the size of a head."""
        heads = self.num_attention_heads
        return self.num_key_value_heads or heads, self.head_dim or self.hidden_size // heads

    def has_bias(self, part: Literal["qkv", "output", "mlp"]) -> bool | None:
        return False

    def window(self, index: int) -> int | None:
        return None

    def slides(self, index: int, layer_types: LayerTypes, otherwise: bool) -> bool:
        return self.has_type(index, layer_types, "sliding_attention", otherwise)

    def has_type(self, index: int, layer_types: Sequence[str] | None, kind: str, otherwise: bool) -> bool:
        if layer_types and len(layer_types) != self.num_hidden_layers:
            raise UnsupportedError.lacking(f"{len(layer_types)} layer_types for {self.num_hidden_layers} layers")
        return layer_types[index] == kind if layer_types else otherwise

    def activation(self) -> Activation:
        return activation_named(self.hidden_act, "hidden_act")

    def rope(self, index: int, head_dim: int) -> Rope | None:
        return self.rope_settings.rope(head_dim, self.max_model_len)

    @property
    def max_positions(self) -> int:
        return self.rope_settings.positions(self.max_model_len)

    @functools.cached_property
    def rope_settings(self) -> RopeSettings:
        return self.read_rope(self.rope_scaling or self.rope_parameters or {})

    def read_rope(self, given: dict[str, Any]) -> RopeSettings:
        """`given` overrides what the config's other fields say."""
        defaults = {
            "rope_type": given.get("type", "default"),
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor or 1.0,
            "original_max_position_embeddings": self.max_position_embeddings,
        }
        outer = {
            "max_position_embeddings": self.max_position_embeddings,
            "original_max_position_embeddings": self.original_max_position_embeddings,
        }
        stated = {name: value for part in (given, outer) for name, value in part.items() if value is not None}
        settings = read_fields(defaults | stated, RopeSettings)
        if settings.partial_rotary_factor != 1 and not self.rotates_part and settings.rope_type != "proportional":
            raise UnsupportedError.lacking(f"partial_rotary_factor {settings.partial_rotary_factor} in this family")
        return settings


def activation_named(name: str, field: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise UnsupportedError.lacking(f"{field} {name!r}")
    return _ACTIVATIONS[name]


def route(router: Linear, experts: list[Mlp], chosen: int, norm: Norm) -> Mixture:
    """The usual mixture, whose router reads what its experts do."""
    if chosen > len(experts):
        raise UnsupportedError.lacking(f"a choice of {chosen} among {len(experts)} experts")
    return Mixture(norm=norm, router_norm=norm, router=router, experts=experts, chosen=chosen)


def stacked_experts(gate_up: str, down: str, count: int, hidden: int, size: int) -> list[Mlp]:
    """From two tensors that each hold every expert. An expert's gate comes before its up."""
    ups, downs = Weight.of(gate_up, count, 2 * size, hidden), Weight.of(down, count, hidden, size)
    return [Mlp(Linear(ups[i][:size]), Linear(ups[i][size:]), Linear(downs[i])) for i in range(count)]
