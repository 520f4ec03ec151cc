"""gpt-oss: attention sinks, a window in every other layer, and biased experts with a clamped activation."""

from typing import Any

from msgspec.structs import replace

from asyncspec.models.architecture import Activation, Linear, Mixture, Mlp, Norm, SelfAttention
from asyncspec.models.families.decoder import Count, Decoder, LayerTypes, Positions, Size, Window, route
from asyncspec.models.rope import Positive, RopeSettings
from asyncspec.models.weight import Weight

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(Decoder, kw_only=True):
    num_key_value_heads: Count | None = 8
    head_dim: Size | None = 64
    max_position_embeddings: Positions = 131072
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 150000.0
    attention_bias: bool | None = True
    sliding_window: Window = 128
    layer_types: LayerTypes = None
    num_local_experts: Count = 128
    num_experts_per_tok: Count = 4
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0
    experts_per_token: int | None = None  # the published configs repeat two fields under these names
    initial_context_length: int | None = None

    def attention(self, index: int, name: str) -> SelfAttention:
        sinks = Weight.of(f"{name}.self_attn.sinks", self.num_attention_heads)
        return replace(super().attention(index, name), sinks=sinks)

    def mixture(self, index: int, name: str, norm: Norm) -> Mixture:
        count, hidden, size = self.num_local_experts, self.hidden_size, self.intermediate_size
        ups = self._linears(f"{name}.mlp.experts.gate_up_proj", 2 * size, hidden)
        downs = self._linears(f"{name}.mlp.experts.down_proj", hidden, size)
        experts = [Mlp(up[0::2], up[1::2], down) for up, down in zip(ups, downs, strict=True)]
        return route(Linear.of(f"{name}.mlp.router", count, hidden, bias=True), experts, self.num_experts_per_tok, norm)

    def activation(self) -> Activation:
        return Activation(slope=self.swiglu_alpha, limit=self.swiglu_limit, offset=1.0)

    def has_bias(self, part: str) -> bool | None:
        return self.attention_bias

    def window(self, index: int) -> int | None:
        return self.sliding_window if self.slides(index, self.layer_types, index % 2 == 0) else None

    def read_rope(self, given: dict[str, Any]) -> RopeSettings:
        return super().read_rope(given or _YARN)

    def _linears(self, name: str, outputs: int, inputs: int) -> list[Linear]:
        """One for each expert."""
        count = self.num_local_experts
        weights = replace(Weight.of(name, count, outputs, inputs), swapped=True)
        biases = Weight.of(f"{name}_bias", count, outputs)
        return [Linear(weights[i], biases[i]) for i in range(count)]
