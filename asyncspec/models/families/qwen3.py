"""Qwen3: Qwen2 with a norm on each head's queries and keys, and biases only on request."""

from typing import Literal

from msgspec.structs import replace

from asyncspec.models.architecture import SelfAttention
from asyncspec.models.families.decoder import Size
from asyncspec.models.families.qwen2 import Qwen2


class Qwen3(Qwen2, kw_only=True):
    head_dim: Size | None = 128
    use_qk_norm: Literal[True] = True  # Qwen3-Coder states it

    def has_bias(self, part: str) -> bool | None:
        return self.attention_bias and part != "mlp"

    def attention(self, index: int, name: str) -> SelfAttention:
        plain = super().attention(index, name)
        query_norm, key_norm = (self.norm(f"{name}.self_attn.{part}_norm", plain.head_dim) for part in "qk")
        return replace(plain, query_norm=query_norm, key_norm=key_norm)
