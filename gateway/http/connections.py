"""uvicorn's protocols, with the limits on a connection that they lack and an ASGI app cannot enforce."""

import asyncio
from email.utils import formatdate
from functools import partial
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import CloseCode

from gateway.http.buffers import REFUSAL
from gateway.http.dialects import dialect_at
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
    """Also bounds the connections, the bytes of bodies, and the time and the memory that headers take."""

    unserved: dict["_Http", None]  # the connections that have no whole request to answer, the longest so first
    url = b""  # of the latest request; uvicorn sets none before the first
    _awaited: asyncio.TimerHandle | None = None  # None: not in the headers
    _header_bytes = 0  # since the last end of headers or piece of a body, so a chunked body's trailers count too
    _in_body = False
    _answering: RequestResponseCycle | None = None  # uvicorn's `cycle` is the last to arrive, which may be waiting
    _takes_requests = True
    _discarded_until = 0.0  # of all connections together
    _declined = b""  # the head of a request that asked for another protocol, without that wish

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_headers()
        self.unserved[self] = None
        if len(self.connections) > self.service.config.max_connections:
            next(iter(self.unserved))._refuse(ApiError(503, "There are too many connections.", code="connections_full"))

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        if self._is_discarding:
            self._discard_slowly(len(data))
        if self._takes_requests and not self.transport.is_closing():
            self._header_bytes += len(data)
            self._parse(data)
            if self._takes_requests and self._header_bytes > MAX_HEADER_BYTES:
                self._refuse(ApiError(400, f"The headers are larger than {MAX_HEADER_BYTES} bytes."))

    def on_message_begin(self) -> None:
        if len(self.pipeline) >= MAX_PIPELINED:
            self._close_after_replies()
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

    def on_body(self, body: bytes) -> None:
        """A body counts until its reply has ended, since what is parsed from it lives as long."""
        cycle, self._header_bytes = self.cycle, 0
        if not (cycle.response_complete or REFUSAL in cycle.scope["state"]):
            super().on_body(body)
            self.service.buffers.add(cycle, len(body), partial(_drop_body, cycle))

    def on_message_complete(self) -> None:
        self._in_body = False
        self.service.buffers.complete(self.cycle)
        if not self._declined:
            super().on_message_complete()
            if not (self.cycle and self.cycle.response_complete):
                self.unserved.pop(self, None)

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._answering = cycle
        super()._start_asgi_task(cycle, app)

    def on_response_complete(self) -> None:
        self.service.buffers.release(self._answering)
        self._answering = None
        if not self.pipeline and not self.transport.is_closing():
            self.unserved[self] = None
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        _cancel(self._awaited)
        self.unserved.pop(self, None)
        for cycle in filter(None, [self._answering, *(waiting for waiting, _ in self.pipeline)]):
            self.service.buffers.release(cycle)
            cycle.body = bytearray()
            cycle.disconnected = True
            cycle.message_event.set()

    @property
    def _is_discarding(self) -> bool:
        """Whether what arrives has been refused. Closing instead could cost the client its reply."""
        return not self._takes_requests or (self._in_body and self.cycle.response_complete)

    def _close_after_replies(self) -> None:
        """HTTP has a client send its unanswered requests again, on another connection."""
        self._takes_requests = self.cycle.keep_alive = False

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
                if self._takes_requests:
                    self._refuse(ApiError(400, "The request is not valid HTTP/1.1."))
            except httptools.HttpParserUpgrade as upgrade:
                if self._declined:
                    data, self._declined = self._declined + data[upgrade.args[0] :], b""
                    self.parser = httptools.HttpRequestParser(self)
                    self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's
                    continue
                if self._should_upgrade() and self._answering:
                    self._close_after_replies()
                elif self._should_upgrade():
                    self.unserved.pop(self, None)
                    self.handle_websocket_upgrade()
            return

    def _await_headers(self) -> None:
        self._awaited = self._awaited or self.loop.call_later(self.service.config.stall_seconds, self.transport.abort)

    def _refuse(self, error: ApiError) -> None:
        """Closes the connection, with the reason unless that would land in the middle of a reply."""
        if not (self.transport.is_closing() or (self._answering and self._answering.response_started)):
            response = dialect_at(self.url.decode("latin-1")).response(error)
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
        super().data_received(data)
        # uvicorn pauses after a whole message. The handler takes it at once, unless it is waiting to write.
        is_held = not self.writable.is_set() if self.read_paused else self.frames or self.conn.reader.buffer
        if is_held:
            self.service.buffers.add(self, len(data), self._refuse)
        else:
            self._count_only_unfinished()

    async def receive(self) -> Any:
        message = await super().receive()
        self._count_only_unfinished()
        return message

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._drop_message()

    def _count_only_unfinished(self) -> None:
        self.service.buffers.release(self)
        if size := sum(map(len, self.frames)) + len(self.conn.reader.buffer):
            self.service.buffers.add(self, size, self._refuse)

    def _refuse(self, error: ApiError) -> None:
        if not self.transport.is_closing():
            self.conn.fail(CloseCode.TRY_AGAIN_LATER, str(error))
            self.transport.write(b"".join(self.conn.data_to_send()))
            self.close_sent = True
            self.transport.close()
        while not self.queue.empty():
            self.queue.get_nowait()
        self._drop_message()

    def _drop_message(self) -> None:
        self.service.buffers.release(self)
        self.frames.clear()
        self.conn.reader.discard()  # the parser is in a cycle, so its bytes would wait for the garbage collector


def _drop_body(cycle: RequestResponseCycle, error: ApiError) -> None:
    """The handler wakes, finds the error and sends it."""
    cycle.scope["state"][REFUSAL] = error
    cycle.body = bytearray()
    cycle.message_event.set()


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
