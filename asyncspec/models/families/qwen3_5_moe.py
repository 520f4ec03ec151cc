"""Qwen3.5's mixtures: experts, and beside them a shared one that has a gate."""

from msgspec.structs import replace

from asyncspec.models.architecture import Dense, Layer, Linear, Mixture, Norm
from asyncspec.models.families.decoder import Count, Size
from asyncspec.models.families.qwen3_5 import Qwen3_5


class Qwen3_5Moe(Qwen3_5, kw_only=True):
    hidden_size: Size = 2048
    num_hidden_layers: Count = 40
    num_key_value_heads: Count | None = 2
    num_experts: Count = 256
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    norm_topk_prob: bool = True

    def layer(self, index: int, name: str) -> Layer:
        plain = super().layer(index, name)
        if not plain.mixture:
            return plain
        shared = self.mlp(f"{name}.mlp.shared_expert", self.shared_expert_intermediate_size)
        gate = Linear.of(f"{name}.mlp.shared_expert_gate", 1, self.hidden_size)
        return replace(plain, dense=Dense(plain.mixture.norm, shared, gate=gate))

    def mixture(self, index: int, name: str, norm: Norm) -> Mixture | None:
        mixture = self.experts(name, norm, self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size)
        return replace(mixture, renormalized=self.norm_topk_prob)
