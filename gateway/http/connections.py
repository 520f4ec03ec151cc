"""uvicorn's protocols, with the limits on a connection that they lack and an ASGI app cannot enforce."""

import asyncio
from email.utils import formatdate
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import CloseCode

from gateway.http.buffers import FREE_BYTES
from gateway.http.errors import ApiError
from gateway.http.service import Service

MAX_HEADER_BYTES = 64 * 1024
MAX_PIPELINED = 64  # requests that wait behind another on one connection
_DISCARD_RATE = 128 << 20  # bytes a second, which leaves the loop time for the replies


def date_header() -> tuple[bytes, bytes]:
    return b"date", formatdate(usegmt=True).encode()


def protocols(service: Service) -> tuple[type[HttpToolsProtocol], type[WebSocketsSansIOProtocol]]:
    """For HTTP and for WebSocket. uvicorn takes classes, so what they share has to be part of them."""
    shared = {"service": service, "unserved": {}}
    return type("Http", (_Http,), shared), type("WebSocket", (_WebSocket,), shared)


class _DropsStalledReader(asyncio.Protocol):
    """Closes a connection whose write buffer stays full. Until then its handler waits, and its request pauses."""

    service: Service
    transport: asyncio.Transport
    _unread: asyncio.TimerHandle | None = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self._unread = asyncio.get_running_loop().call_later(self.service.config.stall_seconds, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._unread)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        _cancel(self._unread)


class _Http(_DropsStalledReader, HttpToolsProtocol):
    """Also bounds the number of connections, and the time and the memory that a request's headers take."""

    unserved: dict["_Http", None]  # the connections that have no whole request to answer, the longest so first
    _awaited: asyncio.TimerHandle | None = None  # None: not in the headers
    _header_bytes = 0
    _in_body = False
    _discarded_until = 0.0  # of all connections together
    _declined = b""  # the head of a request that asked for another protocol, without that wish

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_headers()
        self.unserved[self] = None
        if len(self.connections) > self.service.config.max_connections:
            next(iter(self.unserved))._refuse(ApiError(503, "There are too many connections.", code="connections_full"))

    def data_received(self, data: bytes) -> None:
        in_headers = self._awaited
        self._unset_keepalive_if_required()
        if self._is_discarding:
            self._discard_slowly(len(data))
        elif len(data) > FREE_BYTES:  # it counts until its handler can take it: one turn of the loop reads every socket
            self.service.buffers.add(self, len(data), self._refuse)
            self.loop.call_soon(self.service.buffers.release, self)
        if not self.transport.is_closing():
            self._parse(data)
        # If the same headers are still being read, all of the data belongs to them.
        if in_headers and in_headers is self._awaited:
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES:
                self._refuse(ApiError(400, f"The headers are larger than {MAX_HEADER_BYTES} bytes."))

    def on_message_begin(self) -> None:
        if len(self.pipeline) >= MAX_PIPELINED:
            raise ConnectionAbortedError  # which stops the parser
        super().on_message_begin()
        self._await_headers()

    def on_headers_complete(self) -> None:
        _cancel(self._awaited)
        self._awaited, self._header_bytes = None, 0
        kept = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        if self.parser.should_upgrade() and not self._should_upgrade() and len(kept) < len(self.headers):
            start = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
            self._declined = b"\r\n".join([start, *kept, b"", b""])
        else:
            super().on_headers_complete()
            self._in_body = self.cycle is not None

    def on_message_complete(self) -> None:
        self._in_body = False
        if not self._declined:
            super().on_message_complete()
            if not (self.cycle and self.cycle.response_complete):
                self.unserved.pop(self, None)

    def on_response_complete(self) -> None:
        if not self.pipeline and not self.transport.is_closing():
            self.unserved[self] = None
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        _cancel(self._awaited)
        self.unserved.pop(self, None)

    @property
    def _is_discarding(self) -> bool:
        """Whether the rest of a refused body is still coming. Closing instead could cost the client the refusal."""
        return self._in_body and self.cycle.response_complete

    def _discard_slowly(self, size: int) -> None:
        shared, now = type(self), self.loop.time()
        shared._discarded_until = max(now, shared._discarded_until) + size / _DISCARD_RATE
        self.flow.pause_reading()
        self.loop.call_at(shared._discarded_until, self._resume)

    def _resume(self) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def _parse(self, data: bytes) -> None:
        """With an Upgrade header the parser takes the body for the new protocol, so it reads such a request again."""
        while data:
            try:
                self.parser.feed_data(data)
            except httptools.HttpParserError:
                self._refuse(ApiError(400, "The request is not valid HTTP/1.1."))
            except httptools.HttpParserUpgrade as upgrade:
                if self._declined:
                    data, self._declined = self._declined + data[upgrade.args[0] :], b""
                    self.parser = httptools.HttpRequestParser(self)
                    self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's
                    continue
                if self._should_upgrade():
                    self.unserved.pop(self, None)
                    self.handle_websocket_upgrade()
            return

    def _await_headers(self) -> None:
        self._awaited = self._awaited or self.loop.call_later(self.service.config.stall_seconds, self.transport.abort)

    def _refuse(self, error: ApiError) -> None:
        """Closes the connection, with the reason unless that would land in the middle of a reply."""
        if not (
            self.transport.is_closing()
            or (self.cycle and self.cycle.response_started and not self.cycle.response_complete)
        ):
            response = error.response()
            headers = [date_header(), *response.raw_headers, (b"connection", b"close")]
            self.transport.write(
                STATUS_LINE[error.status] + b"".join(b"%b: %b\r\n" % each for each in headers) + b"\r\n" + response.body
            )
        self.transport.close()
        self.connections.discard(self)
        self.unserved.pop(self, None)


class _WebSocket(_DropsStalledReader, WebSocketsSansIOProtocol):
    """Also counts a message against the server's buffers while it arrives."""

    def data_received(self, data: bytes) -> None:
        self.service.buffers.add(self, len(data), self._refuse)
        if not self.transport.is_closing():
            super().data_received(data)
        if not (self.frames or self.conn.reader.buffer):
            self.service.buffers.release(self)

    def send_receive_event_to_app(self, *arguments: Any) -> None:
        self.service.buffers.release(self)
        super().send_receive_event_to_app(*arguments)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.service.buffers.release(self)
        self.frames.clear()
        self.conn.reader.discard()  # the parser is in a cycle, so its bytes would wait for the garbage collector

    def _refuse(self, error: ApiError) -> None:
        self.conn.fail(CloseCode.TRY_AGAIN_LATER, str(error))
        if not self.transport.is_closing():
            self.transport.write(b"".join(self.conn.data_to_send()))
        self.transport.close()


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
