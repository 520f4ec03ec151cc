"""Gemma 3: its norms multiply by one plus their weights."""

from typing import Any

from msgspec.structs import replace

from asyncspec.models.architecture import Norm, SelfAttention
from asyncspec.models.families.decoder import Count, Size
from asyncspec.models.families.gemma import Gemma
from asyncspec.models.rope import Positive


class Gemma3(Gemma, kw_only=True):
    vocab_size: Size = 262208
    num_hidden_layers: Count = 26
    query_pre_attn_scalar: Positive = 256
    sliding_window_pattern: Count = 6
    rope_theta: Positive = 1e6
    rope_local_base_freq: Positive = 1e4

    def attention(self, index: int, name: str) -> SelfAttention:
        return replace(super().attention(index, name), scale=self.query_pre_attn_scalar**-0.5)

    def norm(self, module: str, size: int | None = None) -> Norm:
        return replace(super().norm(module, size), offset=1.0)

    def period(self) -> int:
        return self.sliding_window_pattern

    def rope_of(self, layer_type: str) -> dict[str, Any]:
        theta = self.rope_theta if layer_type == "full_attention" else self.rope_local_base_freq
        return {"rope_theta": theta} | super().rope_of(layer_type)
