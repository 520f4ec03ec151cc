"""Loads a transformers decoder, or says why paged attention cannot serve it."""

import copy
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM

from asyncspec.models.checkpoint import Checkpoint
from asyncspec.runners.torch import sharding, transformers_internals
from asyncspec.runners.torch.attention import IMPLEMENTATION, NO_INTERFACE
from asyncspec.runners.torch.weights import quantization, reading
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import StartupError, UnsupportedError, first_line

logger = logging.getLogger(__name__)

_SERVED_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_STATEFUL_LAYERS = {"linear_attention", "hybrid", "hybrid_sliding", "conv"}
_DELTA_FAMILIES = {"qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"}  # whose linear attention is served
_SCALES = ("scales", "weight_scale", "weight_scale_inv")


@contextmanager
def explaining_failure(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # the code of hundreds of architectures raises errors of every kind
        kind = checkpoint.config.get("model_type")
        chain = None if isinstance(error, UnsupportedError) else error
        raise StartupError(f"The torch runner cannot serve {checkpoint.name} ({kind}): {first_line(error)}.") from chain


def fetch_model(checkpoint: Checkpoint, config: EngineConfig, ranks: int) -> Any:
    """Downloads the weights, unless the config rules the model out. Returns transformers' config."""
    options = checkpoint.source_options
    if "gguf_file" in options:
        logger.warning(
            "On the torch runner, the weights of %s are widened to full size in memory. "
            "--runner native keeps them packed, and reads some files that transformers cannot.",
            checkpoint.name,
        )
    corrections = checkpoint.corrections(config)
    hf_config = AutoConfig.from_pretrained(checkpoint.source, trust_remote_code=config.trust_remote_code, **options)
    if checkpoint.overrides and "gguf_file" not in options:  # a GGUF file's are among its corrections
        built = type(hf_config).from_dict(copy.deepcopy(checkpoint.config))
        built.name_or_path, hf_config = hf_config.name_or_path, built
    hf_config.update({name: value for name, value in corrections.items() if hasattr(hf_config, name)})
    if hf_config.get_text_config().model_type in _DELTA_FAMILIES and hf_config.tie_word_embeddings:
        hf_config.get_text_config().tie_word_embeddings = True  # the text half is loaded without the config around it
    _check_architecture(hf_config, ranks)
    quantization.check_packages(checkpoint, hf_config, config)
    checkpoint.fetch_for_transformers()
    return hf_config


def load_model(checkpoint: Checkpoint, config: EngineConfig, device: torch.device, ranks: int) -> tuple[Any, int]:
    """This rank's share of the model, and the number of positions over which it is served exactly."""
    # For .bin weights, transformers would ask a web service to convert them, and download the result as well.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    hf_config = fetch_model(checkpoint, config, ranks)
    max_positions = _configure_context(hf_config.get_text_config(), config.max_model_len)
    fp8, ours, packs = quantization.choose_route(checkpoint, hf_config, config, device, ranks)

    unsharded = nullcontext({"device_map": device if device.type == "cuda" else None})
    with sharding.load_options(hf_config, ranks, device, fp8) if ranks > 1 else unsharded as placement:
        options = placement | {
            "dtype": _dtype(config, torch.bfloat16 if fp8 or packs else hf_config.dtype, device),
            "attn_implementation": IMPLEMENTATION,
            "output_loading_info": True,
            "trust_remote_code": config.trust_remote_code,
        }
        loaded: Any = reading.load(checkpoint, hf_config, options, device if packs else None) if ours else None
        loaded = loaded or AutoModelForCausalLM.from_pretrained(
            checkpoint.source, config=hf_config, **checkpoint.source_options | options
        )
    model, report = loaded
    _check_report(checkpoint, model, report)
    if fp8:
        transformers_internals.keep_weights_compressed(model)
    sharding.unwrap_shards(model)
    return model.eval().requires_grad_(False), max_positions


def _check_architecture(hf_config: Any, ranks: int) -> None:
    """Refuses what the config alone rules out, before any weights are downloaded."""
    if hf_config.is_encoder_decoder:
        raise UnsupportedError("it is an encoder-decoder model")
    kinds = set(getattr(hf_config.get_text_config(), "layer_types", None) or ())
    if hf_config.get_text_config().model_type in _DELTA_FAMILIES:
        kinds.discard("linear_attention")
        _check_hybrid(hf_config.get_text_config(), kinds)
    if stateful := kinds & _STATEFUL_LAYERS:
        raise UnsupportedError(
            f"it has state-space, recurrent or convolution layers ({min(stateful)}), "
            "and of those only the Gated DeltaNet of Qwen3.5 and Qwen3-Next is served"
        )
    if kinds - _SERVED_LAYERS:
        raise UnsupportedError(f"it has {min(kinds - _SERVED_LAYERS)} layers")
    # None for a checkpoint with its own code, which `find_layers` checks after the load.
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(hf_config), None)
    if model_class and not transformers_internals.uses_attention_interface(model_class):
        raise UnsupportedError(NO_INTERFACE)
    if ranks > 1 and not hf_config.get_text_config().base_model_tp_plan:
        raise UnsupportedError("transformers has no plan for sharding it, so tensor_parallel_size must be 1")


def _check_hybrid(text_config: Any, other_layers: set[str]) -> None:
    if not other_layers:
        raise UnsupportedError("it has no attention layer")
    for name, computed in ("attn_output_gate", [True]), ("output_gate_type", ["silu", "swish"]):
        if (value := getattr(text_config, name, None)) not in [None, *computed]:
            raise UnsupportedError(f"its {name} is {value}, which transformers would ignore")


def _configure_context(text_config: Any, wanted: int | None) -> int:
    """Returns the longest context that we serve exactly, and may change the config's RoPE factors."""
    limit: int = getattr(text_config, "max_position_embeddings", None) or 2048
    if "chunked_attention" in (getattr(text_config, "layer_types", None) or ()):
        limit = min(limit, text_config.attention_chunk_size)  # within its first chunk it is plain attention

    # transformers switches LongRoPE's factors by the longest sequence in the batch. One request would then change
    # another's answer, so we fix one set at load time.
    rope = getattr(text_config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        short_limit: int = rope["original_max_position_embeddings"]
        if wanted is None or wanted <= short_limit:
            return min(limit, short_limit)
        rope.update({name.replace("long_", "short_"): rope[name] for name in rope if name.startswith("long_")})
    if rope.get("rope_type") == "yarn" and rope.get("factor"):  # as in models/rope.py
        return max(limit, min(wanted or 0, int(rope["original_max_position_embeddings"] * rope["factor"])))
    return limit


def _check_report(checkpoint: Checkpoint, model: Any, report: dict[str, Any]) -> None:
    if report["missing_keys"]:  # transformers would fill them with random numbers
        raise StartupError(f"{checkpoint.name} lacks the weight {min(report['missing_keys'])}.")
    modules = dict(model.named_modules())
    for name in sorted(report["unexpected_keys"]):
        owner, _, part = name.rpartition(".")
        if part in _SCALES and owner in modules and checkpoint.quantized_tensors():  # its answers would be wrong
            raise UnsupportedError(f"its quantization is not implemented, so {name} would be ignored")


def _dtype(config: EngineConfig, preferred: torch.dtype | None, device: torch.device) -> Any:
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    if device.type == "cpu":
        return torch.float32
    if preferred == torch.float16 or not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float16
    return torch.bfloat16
