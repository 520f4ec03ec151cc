"""What Gemma 3 and 4 share: norms around each part, GELU, and two types of layer, each with its rotary embedding."""

import functools
from typing import Any

from msgspec.structs import replace

from asyncspec.models.architecture import Activation, Architecture, Dense, Layer, Rope, SelfAttention
from asyncspec.models.families.decoder import Count, Decoder, LayerTypes, Positions, Size, activation_named
from asyncspec.models.rope import Positive, RopeSettings
from asyncspec.types.errors import UnsupportedError


class Gemma(Decoder, kw_only=True):
    hidden_size: Size = 2304  # a multimodal config leaves out whatever has its default value
    intermediate_size: Size = 9216
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Positions = 131072
    hidden_activation: str = "gelu_pytorch_tanh"
    tie_word_embeddings: bool | None = True
    attention_bias: bool | None = False
    final_logit_softcapping: Positive | None = None
    sliding_window: Size = 4096
    layer_types: LayerTypes = None
    rope_parameters: dict[str, dict[str, Any] | None] | None = None  # for each type of layer

    def describe(self) -> Architecture:
        plain = super().describe()
        embedding = replace(plain.embedding, scale=self.hidden_size**0.5)
        return replace(plain, embedding=embedding, head=replace(plain.head, cap=self.final_logit_softcapping))

    def layer(self, index: int, name: str) -> Layer:
        dense = Dense(self.norm(f"{name}.pre_feedforward_layernorm"), self.mlp(f"{name}.mlp", self.mlp_size(index)))
        return Layer(self.attention(index, name), dense, post_norm=self.norm(f"{name}.post_feedforward_layernorm"))

    def attention(self, index: int, name: str) -> SelfAttention:
        plain = super().attention(index, name)
        query_norm, key_norm = (self.norm(f"{name}.self_attn.{part}_norm", plain.head_dim) for part in "qk")
        post_norm = self.norm(f"{name}.post_attention_layernorm")
        return replace(plain, query_norm=query_norm, key_norm=key_norm, post_norm=post_norm)

    def mlp_size(self, index: int) -> int:
        return self.intermediate_size

    def activation(self) -> Activation:
        return activation_named(self.hidden_activation, "hidden_activation")

    def has_bias(self, part: str) -> bool | None:
        return self.attention_bias and part != "mlp"

    def period(self) -> int:
        """Where the config lists no layer_types, the last of every so many layers is global."""
        return 6

    def is_local(self, index: int) -> bool:
        return self.slides(index, self.layer_types, (index + 1) % self.period() != 0)

    def window(self, index: int) -> int | None:
        return self.sliding_window if self.is_local(index) else None

    def rope(self, index: int, head_dim: int) -> Rope:
        settings = self.local_rope_settings if self.is_local(index) else self.rope_settings
        return settings.rope(head_dim, self.max_model_len)

    @functools.cached_property
    def rope_settings(self) -> RopeSettings:
        return self.read_rope(self.rope_of("full_attention") | (self.rope_scaling or {}))

    @functools.cached_property
    def local_rope_settings(self) -> RopeSettings:
        return self.read_rope(self.rope_of("sliding_attention"))

    def rope_of(self, layer_type: str) -> dict[str, Any]:
        given = self.rope_parameters or {}
        if unknown := given.keys() - {"full_attention", "sliding_attention"}:
            raise UnsupportedError.lacking(f"rope_parameters for {min(unknown)!r}")
        return given.get(layer_type) or {}
