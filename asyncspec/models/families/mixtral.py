"""Mixtral: experts in every layer."""

from asyncspec.models.architecture import Linear, Mixture, Mlp, Norm
from asyncspec.models.families.decoder import Count, Decoder, Positions, Window, route
from asyncspec.models.rope import Positive


class Mixtral(Decoder, kw_only=True):
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Positions = 131072
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 1e6
    sliding_window: Window = None
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2

    def window(self, index: int) -> int | None:
        return self.sliding_window

    def mlp(self, module: str, size: int) -> Mlp:
        gate, up = (Linear.of(f"{module}.{part}", size, self.hidden_size) for part in ("w1", "w3"))
        return Mlp(gate, up, Linear.of(f"{module}.w2", self.hidden_size, size))

    def mixture(self, index: int, name: str, norm: Norm) -> Mixture:
        module, count = f"{name}.block_sparse_moe", self.num_local_experts
        experts = [self.mlp(f"{module}.experts.{i}", self.intermediate_size) for i in range(count)]
        return route(Linear.of(f"{module}.gate", count, self.hidden_size), experts, self.num_experts_per_tok, norm)
