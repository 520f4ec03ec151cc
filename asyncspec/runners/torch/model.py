"""Loads a transformers decoder, and refuses by name what paged attention cannot serve."""

import logging
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM

from asyncspec.models.checkpoint import Checkpoint
from asyncspec.runners.torch import sharding, transformers_internals
from asyncspec.runners.torch.attention import IMPLEMENTATION
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import StartupError

logger = logging.getLogger(__name__)

_SERVED_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_STATEFUL_LAYERS = {"linear_attention", "hybrid", "hybrid_sliding", "conv"}
NO_INTERFACE = "its code does not use transformers' attention interface"


class UnsupportedError(Exception):
    """Its message completes "The torch runner cannot serve NAME: "."""


def load_model(checkpoint: Checkpoint, config: EngineConfig, device: torch.device, ranks: int) -> tuple[Any, int]:
    """This rank's share of the model, and the number of positions over which it is served exactly."""
    local = Path(checkpoint.name).expanduser().is_dir()
    source = str(checkpoint.folder) if local else checkpoint.name
    options: dict[str, Any] = {"revision": checkpoint.revision, "trust_remote_code": config.trust_remote_code}
    architecture = AutoConfig.from_pretrained(source, **options)
    _check_architecture(architecture, ranks)
    max_positions = _settle_context(architecture.get_text_config(), config.max_model_len)
    fp8 = _settle_quantization(architecture, device)

    whole = nullcontext({"device_map": device if device.type == "cuda" else None})
    with sharding.placement(architecture, ranks, device, fp8) if ranks > 1 else whole as placement:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            source,
            config=architecture,
            dtype=_dtype(config, torch.bfloat16 if fp8 else architecture.dtype, device),
            attn_implementation=IMPLEMENTATION,
            output_loading_info=True,
            **options | placement,
        )
    model, report = loaded
    if report["missing_keys"]:  # transformers would fill them with random numbers
        raise StartupError(f"{checkpoint.name} lacks the weight {min(report['missing_keys'])}.")
    if fp8:
        transformers_internals.keep_weights_compressed(model)
    sharding.localize(model)
    return model.eval().requires_grad_(False), max_positions


def _check_architecture(architecture: Any, ranks: int) -> None:
    """The refusals that need no weights, and so no download."""
    if architecture.is_encoder_decoder:
        raise UnsupportedError("it is an encoder-decoder model")
    kinds = set(getattr(architecture.get_text_config(), "layer_types", None) or ())
    if kinds & _STATEFUL_LAYERS:
        raise UnsupportedError("it has state-space, recurrent or convolution layers, whose state does not fit in pages")
    if kinds - _SERVED_LAYERS:
        raise UnsupportedError(f"it has {min(kinds - _SERVED_LAYERS)} layers")
    code: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(architecture), None)  # None for remote code: find_layers judges it
    if code and not transformers_internals.uses_attention_interface(code):
        raise UnsupportedError(NO_INTERFACE)
    if ranks > 1 and not architecture.get_text_config().base_model_tp_plan:
        raise UnsupportedError("transformers has no plan for sharding it, so tensor_parallel_size must be 1")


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


def _settle_quantization(architecture: Any, device: torch.device) -> bool:
    """Whether FP8 kernels serve. Left alone, transformers widens such weights at the first step, and says nothing."""
    settings = getattr(architecture, "quantization_config", None) or {}
    if settings.get("quant_method") != "compressed-tensors":
        return False
    schemes = [group.get("weights") or {} for group in settings.get("config_groups", {}).values()]
    row_scaled_fp8 = all(
        (scheme.get("type"), scheme.get("num_bits")) == ("float", 8) and scheme.get("strategy") in ("channel", "tensor")
        for scheme in schemes
    )
    keep = row_scaled_fp8 and has_fp8_kernels(device)
    settings.update(use_optimized_inference=keep, dequantize=not keep, kv_cache_scheme=None)
    if not keep:
        logger.warning(
            "The quantized weights are widened to full size in memory. Only FP8 with a scale for each channel or "
            "tensor stays 8-bit, and only on a GPU of compute capability 8.9 or later."
        )
    return keep


def has_fp8_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def _dtype(config: EngineConfig, preferred: torch.dtype | None, device: torch.device) -> Any:
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    if device.type == "cpu":
        return torch.float32
    if preferred == torch.float16 or not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float16
    return torch.bfloat16
