"""The flags of `asyncspec serve`. A setting's field gives its flag's name, type and default; this adds the help."""

import argparse
from typing import Any, Literal, get_args, get_origin

from msgspec import NODEFAULT
from msgspec.structs import fields

from asyncspec.engine.options import FOLDED
from asyncspec.engine.vllm_options import IGNORED_LISTS, IGNORED_SWITCHES, IGNORED_VALUES, LIMITED, OBJECTS, RENAMED
from asyncspec.types.config import CPU_ROWS, CPU_SEQUENCES, EngineConfig
from gateway.settings import QUIET_SWITCHES, GatewayConfig

HELP = {
    "model": {
        "model": "another way to give MODEL",
        "revision": "a branch, tag or commit on the hub",
        "tokenizer": "take the tokenizer and the chat template from this model or folder",
        "tokenizer_revision": "a branch, tag or commit of the tokenizer",
        "download_dir": "where the hub's files are kept (default: $HF_HUB_CACHE)",
        "hf_token": "for a private or gated model (default: $HF_TOKEN, or the stored one)",
        "hf_overrides": "a JSON object of fields that replace those of config.json",
        "trust_remote_code": "run the Python code that comes with the model",
        "generation_config": "whose sampling defaults to use: vllm, auto for the model's, or a folder's",
        "override_generation_config": "a JSON object of sampling defaults, on top of those",
        "chat_template": "a Jinja file or text, in place of the model's own",
        "default_chat_template_kwargs": "the template's variables as JSON, for requests that do not set them",
        "tool_call_parser": "the format of tool calls, by vLLM's name (default: from the template)",
        "reasoning_parser": "return reasoning apart, and guide what follows: auto, none, think or vLLM's name",
        "guided_decoding_backend": "the guide for requests that name none",
        "guided_decoding_disable_any_whitespace": "JSON on one line, for requests with no whitespace pattern",
        "guided_decoding_disable_additional_properties": "close more objects to undeclared keys, in every request",
        "structured_outputs_config": "these options as vLLM's JSON object",
    },
    "replies": {
        "seed": "decides the seeds of requests that have none",
        "max_logprobs": "the most alternatives that a request may ask for at one position",
        "return_tokens_as_token_ids": "in logprobs, name tokens token_id:N, unless a request says otherwise",
        "enable_force_include_usage": "put the usage on every chunk of a completion's stream",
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
        "kv_cache_memory_bytes": "the most memory that the cache may take",
        "enable_prefix_caching": "requests reuse the pages and suffixes of earlier ones (default: on)",
        "scheduling_policy": "with priority, requests with a lower priority field go first",
        "hung_step_seconds": "after which a step stops the engine (default: 60, and four times the longest forecast)",
    },
    "server": {
        "host": "the address to listen on",
        "port": "0 takes any free one",
        "served_model_names": "what clients call the model (default: MODEL)",
        "api_key": "require this key, or one of these (default: $ASYNCSPEC_API_KEY, or $VLLM_API_KEY)",
        "allowed_origins": 'web origins that may call the server, besides its own; "*" allows all',
        "allowed_hosts": 'Host headers to accept, besides the loopback names; "*" allows all',
        "allowed_methods": "that other origins may use (default: all)",
        "allowed_headers": "that other origins may send (default: all)",
        "allow_credentials": "other origins may send cookies",
        "root_path": "the path under which a proxy shows the server",
        "disable_fastapi_docs": "do not serve /openapi.json",
        "log_level": "above info, requests get no line",
    },
    "TLS": {
        "ssl_certfile": "serve HTTPS with this certificate chain, in PEM",
        "ssl_keyfile": "its key (default: in the same file)",
        "ssl_ca_certs": "the authorities of clients' certificates",
        "ssl_cert_reqs": "a client's certificate is 0: not asked for, 1: optional, 2: required",
        "ssl_ciphers": "for TLS 1.2, in OpenSSL's notation",
        "enable_ssl_refresh": "read these files again when they change",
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
    "api_server_count": "-asc",
    "attention_config": "-ac",
    "compilation_config": "-cc",
    "data_parallel_address": "-dpa",
    "data_parallel_backend": "-dpb",
    "data_parallel_external_lb": "-dpe",
    "data_parallel_hybrid_lb": "-dph",
    "data_parallel_multi_port_external_lb": "-dpm",
    "data_parallel_rank": "-dpn",
    "data_parallel_rpc_port": "-dpp",
    "data_parallel_size": "-dp",
    "data_parallel_size_local": "-dpl",
    "data_parallel_start_rank": "-dpr",
    "decode_context_parallel_size": "-dcp",
    "diffusion_config": "-dc",
    "enable_expert_parallel": "-ep",
    "nnodes": "-n",
    "node_rank": "-r",
    "optimization_level": "-O",
    "pipeline_parallel_size": "-pp",
    "prefill_context_parallel_size": "-pcp",
    "quantization": "-q",
    "served_model_names": "--served-model-name",
    "speculative_config": "-sc",
    "tensor_parallel_size": "-tp",
}
_METAVARS = {int: "N", float: "X"}
_SETTINGS = {field.name: field for field in (*fields(EngineConfig), *fields(GatewayConfig))}
# The type of every flag, as far as it decides how many words the flag takes.
_KINDS: dict[str, Any] = {
    **dict.fromkeys([*IGNORED_VALUES, *OBJECTS, *FOLDED, "uvicorn_log_level"], str),
    **{name: str for name in RENAMED if name != "served_model_name"},
    **dict.fromkeys([*IGNORED_SWITCHES, *QUIET_SWITCHES], bool),
    **dict.fromkeys(IGNORED_LISTS, list[str]),
    **{name: type(values[0]) if values else list[str] for name, (values, _) in LIMITED.items()},
    **{name: field.type for name, field in _SETTINGS.items()},
    "api_key": list[str],
}
SWITCHES = {name for name, kind in _KINDS.items() if kind is bool}
SINGLE_VALUED = {name for name, kind in _KINDS.items() if kind not in (bool, list[str])}
# These count as not given if they are "" or None, as a compose file may leave them. A key or TLS must not vanish so.
_OPTIONAL = {name for name in SINGLE_VALUED if name not in _SETTINGS or _SETTINGS[name].default in (None, "")}
MAY_BE_BLANK = (_OPTIONAL | {"quantization"}) - {"ssl_certfile", "ray_address"}
NAME_OF_ALIAS = {alias: name for name, alias in _ALIASES.items()}


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Values stay text: asyncspec.engine.options checks them, as it does the LLM class's keyword arguments."""
    groups = {title: parser.add_argument_group(title) for title in HELP}
    shown = {name: (groups[title], text) for title, helps in HELP.items() for name, text in helps.items()}
    for name in shown | _KINDS:
        group, text = shown.get(name, (parser, argparse.SUPPRESS))
        if name in _SETTINGS and name not in SWITCHES and _SETTINGS[name].default not in (None, NODEFAULT, ""):
            text += f" (default: {_SETTINGS[name].default})"
        options = _argparse_options(_KINDS[name])
        if name == "hf_token":
            options |= {"nargs": "?", "const": "true"}
        group.add_argument(*_ALIASES.get(name, "").split(), flag(name), dest=name, help=text, **options)


def flag(name: str) -> str:
    head, dot, keys = name.partition(".")
    return ("" if head.startswith(("-", "_")) else "--") + head.replace("_", "-") + dot + keys


def _argparse_options(kind: Any) -> dict[str, Any]:
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(kind) is list:
        return {"action": "extend", "nargs": "+", "metavar": "TEXT"}
    if get_origin(kind) is Literal:
        return {"metavar": "|".join(get_args(kind))}
    if get_origin(kind) is dict:
        return {"metavar": "JSON"}
    if get_args(kind):  # an optional value
        return _argparse_options(get_args(kind)[0])
    return {"metavar": _METAVARS.get(kind, "TEXT")}
