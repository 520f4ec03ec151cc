"""`asyncspec serve`: bind, load, serve, drain."""

import asyncio
import gc
import resource
import signal
import socket
from contextlib import suppress

import uvloop
from msgspec.structs import replace
from tqdm import tqdm

from asyncspec.engine.defaults import load_defaults
from asyncspec.engine.loading import EngineInfo
from asyncspec.models.checkpoint import Checkpoint
from asyncspec.models.files import ModelFiles
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import StartupError
from asyncspec.types.plan import pages_for
from gateway.app import create_app
from gateway.commands.loading import loaded
from gateway.http.access import is_loopback
from gateway.http.errors import logger
from gateway.http.listener import bind
from gateway.http.server import Server
from gateway.http.service import Service
from gateway.http.tls import Tls
from gateway.settings import GatewayConfig


def serve(engine: EngineConfig, gateway: GatewayConfig) -> None:
    """Returns after SIGTERM or SIGINT, once the requests have ended. Raises StartupError."""
    logger.setLevel(gateway.log_level.upper())
    tqdm.monitor_interval = 0  # or the first progress bar leaves a thread that wakes every ten seconds
    _raise_file_limit()
    tls = Tls(gateway) if gateway.ssl_certfile else None
    with (
        bind(gateway) as listener,
        asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner,
        loaded(engine, _as_bound(gateway, listener), str(listener.getsockname()[1]), runner) as (service, files),
    ):
        server = Server(create_app(service), service, listener, tls)
        gc.freeze()  # a full collection would walk all that was loaded, in the middle of some step

        async def run() -> None:
            for number in signal.SIGTERM, signal.SIGINT:
                asyncio.get_running_loop().add_signal_handler(number, server.stop)
            for warning in service.chat.warnings:
                logger.warning("%s", warning)
            print(_summary(service, files, listener), flush=True)
            await server.run_until_stopped()

        runner.run(run())


def _as_bound(config: GatewayConfig, listener: socket.socket) -> GatewayConfig:
    """A host such as 127.1 binds to loopback without looking like it. Allowing it by name turns the Host check on."""
    if is_loopback(listener.getsockname()[0]) and not is_loopback(config.host):
        return replace(config, allowed_hosts=[*config.allowed_hosts, config.host])
    return config


def _raise_file_limit() -> None:
    """The usual soft limit, 1024, is about as many connections."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS reports no hard limit, and has one
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _summary(service: Service, files: ModelFiles, listener: socket.socket) -> str:
    info, config = service.engine.info, service.config
    host, port = listener.getsockname()[:2]
    authority = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    address = f"{'s' if config.ssl_certfile else ''}://{authority}"
    draft_model = f"draft model {service.engine.config.speculative_model}"
    drafters = [draft_model if source == "draft_model" else source for source in info.drafters]
    unguarded = "this machine only" if is_loopback(host) else "ANYONE who can reach this address; see --api-key"
    needs = ["with the API key"] * bool(config.api_key) + ["with a certificate"] * (config.ssl_cert_reqs == 2)
    reason = info.runner.reason and f", because {info.runner.reason}"
    rows = {
        "Model": info.model,
        "Runner": f"{info.runner.name} ({info.runner.hardware}){reason}",
        "Precision": info.runner.precision,
        **_cache_rows(info),
        "Step": f"up to {info.max_sequences:,} sequences and {info.max_rows:,} tokens",
        "Drafters": ", ".join(drafters) or "none",
        **({"Learnt": info.learnt or "nothing yet; asyncspec learn speeds up free text"} if drafters else {}),
        **service.chat.summary,
        **_sampling_rows(service, files.checkpoint),
        **({"Replicas": f"{config.replicas}, on {config.ray_address or 'a local Ray'}"} if config.replicas else {}),
        "Access": " and ".join(needs) or unguarded,
        "Demo": f"http{address}/",
        "WebSocket": f"ws{address}/v1/responses",
        "API": f"http{address}/v1",
    }
    return "\n".join(f"{name:<10} {value}" for name, value in rows.items())


def _cache_rows(info: EngineInfo) -> dict[str, str]:
    rows, runner = {"Cache": f"{info.cache_tokens:,} tokens, up to {info.max_model_len:,} a request"}, info.runner
    if runner.state_bytes:
        rows["Cache"] += f", in {pages_for(info.cache_tokens) * runner.page_bytes / 1e6:,.0f} MB"
    if info.state_bytes:
        rows["States"] = (
            f"{info.live_states:,} live and {info.saved_states:,} saved, in {info.state_bytes / 1e6:,.0f} MB"
        )
    return rows


def _sampling_rows(service: Service, checkpoint: Checkpoint) -> dict[str, str]:
    """The defaults that have been set, and those that the model recommends in their place."""

    def listed(fields: dict[str, float]) -> str:
        return ", ".join(f"{name} {value}" for name, value in fields.items())

    config, in_use = service.engine.config, service.defaults.fields
    rows = {"Sampling": listed(in_use)} if in_use else {}
    if config.generation_config == "vllm":
        with suppress(StartupError):  # nobody has asked for the file, so its faults do not matter
            advised = load_defaults(replace(config, generation_config="auto"), checkpoint).fields
            params = service.defaults.complete(max_tokens=None)
            if other := {name: value for name, value in advised.items() if value != getattr(params, name)}:
                rows["Hint"] = f"the model recommends {listed(other)}; --generation-config auto uses that"
    return rows
