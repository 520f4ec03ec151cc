"""The gateway's settings. The command line imports this, so it imports nothing heavy."""

import json
import os
from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from asyncspec.engine.options import build, engine_config
from asyncspec.runners.host import available_cores
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import StartupError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_POSITIVE = (
    *("max_body_bytes", "max_buffered_bytes", "max_connections", "max_json_depth", "max_choices", "max_lanes"),
    *("keep_alive_seconds", "stall_seconds", "max_request_seconds"),
)
_BODY_BYTES = 4 * 2**20
_BUFFERED_BODIES = 16


class GatewayConfig(Struct, frozen=True, kw_only=True):
    host: str = "127.0.0.1"
    port: int = 8000  # 0: any free one
    served_model_names: list[str] = []  # none, or only "": the model's own name

    replicas: int | None = None  # None: one engine, in this process
    ray_address: str | None = None  # None: a local Ray

    api_key: str | None = None
    allowed_origins: list[str] = []  # besides the server's own; "*": all
    allowed_hosts: list[str] = []  # Host headers, besides the loopback names; "*": all

    chat_template: str | None = None  # a file or Jinja text; None: the model's own
    default_chat_template_kwargs: dict[str, Any] | None = None
    tool_call_parser: str | None = None  # None: from the template
    reasoning_parser: str | None = None

    max_body_bytes: int = _BODY_BYTES  # also of a WebSocket message
    max_buffered_bytes: int | None = None  # of all requests together; None: 64 MiB, or 16 of the largest
    max_connections: int = 4096
    max_json_depth: int = 128
    max_choices: int = 128  # in one request: prompts times n
    max_lanes: int = 16  # on one WebSocket
    keep_alive_seconds: float = 10  # of silence in an event stream, before a comment is sent
    stall_seconds: float = 60  # that a client may take to send its request, or go without reading
    max_request_seconds: float | None = None
    drain_seconds: float = 30  # that requests get to finish after SIGTERM

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise StartupError(f"port must be between 0 and 65535, not {self.port}.")
        if self.api_key is not None and not self.api_key.strip():  # usually an unset shell variable
            raise StartupError("--api-key is empty; leave it out to serve without a key.")
        if self.replicas is not None and self.replicas < 1:
            raise StartupError(f"replicas must be at least 1, not {self.replicas}.")
        if self.ray_address is not None and not (self.ray_address and self.replicas):
            raise StartupError("ray_address needs an address, and replicas beside it.")
        for name in _POSITIVE:
            if (value := getattr(self, name)) is not None and not value > 0:
                raise StartupError(f"{name} must be above 0, not {value}.")
        if self.buffered_bytes < self.max_body_bytes:
            raise StartupError("max_buffered_bytes must be at least max_body_bytes.")

    @property
    def buffered_bytes(self) -> int:
        return self.max_buffered_bytes or _BUFFERED_BODIES * max(self.max_body_bytes, _BODY_BYTES)


def settings_from(
    given: Mapping[str, Any], environment: Mapping[str, str] = os.environ
) -> tuple[EngineConfig, GatewayConfig]:
    """From flags' names, without their leading dashes, and their values."""
    options = {name.replace("-", "_"): value for name, value in given.items() if value is not None}
    options.setdefault("model", DEFAULT_MODEL)
    if "served_model_name" in options:
        options["served_model_names"] = options.pop("served_model_name")
    for name in "served_model_names", "allowed_origins", "allowed_hosts":
        if not isinstance(options.setdefault(name, []), list):
            options[name] = [options[name]]
    options["allowed_origins"] = _origins(options["allowed_origins"])
    keys = (environment.get(name, "").strip() for name in ("ASYNCSPEC_API_KEY", "VLLM_API_KEY"))
    options.setdefault("api_key", next(filter(None, keys), None))

    own = {name: options.pop(name) for name in GatewayConfig.__struct_fields__ if name in options}
    engine, gateway = engine_config(options), build(GatewayConfig, own)
    if gateway.replicas and engine.threads is None:
        engine = replace(engine, threads=max(1, available_cores() // (gateway.replicas * engine.tensor_parallel_size)))
    return engine, gateway


def _origins(values: list[Any]) -> object:
    """vLLM takes them as one JSON array."""
    if len(values) != 1 or not str(values[0]).lstrip().startswith("["):
        return values
    try:
        return json.loads(values[0])
    except ValueError as error:
        raise StartupError(f"allowed_origins is not JSON: {error}.") from None
