"""One request's journey: to a replica, and on to the next if that one is lost."""

import asyncio
from collections.abc import Callable

import msgspec

from asyncspec.engine.stream import Stream
from asyncspec.types.errors import EngineError, OverloadedError, UnavailableError
from asyncspec.types.request import Request
from gateway.http.errors import logger
from gateway.replicas import wire
from gateway.replicas.link import Link, UnreachableError
from gateway.replicas.routing import affinity, choose
from gateway.replicas.transcript import Transcript
from gateway.replicas.wire import Accepted, Progress

MAX_LOSSES = 3  # replicas that may die under one request; the request itself may be the cause
FAILOVER_SECONDS = 120.0  # seconds that a reply in progress waits for a replica to come up or have room
NO_REPLICA = "No replica is up."
_RETRY_SECONDS = 0.1


class Relay:
    def __init__(self, request: Request, live: Callable[[], list[Link]]) -> None:
        self.choices = request.params.n
        self._request = request
        self._live = live
        self._affinity = affinity(request)
        self._transcript = Transcript(request)
        self._stream: Stream | None = None  # from the first acceptance on
        self._writer: asyncio.StreamWriter | None = None
        self.accepted: asyncio.Future[Stream] = asyncio.get_running_loop().create_future()
        self.task = asyncio.create_task(self._run())

    def end(self, error: Exception | None = None) -> None:
        """Whoever waits for the stream, or reads it, gets the error."""
        if self._stream:
            kind = UnavailableError if isinstance(error, UnavailableError | OverloadedError) else EngineError
            self._stream.end(kind(str(error)) if error else None)
        elif error and not self.accepted.done():
            self.accepted.set_exception(error)
        self.task.cancel()

    async def _run(self) -> None:
        lost: list[Link] = []
        try:
            while link := await self._place(lost):
                lost.append(link)
                if len(lost) == MAX_LOSSES:
                    raise EngineError(f"{MAX_LOSSES} replicas died while serving this request, so it was given up.")
                logger.warning("A request has lost its replica, and moves to another.")
                if self._stream:
                    self._request = self._transcript.continuation(self._stream.seed)
        except Exception as error:
            self.end(error)

    async def _place(self, lost: list[Link]) -> Link | None:
        """Offers the request until a replica has it. Returns that replica if it is lost before the reply ends."""
        deadline = asyncio.get_running_loop().time() + FAILOVER_SECONDS
        passed = lost[-1:]  # the replica just lost may still be listed as up
        refusal: Exception = UnavailableError(NO_REPLICA)
        while True:
            while link := choose((link for link in self._live() if link not in passed), self._affinity):
                passed.append(link)
                try:
                    await self._exchange(link)
                    return None
                except OverloadedError as error:
                    refusal = error
                except UnreachableError:
                    continue
                except wire.GONE:
                    return link
            if not self._stream or asyncio.get_running_loop().time() > deadline:
                raise refusal
            await asyncio.sleep(_RETRY_SECONDS)
            passed = []

    async def _exchange(self, link: Link) -> None:
        async with link.connect(msgspec.json.encode(self._request), self.choices) as (reader, self._writer):
            accepted = await wire.receive(reader)
            assert isinstance(accepted, Accepted)
            if not self._stream:
                self._stream = Stream(accepted.seed, accepted.guide, self.choices, self._pass_on)
                self.accepted.set_result(self._stream)
            elif self._stream.paused:
                self._pass_on(self._stream)
            while not self._stream.ended:
                progress = await wire.receive(reader)
                assert isinstance(progress, Progress)
                if event := self._transcript.record(progress.event):
                    self._stream.put(event)

    def _pass_on(self, stream: Stream) -> None:
        """Tells the replica what the reader has done."""
        if stream.ended:
            self.task.cancel()
        elif self._writer and not self._writer.is_closing():
            self._writer.write(wire.PAUSE if stream.paused else wire.RESUME)
