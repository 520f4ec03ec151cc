"""FlashInfer's form of each operator in operators.py. Each is one kernel, and needs only nvcc to compile."""

import torch
from torch import Tensor

from asyncspec.runners.torch.attention import Pages, Write
from asyncspec.runners.torch.flashinfer.attention import library
from asyncspec.runners.torch.operators import Norm, Operators, Rotate
from asyncspec.types.plan import PAGE_SIZE


def _norm(inputs: Tensor, norm: Norm) -> Tensor:
    if norm.one_plus:  # this kernel takes no axis of heads
        output: Tensor = library().gemma_rmsnorm(inputs.flatten(0, -2), norm.weight, norm.epsilon).view(inputs.shape)
    else:
        output = library().rmsnorm(inputs, norm.weight, norm.epsilon)
    return output


def _add_norm(inputs: Tensor, residual: Tensor, norm: Norm) -> Tensor:
    in_place = library().gemma_fused_add_rmsnorm if norm.one_plus else library().fused_add_rmsnorm
    in_place(inputs, residual, norm.weight, norm.epsilon)
    return inputs


def _activation(gate_up: Tensor, name: str) -> Tensor:
    output: Tensor = getattr(library(), f"{name}_and_mul")(gate_up.contiguous())
    return output


def _rope(cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Rotate:
    """The kernel looks angles up by position. Ours has a row for each token, and not for the whole context."""
    table, rows = torch.cat([cos, sin], 1), torch.arange(len(cos), dtype=torch.int32, device=cos.device)

    def rotate(query: Tensor, key: Tensor) -> None:
        library().apply_rope_with_cos_sin_cache_inplace(rows, query, key, query.shape[2], table, is_neox=True)

    return rotate


def _cache_write(slots: Tensor, page_count: int) -> Write:
    """The kernel is told of one sequence that holds every page in order, so that a position in it is a slot."""
    positions = slots.int()
    sequences, last_length = torch.zeros_like(positions), positions.new_full((1,), PAGE_SIZE)
    every_page = torch.arange(page_count, dtype=torch.int32, device=slots.device)
    bounds = torch.arange(0, 2 * page_count, page_count, dtype=torch.int32, device=slots.device)

    def write(key: Tensor, value: Tensor, pages: Pages) -> None:
        cache = pages.keys, pages.values
        library().append_paged_kv_cache(key, value, sequences, positions, cache, every_page, bounds, last_length, "NHD")

    return write


FLASHINFER = Operators(_norm, _add_norm, _activation, _rope, _cache_write)
