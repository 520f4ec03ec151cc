"""Loads a transformers decoder, and refuses by name what paged attention cannot serve."""

import logging
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from asyncspec.checkpoint import Checkpoint
from asyncspec.config import EngineConfig
from asyncspec.errors import StartupError
from asyncspec.runners.torch.attention import IMPLEMENTATION

logger = logging.getLogger(__name__)

_SERVED_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


class UnsupportedError(Exception):
    """Its message completes "The torch runner cannot serve NAME: "."""


def load_model(checkpoint: Checkpoint, config: EngineConfig, device: torch.device) -> tuple[Any, int]:
    """The model, and the number of positions over which it is served exactly."""
    local = Path(checkpoint.name).expanduser().is_dir()
    source = str(checkpoint.folder) if local else checkpoint.name
    options: dict[str, Any] = {"revision": checkpoint.revision, "trust_remote_code": config.trust_remote_code}
    architecture = AutoConfig.from_pretrained(source, **options)
    _check_architecture(architecture)
    max_positions = _settle_context(architecture.get_text_config(), config.max_model_len)
    _settle_quantization(architecture, device)

    model, report = AutoModelForCausalLM.from_pretrained(
        source,
        config=architecture,
        dtype=_dtype(architecture, config, device),
        device_map=device if device.type == "cuda" else None,
        attn_implementation=IMPLEMENTATION,
        output_loading_info=True,
        **options,
    )
    if report["missing_keys"]:  # transformers would fill them with random numbers
        raise StartupError(f"{checkpoint.name} lacks the weight {min(report['missing_keys'])}.")
    return model.eval().requires_grad_(False), max_positions


def _check_architecture(architecture: Any) -> None:
    if architecture.is_encoder_decoder:
        raise UnsupportedError("it is an encoder-decoder model")
    text = architecture.get_text_config()
    others = sorted(set(getattr(text, "layer_types", None) or ()) - _SERVED_LAYERS)
    if {"linear_attention", "hybrid", "hybrid_sliding", "conv"}.intersection(others) or hasattr(text, "state_size"):
        raise UnsupportedError("it has state-space, recurrent or convolution layers, whose state does not fit in pages")
    if others:
        raise UnsupportedError(f"it has {others[0]} layers")


def _settle_context(text: Any, wanted: int | None) -> int:
    limit: int = getattr(text, "max_position_embeddings", None) or 2048
    if "chunked_attention" in (getattr(text, "layer_types", None) or ()):
        limit = min(limit, text.attention_chunk_size)  # within its first chunk it is plain attention

    # transformers switches LongRoPE's factors by the longest sequence in the batch. One request would then change
    # another's answer, so one set is chosen here for good.
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        short_limit: int = rope["original_max_position_embeddings"]
        if wanted is None or wanted <= short_limit:
            return min(limit, short_limit)
        rope.update({name.replace("long_", "short_"): rope[name] for name in rope if name.startswith("long_")})
    return limit


def _settle_quantization(architecture: Any, device: torch.device) -> None:
    """Left alone, transformers widens compressed-tensors weights during the first forward pass, and says nothing."""
    settings = getattr(architecture, "quantization_config", None) or {}
    if settings.get("quant_method") != "compressed-tensors":
        return
    schemes = [group.get("weights") or {} for group in settings.get("config_groups", {}).values()]
    row_scaled_fp8 = all(
        (scheme.get("type"), scheme.get("num_bits")) == ("float", 8) and scheme.get("strategy") in ("channel", "tensor")
        for scheme in schemes
    )
    keep = row_scaled_fp8 and has_fp8_kernels(device)
    settings.update(use_optimized_inference=keep, dequantize=not keep)
    if not keep:
        logger.warning(
            "The quantized weights are widened to full size in memory. Only FP8 with a scale for each channel or "
            "tensor stays 8-bit, and only on a GPU of compute capability 8.9 or later."
        )


def has_fp8_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def _dtype(architecture: Any, config: EngineConfig, device: torch.device) -> Any:
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    if device.type == "cpu":
        return torch.float32
    if architecture.dtype == torch.float16 or not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float16
    return torch.bfloat16
