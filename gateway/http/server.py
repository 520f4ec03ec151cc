"""uvicorn, with a drain, and with the limits on a connection that it lacks and an ASGI app cannot enforce.

Every use of uvicorn's internals is here, and pyproject.toml caps its version for this module's sake.
"""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from gateway.http.errors import logger
from gateway.http.listener import Acceptor
from gateway.http.service import Service

MAX_HEADER_BYTES = 64 * 1024
_IDLE_CONNECTION_SECONDS = 75  # longer than clients and load balancers keep theirs, so that they close first
_FLUSH_SECONDS = 2  # for the last bytes to leave, once every request has ended


class Server(uvicorn.Server):
    """Sleeps while idle, where uvicorn's wakes ten times a second, and lets requests on WebSockets finish too."""

    def __init__(self, app: ASGIApp, service: Service, listener: socket.socket) -> None:
        http, websocket = _protocols(service.config.stall_seconds)
        config = uvicorn.Config(
            app,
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
        self._drain_deadline: asyncio.Timeout | None = None

    async def run_until_stopped(self) -> None:
        await self.serve(sockets=[])  # uvicorn listens on nothing: the acceptor hands it the connections

    def stop(self) -> None:
        """Begins the drain. A second call cuts it short."""
        self._stopping.set()
        if self._drain_deadline and not self._drain_deadline.expired():
            self._drain_deadline.reschedule(0)

    async def main_loop(self) -> None:
        with closing(Acceptor(self._listener, self._protocol)):
            await self._stopping.wait()
            await self._drain()

    async def _drain(self) -> None:
        logger.info("Stopping once the requests in progress have ended.")
        with suppress(TimeoutError):
            async with asyncio.timeout(self._service.config.drain_seconds) as self._drain_deadline:
                await self._service.drain()
        self._drain_deadline = None
        await self._service.engine.close()
        with suppress(TimeoutError):  # the requests that were cut off tell their clients
            await asyncio.wait_for(self._service.drain(), _FLUSH_SECONDS)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The serve command handles them; uvicorn would raise them again at the end, for a non-zero exit."""
        yield


def _protocols(stall_seconds: float) -> tuple[type[HttpToolsProtocol], type[WebSocketsSansIOProtocol]]:
    """For HTTP and for WebSocket. uvicorn takes classes, so the setting has to be part of them."""

    class DropsStalledReader(asyncio.Protocol):
        """Closes a connection whose write buffer stays full. Until then its handler waits, and its request pauses."""

        transport: asyncio.Transport
        _unread: asyncio.TimerHandle | None = None

        def pause_writing(self) -> None:
            super().pause_writing()
            self._unread = asyncio.get_running_loop().call_later(stall_seconds, self.transport.abort)

        def resume_writing(self) -> None:
            super().resume_writing()
            _cancel(self._unread)

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            _cancel(self._unread)

    class Http(DropsStalledReader, HttpToolsProtocol):
        """Also bounds the time and the memory that a request's headers take."""

        _awaited: asyncio.TimerHandle | None = None  # None: not in the headers
        _header_bytes = 0

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._await_headers()

        def on_message_begin(self) -> None:
            super().on_message_begin()
            self._await_headers()

        def data_received(self, data: bytes) -> None:
            in_headers = self._awaited
            super().data_received(data)
            # If the same headers are still being read, all of the data belongs to them.
            if in_headers and in_headers is self._awaited:
                self._header_bytes += len(data)
                if self._header_bytes > MAX_HEADER_BYTES:
                    self.send_400_response(f"The headers are larger than {MAX_HEADER_BYTES} bytes.")

        def on_headers_complete(self) -> None:
            _cancel(self._awaited)
            self._awaited, self._header_bytes = None, 0
            super().on_headers_complete()

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            _cancel(self._awaited)

        def _await_headers(self) -> None:
            self._awaited = self._awaited or self.loop.call_later(stall_seconds, self.transport.abort)

    class WebSocket(DropsStalledReader, WebSocketsSansIOProtocol):
        pass

    return Http, WebSocket


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
