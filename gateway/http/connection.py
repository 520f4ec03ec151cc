"""Connections: accepting them, and the limits that uvicorn lacks and an ASGI app cannot enforce."""

import asyncio
import socket
from collections.abc import Callable

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from gateway.http.errors import logger

MAX_HEADER_BYTES = 64 * 1024
BACKLOG = 2048  # connections that the kernel holds until they are accepted


class Acceptor:
    """Takes every waiting connection at once.

    uvloop takes one for each turn of the loop. In a flood the turns are long, so a new client would wait for seconds.
    """

    def __init__(self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
        self._listener = listener
        self._protocol = protocol
        self._loop = asyncio.get_running_loop()
        self._opening: set[asyncio.Task[object]] = set()
        self._retry: asyncio.TimerHandle | None = None
        listener.setblocking(False)
        self._listen()

    def close(self) -> None:
        _cancel(self._retry)
        self._loop.remove_reader(self._listener)

    def _listen(self) -> None:
        self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        try:
            for _ in range(BACKLOG):
                connection = self._listener.accept()[0]
                task = self._loop.create_task(self._loop.connect_accepted_socket(self._protocol, connection))
                self._opening.add(task)
                task.add_done_callback(self._opening.discard)
        except (BlockingIOError, ConnectionAbortedError):
            pass
        except OSError as error:  # out of files or memory; the listener stays readable, so the loop would spin
            logger.warning(f"No connection is accepted for a second: {error.strerror}.")
            self.close()
            self._retry = self._loop.call_later(1, self._listen)


def protocols(stall_seconds: float) -> tuple[type[HttpToolsProtocol], type[WebSocketsSansIOProtocol]]:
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
            if (
                in_headers and in_headers is self._awaited
            ):  # the same headers are still being read, so all the data was theirs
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
