"""Sends a round to one server at a time."""

import asyncio
import secrets

import aiohttp
from tqdm import tqdm

from loadtest.benchmark.plan import Case, Load, Round
from loadtest.client import Server, chat, served_model
from loadtest.reply import Reply
from loadtest.workload import Body, ask

_WARM_UP = ask("Count from one to ten.", max_tokens=8)
_WARM_UP_FORMAT = {"type": "json_schema", "json_schema": {"name": "warm_up", "schema": {"type": "array"}}}


class Servers:
    def __init__(self, session: aiohttp.ClientSession, servers: list[Server]) -> None:
        self._session = session
        self._servers = servers

    @classmethod
    async def warmed_up(cls, session: aiohttp.ClientSession, servers: list[Server]) -> "Servers":
        return cls(session, [await _prepare(session, server) for server in servers])

    async def play(self, case: Case, number: int, rate: float | None) -> dict[str, list[Reply]]:
        replies: dict[str, list[Reply]] = {server.name: [] for server in self._servers}
        for server in reversed(self._servers) if number % 2 else self._servers:  # so that drift favours nobody
            title = f"{case.title(number)}, {server.name}"
            replies[server.name] = await _run_round(self._session, server, case.rounds[number], case.load, rate, title)
        return replies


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
