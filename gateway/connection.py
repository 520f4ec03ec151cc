"""Limits on a connection that uvicorn lacks, and that an ASGI app cannot enforce: it has no way to hang up."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

MAX_HEADER_BYTES = 64 * 1024


def protocols(stall_seconds: float) -> tuple[type[asyncio.Protocol], type[asyncio.Protocol]]:
    """For HTTP and for WebSocket. uvicorn takes classes, so the setting has to be part of them."""

    class DropsStalledReader(asyncio.Protocol):
        """A full write buffer blocks the handler, which pauses its request. This ends the wait."""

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
            if in_headers and in_headers is self._awaited:  # so all of the data belongs to them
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
