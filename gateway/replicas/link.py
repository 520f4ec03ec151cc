"""The ingress's connections to one replica."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from gateway.replicas import wire
from gateway.replicas.wire import Address, Report


class UnreachableError(ConnectionError):
    """Nothing was sent."""


class Link:
    def __init__(self, address: Address) -> None:
        self.address = address
        self.up = False
        self.load = 0  # choices that this ingress has there
        self.report: Report | None = None  # the latest
        self._writers: set[asyncio.StreamWriter] = set()

    @asynccontextmanager
    async def connect(
        self, payload: bytes, load: int
    ) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
        self.load += load  # counted before any wait, so that a burst of requests does not all choose one replica
        try:
            reader, writer = await self._open()
            self._writers.add(writer)
            try:
                if payload and not self.up:  # it fell silent meanwhile, so nothing would cut this connection off
                    raise UnreachableError
                writer.write(self.address.secret + wire.frame(payload))
                yield reader, writer
            finally:
                self._writers.remove(writer)
                writer.transport.abort()
        finally:
            self.load -= load

    async def follow(self) -> None:
        """Takes reports until the replica ends or falls silent. Then its requests are cut off, so that they move."""
        try:
            with suppress(*wire.GONE):
                async with self.connect(b"", 0) as (reader, _):
                    while True:
                        async with asyncio.timeout(wire.SILENCE):  # Python 3.11's wait_for can swallow a cancellation
                            report = await wire.receive(reader)
                        assert isinstance(report, Report)
                        self.up, self.report = True, report
        finally:
            self.up = False
            for writer in self._writers:
                writer.transport.abort()

    async def _open(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        try:
            async with asyncio.timeout(wire.SILENCE):
                return await asyncio.open_connection(self.address.host, self.address.port)
        except OSError as error:
            raise UnreachableError from error
