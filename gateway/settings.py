"""The gateway's settings. The command line imports this, so it imports nothing heavy."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, get_args

from msgspec import Struct
from msgspec.structs import replace

from asyncspec.engine.options import convert_option, read_options
from asyncspec.runners.host import available_cores
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import StartupError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
KEY_VARIABLES = ("ASYNCSPEC_API_KEY", "VLLM_API_KEY")
LogLevel = Literal["debug", "info", "warning", "error", "critical"]
QUIET_SWITCHES = ("disable_log_requests", "disable_uvicorn_access_log")  # each stands for the level "warning"
_JSON_LISTS = ("allowed_origins", "allowed_methods", "allowed_headers")
_LISTS = ("served_model_name", "served_model_names", "allowed_hosts", *_JSON_LISTS)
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
    root_path: str = ""  # under which a proxy shows the server

    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None  # None: the key is in the certificate's file
    ssl_ca_certs: str | None = None  # that clients' certificates are checked against
    ssl_cert_reqs: int = 0  # an ssl.VerifyMode: a client's certificate is not asked for, optional, or required
    ssl_ciphers: str | None = None
    enable_ssl_refresh: bool = False

    replicas: int | None = None  # None: one engine, in this process
    ray_address: str | None = None  # None: a local Ray

    api_key: str | list[str] | None = None
    allowed_origins: list[str] = []  # besides the server's own; "*": all
    allowed_hosts: list[str] = []  # Host headers, besides the loopback names; "*": all
    allowed_methods: list[str] = []  # these three are for other origins; none: all
    allowed_headers: list[str] = []
    allow_credentials: bool = False
    disable_fastapi_docs: bool = False
    log_level: LogLevel = "info"

    seed: int | None = None  # decides the seeds of requests that have none
    return_tokens_as_token_ids: bool = False
    enable_force_include_usage: bool = False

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
        if not all(key.strip() for key in self.api_keys):  # usually an unset shell variable
            raise StartupError("--api-key is empty; leave it out to serve without a key.")
        if self.replicas is not None and self.replicas < 1:
            raise StartupError(f"replicas must be at least 1, not {self.replicas}.")
        if self.ray_address is not None and not (self.ray_address and self.replicas):
            raise StartupError("ray_address needs an address, and replicas beside it.")
        if not re.fullmatch(r"[\w./~-]*", self.root_path, re.ASCII) or "//" in self.root_path:
            raise StartupError(f"root_path must be a plain path, such as /llm, not {self.root_path!r}.")
        self._check_tls()
        for name in _POSITIVE:
            if (value := getattr(self, name)) is not None and not value > 0:
                raise StartupError(f"{name} must be above 0, not {value}.")
        if self.buffered_bytes < self.max_body_bytes:
            raise StartupError("max_buffered_bytes must be at least max_body_bytes.")

    def _check_tls(self) -> None:
        if self.ssl_certfile == "":
            raise StartupError("--ssl-certfile is empty; leave it out to serve without TLS.")
        if not self.ssl_certfile and (self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs or self.ssl_ciphers):
            raise StartupError("TLS needs a certificate, so give ssl_certfile.")
        if self.ssl_cert_reqs not in (0, 1, 2):
            raise StartupError(f"ssl_cert_reqs must be 0, 1 or 2, not {self.ssl_cert_reqs}.")
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise StartupError("ssl_cert_reqs needs ssl_ca_certs, to check clients against.")

    @property
    def api_keys(self) -> list[str]:
        return [self.api_key] if isinstance(self.api_key, str) else self.api_key or []

    @property
    def prefix(self) -> str:
        """The root path, with a slash before it and none after. Empty without one."""
        return f"/{self.root_path.strip('/')}".rstrip("/")

    @property
    def buffered_bytes(self) -> int:
        return self.max_buffered_bytes or _BUFFERED_BODIES * max(self.max_body_bytes, _BODY_BYTES)


def settings_from(
    given: Mapping[str, Any], environment: Mapping[str, str] = os.environ, spell: Callable[[str], str] = str
) -> tuple[EngineConfig, GatewayConfig]:
    """From flags' names, without their leading dashes, and their values. `spell` writes a name in a message."""
    options = {name.replace("-", "_"): value for name, value in given.items() if value is not None}
    options.setdefault("model", DEFAULT_MODEL)
    for name in options.keys() & _LISTS:
        options[name] = _as_list(name, options[name])
    options.setdefault("api_key", key_in(environment, KEY_VARIABLES))
    options["log_level"] = _log_level(options)

    values = read_options(options, [EngineConfig, GatewayConfig], spell)
    gateway = GatewayConfig(**{name: values.pop(name) for name in GatewayConfig.__struct_fields__ if name in values})
    engine = EngineConfig(**values)
    if gateway.replicas and engine.threads is None:
        engine = replace(engine, threads=max(1, available_cores() // (gateway.replicas * engine.tensor_parallel_size)))
    return engine, gateway


def key_in(environment: Mapping[str, str], variables: Iterable[str]) -> str | None:
    return next(filter(None, (environment.get(name, "").strip() for name in variables)), None)


def _as_list(name: str, value: Any) -> object:
    """vLLM takes some lists as one JSON array."""
    values = value if isinstance(value, list) else [value]
    if not (name in _JSON_LISTS and len(values) == 1 and str(values[0]).lstrip().startswith("[")):
        return values
    try:
        return json.loads(values[0])
    except ValueError as error:
        raise StartupError(f"{name} is not JSON: {error}.") from None


def _log_level(options: dict[str, Any]) -> str:
    """Takes out vLLM's options for its several logs. There is one here, so the quietest of them decides."""
    asked = [str(options.pop(name)).lower() for name in ("log_level", "uvicorn_log_level") if name in options]
    asked += ["warning" for name in QUIET_SWITCHES if convert_option(name, options.pop(name, False), bool)]
    ranks = {level: rank for rank, level in enumerate(["trace", *get_args(LogLevel)])}
    return max(asked, key=lambda level: ranks.get(level, len(ranks)), default="info")
