"""What the checks share: a view of the server through /metrics, and the form of a finding."""

import asyncio
import resource
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import aiohttp
from msgspec import Struct
from prometheus_client.parser import text_string_to_metric_families

from loadtest.client import Server, chat
from loadtest.reply import Reply
from loadtest.workload import Body

_IDLE_DEADLINE = 30  # seconds


class Finding(Struct, frozen=True):
    claim: str
    measured: str
    holds: bool


class Reading(Struct, frozen=True):
    running: int
    waiting: int
    cache_usage: float  # 0 to 1
    preemptions: int
    tokens: int
    server_errors: int  # requests that ended with a 5xx status
    memory: float  # resident, in MB
    open_files: int


class ServerMonitor(Struct, frozen=True):
    session: aiohttp.ClientSession
    server: Server

    async def chat(self, body: Body) -> Reply:
        return await chat(self.session, self.server, body)

    async def get(self, path: str) -> str:
        async with self.session.get(self.server.route(path), raise_for_status=True) as response:
            return await response.text()

    async def connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        url = urlsplit(self.server.url)
        return await asyncio.open_connection(url.hostname, url.port or 80)

    def head(self, path: str, length: int) -> bytes:
        """Of a POST request, for a bare socket."""
        url = urlsplit(self.server.route(path))
        own = {"Host": url.netloc, "Content-Type": "application/json", "Content-Length": length}
        headers = [f"{name}: {value}" for name, value in {**own, **self.session.headers}.items()]
        return "\r\n".join([f"POST {url.path} HTTP/1.1", *headers, "", ""]).encode()

    async def read(self) -> Reading:
        samples = [s for family in text_string_to_metric_families(await self.get("/metrics")) for s in family.samples]
        values = {sample.name.removeprefix("asyncspec:"): sample.value for sample in samples}
        return Reading(
            running=int(values["num_requests_running"]),
            waiting=int(values["num_requests_waiting"]),
            cache_usage=values["kv_cache_usage_perc"],
            preemptions=int(values["num_preemptions_total"]),
            tokens=int(values["generation_tokens_total"]),
            server_errors=int(sum(s.value for s in samples if s.labels.get("status", "").startswith("5"))),
            memory=values["process_resident_memory_bytes"] / 1e6,
            open_files=int(values["process_open_fds"]),
        )

    @asynccontextmanager
    async def watch(self, interval: float) -> AsyncIterator[list[Reading]]:
        """A list that gets a reading before the block, one every `interval` seconds, and one after."""
        readings = [await self.read()]

        async def keep_reading() -> None:
            while True:
                await asyncio.sleep(interval)
                readings.append(await self.read())

        async with asyncio.TaskGroup() as group:
            reader = group.create_task(keep_reading())
            yield readings
            reader.cancel()
        readings.append(await self.read())

    async def await_idle(self) -> Finding:
        started = time.monotonic()
        while True:
            now, waited = await self.read(), time.monotonic() - started
            idle = not (now.running or now.waiting or now.cache_usage)
            if idle or waited > _IDLE_DEADLINE:
                state = f"{now.running + now.waiting} requests and {now.cache_usage:.1%} of pages after {waited:.1f} s"
                return Finding("Every page is free at the end", state, idle)
            await asyncio.sleep(0.1)


def allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(max(soft, count), hard), hard))
