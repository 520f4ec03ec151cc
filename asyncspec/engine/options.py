"""vLLM's option names, as keyword arguments or as flags, turned into settings."""

import difflib
import json
import logging
import os
import re
from collections.abc import Mapping
from typing import Any, Literal, TypeVar, get_args, get_origin

import msgspec

from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import StartupError

logger = logging.getLogger(__name__)

Settings = TypeVar("Settings", bound=msgspec.Struct)

# These tune vLLM's own machinery, or turn on what is always on here. None of them changes an answer.
NOT_NEEDED: dict[str, type] = {
    "block_size": int,
    "disable_log_stats": bool,
    "enable_auto_tool_choice": bool,
    "enable_chunked_prefill": bool,
    "enable_prefix_caching": bool,
    "num_lookahead_slots": int,
    "speculative_disable_by_batch_size": int,
    "speculative_disable_mqa_scorer": bool,
    "speculative_draft_tensor_parallel_size": int,
    "speculative_max_model_len": int,
    "swap_space": float,
    "use_v2_block_manager": bool,
    "worker_use_ray": bool,
}
# The keys of speculative_config, and the older option that each one replaced.
_SPECULATIVE_KEYS = {
    "model": "speculative_model",
    "num_speculative_tokens": "num_speculative_tokens",
    "prompt_lookup_min": "ngram_prompt_lookup_min",
    "prompt_lookup_max": "ngram_prompt_lookup_max",
    "disable_by_batch_size": "speculative_disable_by_batch_size",
    "disable_mqa_scorer": "speculative_disable_mqa_scorer",
    "draft_tensor_parallel_size": "speculative_draft_tensor_parallel_size",
    "max_model_len": "speculative_max_model_len",
}
_STATED_BY_CHECKPOINTS = ["awq", "awq_marlin", "compressed-tensors", "fp8", "gguf", "gptq", "gptq_marlin", "mxfp4"]
# vLLM's spellings of values. Prompt lookup is always on, so asking for it means no draft model.
_SYNONYMS: dict[str, dict[str, str | None]] = {
    "dtype": {"half": "float16", "float": "float32"},
    "guided_decoding_backend": {"guidance": "llguidance"},
    "max_model_len": {"auto": None, "-1": None},
    "quantization": dict.fromkeys(_STATED_BY_CHECKPOINTS, "int8"),
    "speculative_model": {"[ngram]": None, "ngram": None, "suffix": None, "": None},
}
_MULTIPLIERS = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def engine_config(options: Mapping[str, Any]) -> EngineConfig:
    """None means that an option was not given. Raises StartupError, which names the option at fault."""
    given = {name: value for name, value in options.items() if value is not None}
    for name, value in _speculative_options(given.pop("speculative_config", {})).items():
        if str(given.setdefault(name, value)) != str(value):
            raise StartupError(f"{name} is {given[name]}, but speculative_config makes it {value}.")
    if not given.get("enable_prefix_caching", True):
        raise StartupError("The prefix cache cannot be turned off; give requests different cache_salt values instead.")

    if ignored := [name for name in given if name in NOT_NEEDED]:
        logger.warning("Not needed here, and ignored: %s.", ", ".join(ignored))
    return build(EngineConfig, {name: value for name, value in given.items() if name not in ignored})


def build(settings: type[Settings], options: Mapping[str, Any]) -> Settings:
    """Checks each value against its field's type. A number or a truth value may be given as text."""
    types = {field.name: field.type for field in msgspec.structs.fields(settings)}
    for name in options:
        if name not in types:
            raise StartupError(unknown_option(name, list(types)))
    return settings(**{name: convert_option(name, value, types[name]) for name, value in options.items()})


def unknown_option(name: str, known: list[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
    return f"There is no option {name}" + (f"; did you mean {close[0]}?" if close else ".")


def _as_object(name: str, value: object) -> dict[str, Any]:
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except ValueError as error:
            raise StartupError(f"{name} is not JSON: {error}.") from None
    if not isinstance(value, Mapping):
        raise StartupError(f"{name} must be an object.")
    return {str(key): each for key, each in value.items()}


def _speculative_options(config: object) -> dict[str, Any]:
    given = {key: value for key, value in _as_object("speculative_config", config).items() if value is not None}
    method = given.pop("method", None)
    if method is not None:
        convert_option("The method of speculative_config", method, Literal["ngram", "suffix", "draft_model"])
    if method == "draft_model" and "model" not in given:
        raise StartupError("speculative_config needs a model for the method draft_model.")
    for key in given:
        if key not in _SPECULATIVE_KEYS:
            raise StartupError(f"speculative_config has no option {key}.")
    return {_SPECULATIVE_KEYS[key]: value for key, value in given.items()}


def convert_option(name: str, value: Any, kind: Any) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if value is not None and dict[str, Any] in get_args(kind):
        return _as_object(name, value)
    value = _SYNONYMS.get(name, {}).get(str(value), value)
    if int in (kind, *get_args(kind)) and (short := re.fullmatch(r"(\d+)([kKmM])", str(value))):
        value = int(short[1]) * _MULTIPLIERS[short[2]]
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError:
        raise StartupError(f"{name} must be {_describe(kind)}, not {value!r}.") from None


def _describe(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return f"one of {', '.join(get_args(kind))}"
    return _KINDS.get(kind) or _describe(get_args(kind)[0])
