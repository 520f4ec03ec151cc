"""The process: bind, load, serve, drain."""

import asyncio
import gc
import logging
import resource
import signal
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial

import uvicorn
import uvloop
from msgspec.structs import replace

from asyncspec.config import EngineConfig
from asyncspec.engine import Engine
from asyncspec.errors import StartupError
from gateway.access import is_loopback
from gateway.app import create_app
from gateway.connection import BACKLOG, Acceptor, protocols
from gateway.errors import logger
from gateway.replicas.cluster import connected, cpus_of
from gateway.service import Service
from gateway.settings import GatewayConfig

_IDLE_CONNECTION_SECONDS = 75  # longer than clients and load balancers keep theirs, so that they close first
_FLUSH_SECONDS = 2  # for the last bytes to leave, once every request has ended


def serve(engine: EngineConfig, gateway: GatewayConfig) -> None:
    """Returns after SIGTERM or SIGINT, once the requests have ended. Raises StartupError."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logger.setLevel(logging.INFO)
    _raise_file_limit()
    with (
        bind(gateway) as listener,
        asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner,
        _loaded(engine, _as_bound(gateway, listener), listener, runner) as service,
    ):
        server = Server(service, listener)
        gc.freeze()  # a full collection would walk all that was loaded, in the middle of some step

        async def run() -> None:
            for number in signal.SIGTERM, signal.SIGINT:
                asyncio.get_running_loop().add_signal_handler(number, server.stop)
            print(_summary(service, listener), flush=True)
            await server.run_until_stopped()

        runner.run(run())


@contextmanager
def _loaded(
    engine: EngineConfig, gateway: GatewayConfig, listener: socket.socket, runner: asyncio.Runner
) -> Iterator[Service]:
    if not gateway.replicas:
        yield Service(Engine(engine), gateway)
        return
    with connected(gateway.ray_address, cpus=gateway.replicas * cpus_of(engine)):
        from gateway.replicas.app import deployed  # imports Ray, which has to wait for `connected`

        # A server that was killed leaves its replicas on a cluster. The next one on its port takes their place.
        name = f"asyncspec-{socket.gethostname()}-{listener.getsockname()[1]}"
        with deployed(engine, gateway, name, runner) as service:
            yield service


def bind(config: GatewayConfig) -> socket.socket:
    """It listens at once, or a second server could bind the port during the load. Early clients wait in its queue."""
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        address = socket.getaddrinfo(config.host, config.port, family, socket.SOCK_STREAM)[0][4]
        return socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=config.host == "::")
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise StartupError(f"The server cannot listen on {config.host} port {config.port}: {cause}.") from None


def _as_bound(config: GatewayConfig, listener: socket.socket) -> GatewayConfig:
    """Another name for a loopback address, such as 127.1, gets the check of Host headers too, and passes it."""
    if is_loopback(listener.getsockname()[0]) and not is_loopback(config.host):
        return replace(config, allowed_hosts=[*config.allowed_hosts, config.host])
    return config


class Server(uvicorn.Server):
    """Sleeps while idle, where uvicorn's wakes ten times a second, and lets requests on WebSockets finish too."""

    def __init__(self, service: Service, listener: socket.socket) -> None:
        http, websocket = protocols(service.config.stall_seconds)
        config = uvicorn.Config(
            create_app(service),
            http=http,
            ws=websocket,
            ws_max_size=service.config.max_body_bytes,
            ws_per_message_deflate=False,
            ws_ping_timeout=service.config.stall_seconds,
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
            timeout_graceful_shutdown=_FLUSH_SECONDS,
        )
        super().__init__(config)
        self._service = service
        self._listener = listener
        self._protocol = partial(http, config=config, server_state=self.server_state, app_state={})
        self._stopping = asyncio.Event()
        self._patience: asyncio.Timeout | None = None

    async def run_until_stopped(self) -> None:
        await self.serve(sockets=[])  # uvicorn listens on nothing: the acceptor hands it the connections

    def stop(self) -> None:
        """Begins the drain. A second call cuts it short."""
        self._stopping.set()
        if self._patience and not self._patience.expired():
            self._patience.reschedule(0)

    async def main_loop(self) -> None:
        with closing(Acceptor(self._listener, self._protocol)):
            await self._stopping.wait()
            await self._drain()

    async def _drain(self) -> None:
        logger.info("Stopping once the requests in progress have ended.")
        with suppress(TimeoutError):
            async with asyncio.timeout(self._service.config.drain_seconds) as self._patience:
                await self._service.drain()
        self._patience = None
        await self._service.engine.close()
        with suppress(TimeoutError):  # the requests that were cut off tell their clients
            await asyncio.wait_for(self._service.drain(), _FLUSH_SECONDS)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """`serve` handles them; uvicorn would raise them again at the end, for a non-zero exit."""
        yield


def _raise_file_limit() -> None:
    """The usual soft limit, 1024, is about as many connections."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS reports no hard limit, and has one
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _summary(service: Service, listener: socket.socket) -> str:
    info, config = service.engine.info, service.config
    host, port = listener.getsockname()[:2]
    authority = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    draft_model = f"draft model {service.engine.config.speculative_model}"
    drafters = [draft_model if source == "draft_model" else source for source in info.drafters]
    unguarded = "this machine only" if is_loopback(host) else "ANYONE who can reach this address; see --api-key"
    rows = {
        "Model": info.model,
        "Runner": f"{info.runner.name} ({info.runner.hardware})",
        "Precision": info.runner.precision,
        "Cache": f"{info.cache_tokens:,} tokens, up to {info.max_model_len:,} a request",
        "Drafters": ", ".join(drafters) or "none",
        **({"Replicas": f"{config.replicas}, on {config.ray_address or 'a local Ray'}"} if config.replicas else {}),
        "Access": "with the API key" if config.api_key else unguarded,
        "Demo": f"http://{authority}/",
        "WebSocket": f"ws://{authority}/v1/responses",
        "API": f"http://{authority}/v1",
    }
    return "\n".join(f"{name:<10} {value}" for name, value in rows.items())
