"""Qwen3's mixtures: experts, with dense layers among them."""

from msgspec.structs import replace

from asyncspec.models.architecture import Mixture, Norm
from asyncspec.models.families.decoder import Count, Size
from asyncspec.models.families.qwen3 import Qwen3


class Qwen3Moe(Qwen3, kw_only=True):
    num_key_value_heads: Count | None = 4
    head_dim: Size | None = None
    num_experts: Count = 128
    num_local_experts: Count | None = None  # another name for it
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    def window(self, index: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def mixture(self, index: int, name: str, norm: Norm) -> Mixture | None:
        if index in (self.mlp_only_layers or ()) or (index + 1) % self.decoder_sparse_step:
            return None
        count = self.num_local_experts or self.num_experts
        mixture = self.experts(name, norm, count, self.num_experts_per_tok, self.moe_intermediate_size)
        return replace(mixture, renormalized=self.norm_topk_prob)
