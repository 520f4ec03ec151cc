"""uvicorn, with a drain. This and connections.py hold every use of its internals; pyproject.toml caps its version."""

import asyncio
import socket
from collections.abc import Awaitable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.http.connections import date_header, protocols
from gateway.http.errors import logger
from gateway.http.listener import Acceptor
from gateway.http.service import Service
from gateway.http.tls import Tls

_IDLE_CONNECTION_SECONDS = 75  # longer than clients and load balancers keep theirs, so that they close first
_FLUSH_SECONDS = 2  # for the last bytes to leave, once every request has ended


class Server(uvicorn.Server):
    """Sleeps while idle, where uvicorn's wakes ten times a second, and lets requests on WebSockets finish too."""

    def __init__(self, app: ASGIApp, service: Service, listener: socket.socket, tls: Tls | None = None) -> None:
        http, websocket = protocols(service)
        config = uvicorn.Config(
            _dated(app),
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
        self._tls = tls
        self._protocol = partial(http, config=config, server_state=self.server_state, app_state={})
        self._stopping = asyncio.Event()
        self._drain_deadline: asyncio.Timeout | None = None

    async def run_until_stopped(self) -> None:
        await self.serve(sockets=[])  # uvicorn listens on nothing: the acceptor hands it the connections

    def stop(self) -> None:
        """Begins the drain. A second call cuts it short."""
        self._stopping.set()
        if self._drain_deadline and not self._drain_deadline.expired():
            self._drain_deadline.reschedule(0)

    async def main_loop(self) -> None:
        with closing(Acceptor(self._listener, self._protocol, self._service.config, self._tls)):
            await self._stopping.wait()
            await self._drain()

    async def _drain(self) -> None:
        logger.info("Stopping once the requests in progress have ended.")
        with suppress(TimeoutError):
            async with asyncio.timeout(self._service.config.drain_seconds) as self._drain_deadline:
                await self._service.drain()
        self._drain_deadline = None
        self._service.cut_all()
        await self._service.engine.close()
        with suppress(TimeoutError):  # the requests that were cut off tell their clients
            await asyncio.wait_for(self._service.drain(), _FLUSH_SECONDS)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The serve command handles them; uvicorn would raise them again at the end, for a non-zero exit."""
        yield


def _dated(app: ASGIApp) -> ASGIApp:
    """uvicorn renews the Date header on a timer, which would wake an idle server."""

    async def dated_app(scope: Scope, receive: Receive, send: Send) -> None:
        def send_dated(message: Message) -> Awaitable[None]:
            if message["type"] in ("http.response.start", "websocket.accept"):
                message = {**message, "headers": [date_header(), *message.get("headers", ())]}
            return send(message)

        await app(scope, receive, send_dated)

    return dated_app
