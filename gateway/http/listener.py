"""The listening socket, and the accepting of its connections."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any

from asyncspec.types.errors import StartupError
from gateway.http.errors import logger
from gateway.http.tls import Tls
from gateway.settings import GatewayConfig

BACKLOG = 2048  # connections that the kernel holds until they are accepted


def bind(config: GatewayConfig) -> socket.socket:
    """Listens at once, so that no other server takes the port while the model loads. Early clients wait."""
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        address = socket.getaddrinfo(config.host, config.port, family, socket.SOCK_STREAM)[0][4]
        return socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=config.host == "::")
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise StartupError(f"The server cannot listen on {config.host} port {config.port}: {cause}.") from None


class Acceptor:
    """Takes every waiting connection at once.

    uvloop takes one for each turn of the loop. In a flood the turns are long, so a new client would wait for seconds.
    """

    def __init__(
        self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol], config: GatewayConfig, tls: Tls | None
    ) -> None:
        self._config = config
        self._tls = tls
        self._listener = listener
        self._protocol = protocol
        self._loop = asyncio.get_running_loop()
        self._opening: dict[asyncio.Task[object], None] = {}  # the oldest first
        self._retry: asyncio.TimerHandle | None = None
        listener.setblocking(False)
        self._listen()

    def close(self) -> None:
        if self._retry:
            self._retry.cancel()
        self._loop.remove_reader(self._listener)

    def _listen(self) -> None:
        self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        try:
            for _ in range(BACKLOG):
                self._open(self._listener.accept()[0])
        except (BlockingIOError, ConnectionAbortedError):
            pass
        except OSError as error:  # out of files or memory; the listener stays readable, so the loop would spin
            logger.warning(f"No connection is accepted for a second: {error.strerror}.")
            self.close()
            self._retry = self._loop.call_later(1, self._listen)

    def _open(self, connection: socket.socket) -> None:
        """Until its handshake has ended, a TLS connection has no protocol to limit it, so the limits are here."""
        options: dict[str, Any] = {}
        if self._tls:
            options = {"ssl": self._tls.context(), "ssl_handshake_timeout": self._config.stall_seconds}
            if len(self._opening) >= self._config.max_connections:
                del self._opening[oldest := next(iter(self._opening))]
                oldest.cancel()
        task = self._loop.create_task(self._loop.connect_accepted_socket(self._protocol, connection, **options))
        self._opening[task] = None
        task.add_done_callback(self._opened)

    def _opened(self, task: asyncio.Task[Any]) -> None:
        self._opening.pop(task, None)
        if not task.cancelled() and (error := task.exception()):
            logger.debug("A connection could not be opened: %r", error)
