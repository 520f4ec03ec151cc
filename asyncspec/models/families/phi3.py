"""Phi-3 and Phi-4: fused projections, a rotation of part of each head, and LongRoPE."""

from typing import Any, Literal

from msgspec.structs import replace

from asyncspec.models.architecture import Linear, Mlp, SelfAttention
from asyncspec.models.families.decoder import Decoder, Positions, Window
from asyncspec.models.rope import Positive, RopeSettings


class Phi3(Decoder, kw_only=True):
    copied_class = "modeling_phi3.Phi3ForCausalLM"
    rotates_part = True

    max_position_embeddings: Positions = 4096
    original_max_position_embeddings: int | None = 4096
    rms_norm_eps: Positive = 1e-5
    sliding_window: Window = None
    full_attn_mod: Literal[1] = 1  # Phi-4-mini states these two, at the values that do nothing
    interpolate_factor: Literal[1] = 1

    def attention(self, index: int, name: str) -> SelfAttention:
        plain = super().attention(index, name)
        outputs = (plain.heads + 2 * plain.kv_heads) * plain.head_dim
        return replace(plain, qkv=[Linear.of(f"{name}.self_attn.qkv_proj", outputs, self.hidden_size)])

    def mlp(self, module: str, size: int) -> Mlp:
        fused = Linear.of(f"{module}.gate_up_proj", 2 * size, self.hidden_size)
        return replace(super().mlp(module, size), gate=fused[:size], up=fused[size:])

    def window(self, index: int) -> int | None:
        return self.sliding_window

    def read_rope(self, given: dict[str, Any]) -> RopeSettings:
        settings = super().read_rope(given)
        early_name = settings.rope_type in ("su", "yarn") and settings.long_factor
        return replace(settings, rope_type="longrope") if early_name else settings
