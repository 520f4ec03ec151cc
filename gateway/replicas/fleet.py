"""The ingress's side: all the replicas, as one engine."""

import asyncio
from collections.abc import Awaitable, Callable

from msgspec.structs import fields

from asyncspec.engine.loading import EngineInfo
from asyncspec.engine.stream import Stream
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import OverloadedError, UnavailableError
from asyncspec.types.events import Stats
from asyncspec.types.request import Request
from gateway.http.errors import logger
from gateway.replicas.link import Link
from gateway.replicas.relay import NO_REPLICA, Relay
from gateway.replicas.wire import Address

Finder = Callable[[], Awaitable[list[Address]]]  # the replicas that are running now

_SEARCH_SECONDS = 2.0
_GAUGES = ("running", "waiting", "pages_used", "pages_total", "page_bytes", "state_bytes")
_COUNTERS = [field.name for field in fields(Stats) if field.type is int and field.name not in _GAUGES]


class Fleet:
    info: EngineInfo  # of one replica; known once `start` has returned

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self._links: dict[Address, Link] = {}  # dead replicas stay, so that the summed counters never fall
        self._following: dict[Link, asyncio.Task[None]] = {}
        self._relays: set[Relay] = set()

    async def start(self, find: Finder) -> None:
        """Returns once a replica is up."""
        self._searching = asyncio.create_task(self._search(find))
        while not (reports := [link.report for link in self.live() if link.report]):
            await asyncio.wait([self._searching], timeout=0.05)
            if self._searching.done():
                self._searching.result()
        self.info = reports[0].info

    def live(self) -> list[Link]:
        return [link for link in self._following if link.up]

    @property
    def healthy(self) -> bool:
        return bool(self.live())

    def check_capacity(self) -> None:
        if not (replicas := len(self.live())):
            raise UnavailableError(NO_REPLICA)
        queue, choices = self.config.max_waiting_requests, sum(relay.choices for relay in self._relays)
        if queue is not None and choices >= replicas * (self.info.max_sequences + queue):
            raise OverloadedError("The queue is full.")

    async def submit(self, request: Request) -> Stream:
        self.check_capacity()
        relay = Relay(request, self.live)
        self._relays.add(relay)
        relay.task.add_done_callback(lambda _: self._relays.remove(relay))
        try:
            return await relay.accepted
        except asyncio.CancelledError:
            relay.end()
            raise

    def stats(self) -> Stats:
        """Sums, as of each replica's latest report."""
        total, replicas = Stats(), len(self.live())
        for link in self._links.values():
            if stats := link.report and link.report.stats:
                for name in (*_COUNTERS, *_GAUGES) if link.up else _COUNTERS:
                    setattr(total, name, getattr(total, name) + getattr(stats, name))
                total.speculation.add(stats.speculation)
                total.draft_length += stats.draft_length / replicas if link.up else 0
        return total

    async def close(self) -> None:
        for relay in self._relays:
            relay.end(UnavailableError("The engine has been shut down."))
        watchers = [self._searching, *self._following.values()]
        for task in watchers:
            task.cancel()
        await asyncio.wait([*watchers, *(relay.task for relay in self._relays)])

    async def _search(self, find: Finder) -> None:
        while True:
            for address in await find():
                link = self._links.setdefault(address, Link(address))
                if link not in self._following:
                    self._following[link] = asyncio.create_task(self._follow(link))
            await asyncio.sleep(_SEARCH_SECONDS)

    async def _follow(self, link: Link) -> None:
        await link.follow()
        del self._following[link]
        logger.warning(f"The replica at {link.address.host} port {link.address.port} is down; {len(self.live())} up.")
