"""Says how a loaded model holds its weights, by comparing its modules with the checkpoint's files."""

from collections import Counter
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from asyncspec.models.checkpoint import Checkpoint
from asyncspec.models.safetensors import short_name
from asyncspec.runners.torch.transformers_internals import mxfp4_bytes


def describe_weights(model: Any, checkpoint: Checkpoint) -> tuple[str, int]:
    """The summary's precision, and the bytes of the weights."""
    dtype, size = str(model.dtype).removeprefix("torch."), sum(weight.nbytes for weight in model.parameters())
    stored = checkpoint.quantized_tensors()
    packed = {module for module in model.modules() if (stored or checkpoint.quantization) and _is_packed(module)}
    if stored == {} and not packed:
        return dtype, size
    source = _format(checkpoint.quantization, stored or {})
    if not packed:
        return f"{dtype}, widened from {source}", size
    size += sum(mxfp4_bytes(module) + sum(each.nbytes for each in module.buffers(recurse=False)) for module in packed)

    plain = {short_name(name): module for name, module in model.named_modules() if module not in packed}
    owners = {short_name(name).rpartition(".")[0] for name in stored or ()}
    matrices = sum(isinstance(plain.get(owner), nn.Linear | nn.Embedding) for owner in owners)
    # transformers fuses a layer's experts into parameters with three axes, under other names than the files have.
    fused = any(weight.ndim == 3 for name in plain if "experts" in name for weight in plain[name].parameters(False))
    widened = ["experts"] * (fused and any(".experts" in owner for owner in owners))
    widened += [f"{matrices} {'matrix' if matrices == 1 else 'matrices'}"] * (matrices > 0)
    return f"{source}, {dtype}" + (f"; {' and '.join(widened)} widened" if widened else ""), size


def _is_packed(module: nn.Module) -> bool:
    """Whether it has a matrix of integers, of 8-bit floats or of a library's own class. Some keep it in a buffer."""
    own: list[torch.Tensor] = [*module.parameters(recurse=False)]
    own += [buffer for name, buffer in module.named_buffers(recurse=False) if "weight" in name]
    return mxfp4_bytes(module) > 0 or any(
        each.itemsize == 1 or not each.is_floating_point() or type(each) not in (torch.Tensor, nn.Parameter, DTensor)
        for each in own
        if each.ndim > 1
    )


def _format(settings: dict[str, Any] | None, stored: dict[str, str]) -> str:
    if not settings:
        return f"GGUF {Counter(stored.values()).most_common(1)[0][0]}"
    method = str(settings.get("quant_method", "bitsandbytes")).lower()  # its oldest checkpoints name no method
    match method:
        case "awq" | "gptq":
            return f"int{settings.get('bits', 4)} ({method.upper()})"
        case "fp8" | "mxfp4":
            return method.upper()
        case "bitsandbytes":
            return (
                f"{settings.get('bnb_4bit_quant_type', 'fp4') if settings.get('load_in_4bit') else 'int8'} ({method})"
            )
        case "compressed-tensors":
            schemes = filter(None, (group.get("weights") for group in settings.get("config_groups", {}).values()))
            kinds = {f"{'FP' if each.get('type') == 'float' else 'int'}{each.get('num_bits', 8)}" for each in schemes}
            return f"{' + '.join(sorted(kinds))} ({method})" if kinds else method
    return method
