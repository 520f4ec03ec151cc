"""Granite's mixtures: experts in every layer."""

from asyncspec.models.architecture import Linear, Mixture, Norm
from asyncspec.models.families.decoder import Count, route, stacked_experts
from asyncspec.models.families.granite import Granite


class GraniteMoe(Granite, kw_only=True):
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2

    def mixture(self, index: int, name: str, norm: Norm) -> Mixture:
        module, count, hidden = f"{name}.block_sparse_moe", self.num_local_experts, self.hidden_size
        tensors = f"{module}.input_linear.weight", f"{module}.output_linear.weight"
        experts = [self.scaled(expert) for expert in stacked_experts(*tensors, count, hidden, self.intermediate_size)]
        return route(Linear.of(f"{module}.router.layer", count, hidden), experts, self.num_experts_per_tok, norm)
