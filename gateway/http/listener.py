"""The listening socket, and the accepting of its connections."""

import asyncio
import socket
from collections.abc import Callable

from asyncspec.types.errors import StartupError
from gateway.http.errors import logger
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

    def __init__(self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
        self._listener = listener
        self._protocol = protocol
        self._loop = asyncio.get_running_loop()
        self._opening: set[asyncio.Task[object]] = set()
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
