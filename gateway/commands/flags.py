"""The flags of `asyncspec serve`. A setting's field gives its flag's name, type and default; this adds the help."""

import argparse
from typing import Any, Literal, get_args, get_origin

from msgspec import NODEFAULT
from msgspec.structs import fields

from asyncspec.engine.options import NOT_NEEDED
from asyncspec.types.config import CPU_ROWS, CPU_SEQUENCES, EngineConfig
from gateway.settings import GatewayConfig

HELP = {
    "model": {
        "model": "another way to give MODEL",
        "revision": "a branch, tag or commit on the hub",
        "tokenizer": "take the tokenizer and the chat template from this model or folder",
        "trust_remote_code": "run the Python code that comes with the model",
        "generation_config": "whose sampling defaults to use: vllm, auto for the model's, or a folder's",
        "override_generation_config": "a JSON object of sampling defaults, on top of those",
        "chat_template": "a Jinja file or text, in place of the model's own",
        "default_chat_template_kwargs": "the template's variables as JSON, for requests that do not set them",
        "tool_call_parser": "the format of tool calls, by vLLM's name (default: from the template)",
        "reasoning_parser": "return reasoning apart, and guide what follows: auto, none, think or vLLM's name",
        "guided_decoding_backend": "the guide for requests that name none",
    },
    "speculation": {
        "speculation": "auto drafts as much as pays; fixed always drafts the most allowed",
        "speculative_model": 'a draft model; "[ngram]" means none, since prompt lookup is always on',
        "num_speculative_tokens": "the most guesses for one sequence in one step",
        "ngram_prompt_lookup_min": "the shortest match that prompt lookup follows",
        "ngram_prompt_lookup_max": "the longest match that it looks for",
        "speculative_config": "these options as vLLM's JSON object",
    },
    "hardware": {
        "runner": "auto takes the native CPU kernels where they fit, and torch elsewhere",
        "device": "auto takes a GPU if there is one",
        "quantization": "of the native runner; weights that are already quantized stay as they are, unless it is none",
        "dtype": "of the torch runner",
        "threads": "for the model's arithmetic (default: one a core)",
        "gpu_memory_utilization": "the share of GPU memory for weights and cache",
        "enforce_eager": "do not use CUDA graphs",
        "tensor_parallel_size": "shard the model over this many GPUs, or CPU processes, on the torch runner",
    },
    "capacity": {
        "max_model_len": "tokens of prompt and reply together (default: the model's own, or what the cache holds)",
        "max_num_seqs": f"sequences that run at once; a large GPU takes more (default: {CPU_SEQUENCES})",
        "max_num_batched_tokens": f"tokens in one step; a large GPU takes more (default: {CPU_ROWS})",
        "max_waiting_requests": "requests that may queue before the next gets 429",
        "kv_cache_tokens": "the size of the cache (default: from the memory available)",
        "scheduling_policy": "with priority, requests with a lower priority field go first",
        "hung_step_seconds": "after which a step stops the engine (default: 60, and four times the longest forecast)",
    },
    "server": {
        "host": "the address to listen on",
        "port": "0 takes any free one",
        "served_model_names": "what clients call the model (default: MODEL)",
        "api_key": "require this bearer token (default: $ASYNCSPEC_API_KEY, or $VLLM_API_KEY)",
        "allowed_origins": 'web origins that may call the server, besides its own; "*" allows all',
        "allowed_hosts": 'Host headers to accept, besides the loopback names; "*" allows all',
    },
    "replicas": {
        "replicas": "run this many engines on Ray Serve, which share the cores unless --threads is given",
        "ray_address": "the Ray cluster to run them on (default: start a local one)",
    },
    "limits": {
        "max_body_bytes": "of a request body or a WebSocket message",
        "max_buffered_bytes": "of all requests in progress together (default: 64 MiB, or 16 of the largest)",
        "max_connections": "that are open at once",
        "max_json_depth": "of nesting in a request",
        "max_choices": "in one request: prompts times n",
        "max_lanes": "on one WebSocket",
        "keep_alive_seconds": "of silence in an event stream before a comment is sent",
        "stall_seconds": "that a client may take to send its request, or go without reading",
        "max_request_seconds": "after which a request ends with an error (default: no limit)",
        "drain_seconds": "that requests get to finish after SIGTERM",
    },
}
_ALIASES = {
    "quantization": ["-q"],
    "served_model_names": ["--served-model-name"],
    "speculative_config": ["-sc"],
    "tensor_parallel_size": ["-tp"],
}
_METAVARS = {int: "N", float: "X"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Values stay text: asyncspec.engine.options checks them, as it does the LLM class's keyword arguments."""
    settings = {field.name: (field.type, field.default) for field in (*fields(EngineConfig), *fields(GatewayConfig))}
    as_json = ("speculative_config", "override_generation_config", "default_chat_template_kwargs")
    settings |= dict.fromkeys(as_json, (str, None))
    for title, helps in HELP.items():
        group = parser.add_argument_group(title)
        for name, text in helps.items():
            kind, default = settings[name]
            if default not in (None, NODEFAULT) and kind is not bool:
                text += f" (default: {default})"
            # --api-key reads every word that follows, so that a second key is refused and not taken for the model.
            options = {"nargs": "+", "metavar": "KEY"} if name == "api_key" else _argparse_options(kind)
            group.add_argument(*_ALIASES.get(name, []), flag(name), dest=name, help=text, **options)
    for name, kind in NOT_NEEDED.items():
        parser.add_argument(flag(name), help=argparse.SUPPRESS, **_argparse_options(kind))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _argparse_options(kind: Any) -> dict[str, Any]:
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(kind) is list:
        return {"action": "extend", "nargs": "+", "metavar": "NAME"}
    if get_origin(kind) is Literal:
        return {"metavar": "|".join(get_args(kind))}
    if get_args(kind):  # an optional value
        return _argparse_options(get_args(kind)[0])
    return {"metavar": _METAVARS.get(kind, "TEXT")}
