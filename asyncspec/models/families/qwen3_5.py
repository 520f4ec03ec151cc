"""Qwen3.5 and its successors: most layers are a Gated DeltaNet, and the others gate their attention."""

from typing import Any, Literal

from msgspec.structs import replace

from asyncspec.models.architecture import Architecture, DeltaNet, Linear, Norm, SelfAttention
from asyncspec.models.families.decoder import Count, Decoder, Positions, Size
from asyncspec.models.rope import RopeSettings
from asyncspec.models.weight import Weight
from asyncspec.types.errors import UnsupportedError

# They share the frequencies among three axes of position. Text has the same position on each.
_OF_IMAGES = ("mrope_section", "mrope_interleaved")


class Qwen3_5(Decoder, kw_only=True):
    rotates_part = True

    vocab_size: Size = 248320  # a multimodal config may leave out whatever has its default value
    hidden_size: Size = 4096
    intermediate_size: Size = 12288
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Positions = 32768
    partial_rotary_factor: float | None = 0.25
    hidden_act: Literal["silu", "swish"] = "silu"  # of the convolution too
    attention_bias: bool | None = False
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None
    full_attention_interval: Count = 4  # without layer_types, the last of every so many layers attends
    linear_conv_kernel_dim: Count = 4
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32

    # vLLM heeds these two, and transformers computes as if they had these values.
    attn_output_gate: Literal[True] | None = True
    output_gate_type: Literal["silu", "swish"] | None = None
    # Of the layers that guess further tokens, which are not read.
    mtp_num_hidden_layers: int | None = None
    mtp_use_dedicated_embeddings: bool | None = None

    def describe(self) -> Architecture:
        return replace(super().describe(), spare=["mtp."])

    def mixer(self, index: int, name: str) -> SelfAttention | DeltaNet:
        usual = (index + 1) % self.full_attention_interval != 0
        recurrent = self.has_type(index, self.layer_types, "linear_attention", usual)
        return self.delta_net(name) if recurrent else self.attention(index, name)

    def attention(self, index: int, name: str) -> SelfAttention:
        plain, module = super().attention(index, name), f"{name}.self_attn"
        outputs, (_, keys, values) = 2 * plain.heads * plain.head_dim, plain.qkv
        queries = Linear.of(f"{module}.q_proj", outputs, self.hidden_size, bias=self.attention_bias)
        query_norm, key_norm = (self.norm(f"{module}.{part}_norm", plain.head_dim) for part in "qk")
        return replace(plain.with_gates(queries, keys, values), query_norm=query_norm, key_norm=key_norm)

    def delta_net(self, name: str) -> DeltaNet:
        key_heads, value_heads, module = self.linear_num_key_heads, self.linear_num_value_heads, f"{name}.linear_attn"
        if value_heads % key_heads:
            raise UnsupportedError.lacking(f"{value_heads} value heads over linear_num_key_heads {key_heads}")
        keys, values = key_heads * self.linear_key_head_dim, value_heads * self.linear_value_head_dim
        channels, taps = 2 * keys + values, self.linear_conv_kernel_dim
        return DeltaNet(
            norm=self.norm(f"{name}.input_layernorm"),
            inputs=self.delta_inputs(module, keys, values),
            convolution=Weight(f"{module}.conv1d.weight", (channels, 1, taps), (channels, taps), (taps, 1)),
            rates=Weight.of(f"{module}.A_log", value_heads),
            step_bias=Weight.of(f"{module}.dt_bias", value_heads),
            output_norm=super().norm(f"{module}.norm", self.linear_value_head_dim),  # the only one without the offset
            output=Linear.of(f"{module}.out_proj", self.hidden_size, values),
            key_heads=key_heads,
            value_heads=value_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
        )

    def delta_inputs(self, module: str, keys: int, values: int) -> list[Linear]:
        """`keys` and `values` are the sizes of all their heads together."""
        heads = self.linear_num_value_heads
        sizes = {"qkv": 2 * keys + values, "z": values, "b": heads, "a": heads}
        return [Linear.of(f"{module}.in_proj_{part}", size, self.hidden_size) for part, size in sizes.items()]

    def norm(self, module: str, size: int | None = None) -> Norm:
        return replace(super().norm(module, size), offset=1.0)

    def has_bias(self, part: str) -> bool | None:
        return self.attention_bias and part != "mlp"

    def read_rope(self, given: dict[str, Any]) -> RopeSettings:
        return super().read_rope({name: value for name, value in given.items() if name not in _OF_IMAGES})
