"""Gemma 4: larger heads in the global layers, shared keys and values, an embedding for each layer, and experts."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from asyncspec.models.architecture import Architecture, Layer, LayerEmbedding, LayerInput, Linear, Norm, SelfAttention
from asyncspec.models.families.decoder import Count, Size, route, stacked_experts
from asyncspec.models.families.gemma import Gemma
from asyncspec.models.weight import Weight
from asyncspec.types.errors import UnsupportedError

_ROPES: dict[str, dict[str, Any]] = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class _Overrides(Struct, forbid_unknown_fields=True):
    num_key_value_heads: Count | None = None
    head_dim: Size | None = None


class Gemma4(Gemma, kw_only=True):
    vocab_size: Size = 262144
    num_hidden_layers: Count = 30
    sliding_window: Size = 512
    use_bidirectional_attention: Literal["vision"] | None = None
    attention_k_eq_v: bool = False
    global_head_dim: Size = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[Annotated[str, Meta(pattern="^[0-9]{1,4}$")], _Overrides] | None = None  # replaces those two
    num_kv_shared_layers: Annotated[int, Meta(ge=0)] = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: Annotated[int, Meta(ge=0)] = 262144
    hidden_size_per_layer_input: Annotated[int, Meta(ge=0, le=2**16)] | None = 256
    enable_moe_block: bool = False
    num_experts: Count | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Size | None = None

    def describe(self) -> Architecture:
        unread = [index for index in range(self.num_hidden_layers) if self._shares(index)]
        spare = [f"layers.{index}.self_attn.{part}_" for index in unread for part in "kv"]
        return replace(super().describe(), layer_embedding=self._layer_embedding(), spare=spare)

    def layer(self, index: int, name: str) -> Layer:
        layer = replace(super().layer(index, name), scale=Weight.of(f"{name}.layer_scalar", 1))
        if size := self.hidden_size_per_layer_input:
            gate = Linear.of(f"{name}.per_layer_input_gate", size, self.hidden_size)
            output = Linear.of(f"{name}.per_layer_projection", self.hidden_size, size)
            layer = replace(layer, input=LayerInput(gate, output, self.norm(f"{name}.post_per_layer_input_norm")))
        return self._with_experts(layer, name) if self.enable_moe_block else layer

    def attention(self, index: int, name: str) -> SelfAttention:
        plain = replace(super().attention(index, name), scale=1.0, normalizes_values=True)
        query, key, _ = plain.qkv
        if self._shares(index):
            return replace(plain, qkv=[query], key_norm=None, shares=self._source_of(index))
        return replace(plain, qkv=[query, key, key]) if self.attention_k_eq_v and not self.is_local(index) else plain

    def kv_shape(self, index: int) -> tuple[int, int]:
        own = _Overrides()
        if self.per_layer_config is not None:
            own = next((each for layer, each in self.per_layer_config.items() if int(layer) == index), own)
        elif not self.is_local(index):
            own = _Overrides(self.num_global_key_value_heads if self.attention_k_eq_v else None, self.global_head_dim)
        kv_heads, head_dim = super().kv_shape(index)
        return own.num_key_value_heads or kv_heads, own.head_dim or head_dim

    def mlp_size(self, index: int) -> int:
        return self.intermediate_size * (2 if self.use_double_wide_mlp and self._shares(index) else 1)

    def is_local(self, index: int) -> bool:
        return super().is_local(index) and index < self.num_hidden_layers - 1

    def rope_of(self, layer_type: str) -> dict[str, Any]:
        return super().rope_of(layer_type) or _ROPES[layer_type]

    def _shares(self, index: int) -> bool:
        return index >= self.num_hidden_layers - self.num_kv_shared_layers

    def _source_of(self, index: int) -> int:
        """The last layer of the same type that has its own keys and values."""
        alike = [other for other in range(index) if self.is_local(other) == self.is_local(index)]
        source = max((other for other in alike if not self._shares(other)), default=None)
        if source is None or self.kv_shape(source) != self.kv_shape(index):
            raise UnsupportedError.lacking(f"num_kv_shared_layers that leave layer {index} no keys of its kind")
        return source

    def _layer_embedding(self) -> LayerEmbedding | None:
        """The model divides the sum of the two parts by the root of 2. Here each part's scale does."""
        if not (size := self.hidden_size_per_layer_input):
            return None
        if (tokens := self.vocab_size_per_layer_input) < self.vocab_size:
            raise UnsupportedError.lacking("a vocab_size_per_layer_input below vocab_size")
        width, hidden = size * self.num_hidden_layers, self.hidden_size
        return LayerEmbedding(
            table=replace(Linear.of("embed_tokens_per_layer", tokens, width), scale=(size / 2) ** 0.5),
            projection=replace(Linear.of("per_layer_model_projection", width, hidden), scale=hidden**-0.5),
            norm=replace(self.norm("per_layer_projection_norm", size), scale=0.5**0.5),
        )

    def _with_experts(self, layer: Layer, name: str) -> Layer:
        count, chosen, size, hidden = self.num_experts, self.top_k_experts, self.moe_intermediate_size, self.hidden_size
        if not (count and chosen and size and layer.dense):
            raise UnsupportedError.lacking("enable_moe_block without the sizes of its experts")
        experts = stacked_experts(f"{name}.experts.gate_up_proj", f"{name}.experts.down_proj", count, hidden, size)
        router = Linear.of(f"{name}.router.proj", count, hidden)
        mixture = replace(
            route(router, experts, chosen, self.norm(f"{name}.pre_feedforward_layernorm_2")),
            router_norm=Norm(Weight.of(f"{name}.router.scale", hidden), scale=hidden**-0.5),
            expert_scales=Weight.of(f"{name}.router.per_expert_scale", count),
            post_norm=self.norm(f"{name}.post_feedforward_layernorm_2"),
        )
        dense = replace(layer.dense, post_norm=self.norm(f"{name}.post_feedforward_layernorm_1"))
        return replace(layer, dense=dense, mixture=mixture)
