"""What the settings decide for a request: the sampling fields that it leaves out, and what holds for them all."""

import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from asyncspec.engine.options import convert_option
from asyncspec.models.checkpoint import Checkpoint, read_json
from asyncspec.types.config import EngineConfig
from asyncspec.types.constraint import ONE_LINE
from asyncspec.types.errors import RequestError, StartupError
from asyncspec.types.request import Request, SamplingParams

_FILE = "generation_config.json"
_KEYS: dict[str, type] = {
    "temperature": float,
    "top_k": int,
    "top_p": float,
    "min_p": float,
    "repetition_penalty": float,
    "presence_penalty": float,
    "frequency_penalty": float,
    "skip_special_tokens": bool,
    "max_new_tokens": int,
    "do_sample": bool,
}


class SamplingDefaults(Struct, frozen=True):
    fields: dict[str, Any] = {}  # by their names in SamplingParams
    capped: bool = False  # a client cannot ask for more than their max_tokens

    def complete(self, max_tokens: int | None, **given: Any) -> SamplingParams:
        """`given` holds the other fields that a client has set."""
        default, least = self.fields.get("max_tokens"), given.get("min_tokens", 0)
        if default and self.capped:
            if least > default:
                raise RequestError(f"min_tokens must not exceed this server's limit of {default}.", "min_tokens")
            max_tokens = default if max_tokens is None else min(max_tokens, default)
        elif default and max_tokens is None:
            max_tokens = max(default, least)
        given["max_tokens"] = max_tokens
        return SamplingParams(**self.fields | given)


def as_configured(request: Request, config: EngineConfig) -> Request:
    """Raises RequestError."""
    params, constraint = request.params, request.params.structured_outputs
    for name in "logprobs", "prompt_logprobs":
        if (count := getattr(params, name) or 0) > config.max_logprobs:
            message = f"{name} must be between 0 and {config.max_logprobs}, not {count}; see --max-logprobs."
            raise RequestError(message, name)
    if constraint and constraint.whitespace_pattern is None and config.guided_decoding_disable_any_whitespace:
        constraint = replace(constraint, whitespace_pattern=ONE_LINE)
    if constraint and config.guided_decoding_disable_additional_properties:
        constraint = replace(constraint, disable_additional_properties=True)
    return replace(
        request,
        params=replace(params, structured_outputs=constraint),
        priority=request.priority if config.scheduling_policy == "priority" else 0,
        cache_salt=request.cache_salt if config.enable_prefix_caching else secrets.token_hex(),
    )


def load_defaults(config: EngineConfig, checkpoint: Checkpoint) -> SamplingDefaults:
    """Raises StartupError, so call it before starting an engine."""
    source, overrides = config.generation_config, config.override_generation_config or {}
    for key in overrides:
        if key not in _KEYS:
            raise StartupError(f"override_generation_config takes {', '.join(_KEYS)}, and not {key}.")
    kept = {key: value for key, value in _read(source, checkpoint).items() if key in _KEYS and key not in overrides}
    owner = checkpoint.name if source == "auto" else source
    fields = _checked(kept, f"{_FILE} of {owner}") | _checked(overrides, "override_generation_config")
    if not fields.pop("do_sample", True) and overrides.get("temperature") is None:
        fields["temperature"] = 0.0
    # A length from the model's makers is advice. One from whoever runs the server is a limit.
    return SamplingDefaults(fields, capped=source != "auto" or "max_new_tokens" in overrides)


def _read(source: str, checkpoint: Checkpoint) -> dict[str, Any]:
    if source == "vllm":
        return {}
    if source == "auto":
        return checkpoint.read_json(_FILE)
    path = Path(source).expanduser() / _FILE
    if not source or not path.is_file():
        raise StartupError(f"generation_config must be auto, vllm or a folder with a {_FILE}, not {source!r}.")
    return read_json(path, source)


def _checked(values: Mapping[str, Any], place: str) -> dict[str, Any]:
    try:
        fields = {key: convert_option(key, value, _KEYS[key]) for key, value in values.items() if value is not None}
        if fields.get("top_k") == -1:
            fields["top_k"] = 0  # both are off
        if "max_new_tokens" in fields:
            fields["max_tokens"] = length = fields.pop("max_new_tokens")
            if length < 1:
                raise StartupError(f"max_new_tokens must be at least 1, not {length}.")
        SamplingParams(**{name: value for name, value in fields.items() if name != "do_sample"})  # checks the ranges
    except (StartupError, RequestError) as error:
        raise StartupError(f"In {place}, {error}") from None
    return fields
