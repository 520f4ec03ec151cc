"""Decides from a checkpoint's config who reads its quantized weights, and whether they can stay packed."""

import logging
import re
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from asyncspec.models.checkpoint import Checkpoint
from asyncspec.models.quantized.methods import converter
from asyncspec.runners.torch import transformers_internals
from asyncspec.runners.torch.weights import int4
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import UnsupportedError

logger = logging.getLogger(__name__)

WIDENED = "Quantized weights are widened to full size in memory, because %s."
_HUB_KERNELS = ("fp8", "mxfp4")  # transformers keeps these packed with kernels from the hub, or widens them unaided


class Route(NamedTuple):
    fp8: bool  # compressed-tensors that transformers keeps 8-bit
    ours: bool  # read by our readers
    packs: bool  # and then kept in four bits, where the shapes allow


def check_packages(checkpoint: Checkpoint, hf_config: Any, config: EngineConfig) -> None:
    """Raises an ImportError that names a package without which the weights cannot be loaded."""
    settings = _settings(hf_config)
    if settings and settings.get("quant_method") not in _HUB_KERNELS and not _can_read(checkpoint, config):
        transformers_internals.check_packages(settings)


def choose_route(
    checkpoint: Checkpoint, hf_config: Any, config: EngineConfig, device: torch.device, ranks: int
) -> Route:
    """Changes `hf_config` to suit, and warns of what will be widened."""
    settings, readable = _settings(hf_config), _can_read(checkpoint, config)
    fp8 = _configure(settings, device, readable)
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(hf_config), None)
    if "config_groups" in settings and model_class and not isinstance(hf_config, model_class.config_class):
        _name_the_text_half(settings)
    ours = readable and not fp8
    return Route(fp8, ours, ours and _packs_int4(settings, config, device, ranks))


def _can_read(checkpoint: Checkpoint, config: EngineConfig) -> bool:
    """Whether our readers take it, as far as the config tells."""
    try:
        converter(checkpoint.quantization)
    except UnsupportedError:
        return False
    # transformers finds a model's own code by the weights' path.
    if config.trust_remote_code and "auto_map" in checkpoint.config:
        return False
    method = str((checkpoint.quantization or {}).get("quant_method")).lower()
    if method == "compressed-tensors":  # for Llama 4 its quantizer builds other modules, to match the files
        return not str(checkpoint.config.get("model_type")).startswith("llama4")
    return method in ("awq", "gptq") and not find_spec("gptqmodel")  # whoever installed that wants its kernels


def _settings(hf_config: Any) -> dict[str, Any]:
    """The very settings that transformers will read."""
    found = (getattr(each, "quantization_config", None) for each in (hf_config, hf_config.get_text_config()))
    return next(filter(None, found), {})


def _configure(settings: dict[str, Any], device: torch.device, readable: bool) -> bool:
    """Has transformers widen at load what it could not run packed. Returns whether compressed-tensors stay FP8."""
    method = settings.get("quant_method")
    if method in _HUB_KERNELS and (reason := _why_no_hub_kernels(method, device)):
        logger.warning(WIDENED, reason)
        settings.update(dequantize=True)
    if method != "compressed-tensors":
        return False
    row_scaled_fp8 = all(
        (scheme.get("type"), scheme.get("num_bits")) == ("float", 8) and scheme.get("strategy") in ("channel", "tensor")
        for scheme in _schemes(settings)
    )
    keep = row_scaled_fp8 and has_fp8_kernels(device) and find_spec("compressed_tensors") is not None
    # By default transformers would silently widen them at the first step.
    settings.update(use_optimized_inference=keep, dequantize=not keep, kv_cache_scheme=None)
    if row_scaled_fp8 and not keep:
        reason = "FP8 needs the compressed-tensors package, and a GPU of compute capability 8.9 or later"
        logger.warning(WIDENED, reason)
    elif not keep and not (readable and any(scheme.get("num_bits") == 4 for scheme in _schemes(settings))):
        logger.warning(WIDENED, "there is no kernel for this scheme of compressed-tensors")
    return keep


def _name_the_text_half(settings: dict[str, Any]) -> None:
    """transformers renames the weights of a text half that it loads alone, but not compressed-tensors' lists."""
    for holder, field in [(settings, "ignore"), *((group, "targets") for group in settings["config_groups"].values())]:
        holder[field] = [re.sub(r"model\\?\.language_model", "model", name) for name in holder.get(field) or ()]


def _why_no_hub_kernels(method: str, device: torch.device) -> str | None:
    if device.type != "cuda" or (method == "fp8" and not has_fp8_kernels(device)):
        return "there are no kernels for them on this device"
    try:
        transformers_internals.fetch_kernels(method)
    except Exception as error:  # of the network, the hub's client or the kernels' own code
        return f"their kernels did not load from the hub ({str(error).strip() or type(error).__name__})"
    return None


def _packs_int4(settings: dict[str, Any], config: EngineConfig, device: torch.device, ranks: int) -> bool:
    if "config_groups" in settings and not any(scheme.get("num_bits") == 4 for scheme in _schemes(settings)):
        return False
    conditions = {
        "four bits": settings.get("bits", 4) == 4,
        "a GPU of compute capability 8.0 or later": int4.has_kernel(device),
        "a tensor_parallel_size of 1": ranks == 1,
        "a dtype other than float32": config.dtype != "float32",
        "a quantization other than none": config.quantization != "none",
    }
    if needs := [need for need, met in conditions.items() if not met]:
        logger.warning(WIDENED, f"to stay packed they need {' and '.join(needs)}")
    return not needs


def _schemes(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """Of compressed-tensors' weights."""
    return [group.get("weights") or {} for group in settings.get("config_groups", {}).values()]


def has_fp8_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)
