"""Qwen3-Next: Qwen3.5's mixtures with fused projections, and with dense layers on request."""

from asyncspec.models.architecture import Linear, Mixture, Norm
from asyncspec.models.families.decoder import Count, Size
from asyncspec.models.families.qwen3_5_moe import Qwen3_5Moe


class Qwen3Next(Qwen3_5Moe, kw_only=True):
    vocab_size: Size = 151936
    intermediate_size: Size = 5632
    num_hidden_layers: Count = 48
    num_experts: Count = 512
    num_experts_per_tok: Count = 10
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    def delta_inputs(self, module: str, keys: int, values: int) -> list[Linear]:
        """Each key head's rows lie together with those of its value heads."""
        heads, value_heads = self.linear_num_key_heads, self.linear_num_value_heads
        wide = Linear.of(f"{module}.in_proj_qkvz", 2 * (keys + values), self.hidden_size)
        narrow = Linear.of(f"{module}.in_proj_ba", 2 * value_heads, self.hidden_size)
        parts = wide.by_head(*(size // heads for size in (keys, keys, values, values)))
        return parts + narrow.by_head(value_heads // heads, value_heads // heads)

    def mixture(self, index: int, name: str, norm: Norm) -> Mixture | None:
        dense = index in (self.mlp_only_layers or ()) or (index + 1) % self.decoder_sparse_step
        return None if dense else super().mixture(index, name, norm)
