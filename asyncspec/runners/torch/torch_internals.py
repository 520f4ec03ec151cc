"""Every use of torch that has no public interface. pyproject.toml caps torch's version for this module's sake."""

import platform

import torch
from torch import Tensor


def abort_process_groups() -> None:
    """Ends NCCL's collectives at once. The public `destroy_process_group` would wait for a rank that has died."""
    torch.distributed.distributed_c10d._abort_process_group()


def can_pack_weights(dtype: torch.dtype) -> bool:
    """Whether `pack_weight` and `packed_linear` work on this CPU."""
    if platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def pack_weight(weight: Tensor, rows: int) -> Tensor:
    """A linear layer's weight in oneDNN's layout for `rows` inputs. torch offers this only through its compiler."""
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), rows)
    return packed


def packed_linear(packed: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, packed, bias, "none", [], "")
    return outputs
