"""What the trials at start share: plain attention, a tolerance, and the comparison of a kernel with plain torch."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

_COMPLAINT = re.compile(r"(error|fatal)\b[^:]{0,20}:|not found|No such file|cannot find|undefined ref|Killed", re.I)
_SHOWN_LINES, _SHOWN_WIDTH = 12, 400

Random = Callable[..., Tensor]  # a shape -> a tensor


def tolerance(dtype: torch.dtype) -> float:
    """The relative error that a trial puts down to rounding."""
    return max(1e-4, 4 * torch.finfo(dtype).eps)


def dense_attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, extra: dict[str, Any]) -> Tensor:
    """The `Attend` of trials: the tokens are one sequence, and there is no cache."""
    dtype = value.dtype
    query, key, value = (part.transpose(0, 1).float() for part in (query, key, value))
    output = scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    return output.transpose(0, 1).to(dtype).contiguous()


def _cause(error: Exception) -> str:
    """A failed build has ninja's whole output in its message, where the compiler's few lines follow long commands."""
    first, *others = str(error).strip().splitlines() or [type(error).__name__]
    shown = [line for line in others if _COMPLAINT.search(line)][:_SHOWN_LINES] or others[-_SHOWN_LINES:]
    return "\n".join(line[:_SHOWN_WIDTH] for line in [first, *shown])


def find_fault(
    found: Callable[[Random], Iterator[Tensor]],
    expected: Callable[[Random], Iterator[Tensor]],
    dtype: torch.dtype,
    device: torch.device,
) -> str | None:
    """Runs both on the same random numbers, and returns what went wrong, if anything did."""

    def seeded() -> Random:
        generator = torch.Generator(device).manual_seed(0)
        return lambda *shape: torch.randn(shape, generator=generator, dtype=dtype, device=device)

    try:
        for ours, plain in zip(found(seeded()), expected(seeded()), strict=True):
            errors, sizes = (each.float().norm(dim=-1) for each in (ours - plain, plain))
            if not (errors <= 0.05 * sizes).all():
                return "differed from plain torch in a trial"
    except ImportError as error:
        return f"is not installed ({error}); it comes with the cuda extra"
    except Exception as error:  # most often there is no nvcc to compile with
        return f"failed its trial ({_cause(error)})"
    return None
