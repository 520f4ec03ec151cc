"""The replica's side: one engine, served to ingresses."""

import asyncio
import hmac
import math
import secrets
from contextlib import closing, suppress

import msgspec

from asyncspec.engine.driver import Engine
from asyncspec.types.errors import EngineError, OverloadedError, RequestError
from asyncspec.types.request import Request
from gateway.http.listener import BACKLOG
from gateway.replicas import wire
from gateway.replicas.wire import Accepted, Address, Failed, Progress, Report

_REPORT_SECONDS = 0.25


class Replica:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._secret = secrets.token_bytes(16)

    async def listen(self, host: str) -> Address:
        self._server = await asyncio.start_server(self._serve, host, 0, backlog=BACKLOG)
        return Address(host, self._server.sockets[0].getsockname()[1], self._secret)

    async def close(self) -> None:
        """The ingress takes the requests in progress elsewhere."""
        self._server.close()
        await self.engine.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(*wire.GONE):
            async with asyncio.timeout(wire.SILENCE):
                if not hmac.compare_digest(await reader.readexactly(len(self._secret)), self._secret):
                    return
                request = await wire.read_frame(reader)

            wanted = asyncio.Event()
            wanted.set()
            sending = asyncio.create_task(self._answer(request, writer, wanted) if request else self._report(writer))
            sending.add_done_callback(lambda _: writer.close())
            try:
                while signal := await reader.read(1):
                    wanted.clear() if signal == wire.PAUSE else wanted.set()
            finally:
                sending.cancel()
                with suppress(asyncio.CancelledError):
                    await sending

    async def _answer(self, request: bytes, writer: asyncio.StreamWriter, wanted: asyncio.Event) -> None:
        """While its events are not wanted they pile up in the stream, which then pauses the request."""
        try:
            with closing(await self.engine.submit(msgspec.json.decode(request, type=Request))) as stream:
                stream.read_timeout = math.inf  # only the ingress sees whether the client still reads
                await wire.send(writer, Accepted(stream.seed, stream.guide))
                async for event in stream:
                    await wire.send(writer, Progress(event))
                    await wanted.wait()
        except (RequestError, OverloadedError, EngineError) as error:
            if self.engine.healthy:  # otherwise the connection just closes, and the request moves to another replica
                await wire.send(writer, Failed.of(error))

    async def _report(self, writer: asyncio.StreamWriter) -> None:
        while self.engine.healthy:
            await wire.send(writer, Report(self.engine.info, self.engine.stats()))
            await asyncio.sleep(_REPORT_SECONDS)
