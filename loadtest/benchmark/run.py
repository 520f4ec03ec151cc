"""Sends the planned rounds to one server at a time."""

import asyncio
import secrets
from collections.abc import AsyncIterator

import aiohttp
from tqdm import tqdm

from loadtest.benchmark.figures import Comparison, compare
from loadtest.benchmark.plan import Case, Load, Round
from loadtest.client import Server, chat, served_model
from loadtest.reply import Reply
from loadtest.workload import Body, ask

_WARM_UP = ask("Count from one to ten.", max_tokens=8)
_WARM_UP_FORMAT = {"type": "json_schema", "json_schema": {"name": "warm_up", "schema": {"type": "array"}}}


async def run(
    session: aiohttp.ClientSession, servers: list[Server], baseline: str, cases: list[Case]
) -> AsyncIterator[Comparison]:
    """Raises ReplyError at the first request that fails."""
    servers = [await _prepare(session, server) for server in servers]
    capacity: dict[str, float] = {}  # by workload: the baseline's best rate of requests, at any number of clients
    for case in cases:
        rate = _arrival_rate(case.load, capacity.get(case.workload, 0.0))
        replies: dict[str, list[list[Reply]]] = {server.name: [] for server in servers}
        for number, round_ in enumerate(case.rounds):
            for server in reversed(servers) if number % 2 else servers:  # so that drift favours nobody
                title = f"{case.workload}, {case.load}, round {number + 1}/{len(case.rounds)}, {server.name}"
                replies[server.name].append(await _run_round(session, server, round_, case.load, rate, title))
        comparison = compare(case, rate, replies, baseline)
        if rate is None:
            reached = comparison.results[baseline].figures["requests"].median
            capacity[case.workload] = max(reached, capacity.get(case.workload, 0.0))
        yield comparison


def _arrival_rate(load: Load, capacity: float) -> float | None:
    return {"clients": None, "rate": load.value, "capacity": load.value * capacity}[load.kind]


async def _prepare(session: aiohttp.ClientSession, server: Server) -> Server:
    """Learns the model's name, and has the server do its first-request work, guided and not."""
    if "model" not in server.extra:
        server = Server(server.name, server.url, server.extra | {"model": await served_model(session, server)})
    for body in _WARM_UP, _WARM_UP | {"response_format": _WARM_UP_FORMAT}:
        await chat(session, server, body | {"cache_salt": secrets.token_hex()})
    return server


async def _run_round(
    session: aiohttp.ClientSession, server: Server, round_: Round, load: Load, rate: float | None, title: str
) -> list[Reply]:
    salt = {"cache_salt": secrets.token_hex()}  # also new for each server, as two names may be one process
    clients = asyncio.Semaphore(len(round_.requests) if rate else int(load.value))

    async def send(body: Body, arrival: float) -> Reply:
        await asyncio.sleep(arrival / rate if rate else 0)
        async with clients:
            reply = await chat(session, server, body | salt)
        progress.update()
        return reply

    with tqdm(desc=title, total=len(round_.requests), unit="request", leave=None, mininterval=1) as progress:
        tasks = [asyncio.create_task(send(*pair)) for pair in zip(round_.requests, round_.arrivals, strict=True)]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
