"""Well-formed clients that each want more than a share of one resource."""

import asyncio
import random
import secrets
from collections.abc import Callable, Coroutine
from contextlib import closing, suppress
from functools import partial

from msgspec import Struct

from loadtest.checks.monitor import ServerMonitor
from loadtest.workload import Body, ask

Run = Callable[[ServerMonitor, set[int]], Coroutine[None, None, None]]  # it adds the statuses that it gets

_CHAT, _TEXT = "/v1/chat/completions", "/v1/completions"
_STORY = "Tell a long story."
_AMBIGUOUS = "start: s\ns: s s | s s s | /[a-z ]/"  # every way to split a text is a parse
_UPLOAD_BYTES = 4_000_000


class GreedyClient(Struct, frozen=True):
    title: str
    run: Run
    statuses: frozenset[int] = frozenset([200])
    guided_probe: bool = False  # whether the request beside it has a regex to compile


async def _post(path: str, body: Body, monitor: ServerMonitor, statuses: set[int]) -> None:
    async with monitor.session.post(monitor.server.route(path), json=body) as response:
        statuses.add(response.status)
        async for _ in response.content.iter_any():
            pass


async def _unfinished_uploads(monitor: ServerMonitor, statuses: set[int]) -> None:
    head, piece = monitor.head(_CHAT, _UPLOAD_BYTES + 1), b" " * (_UPLOAD_BYTES // 100)

    async def upload() -> None:
        reader, writer = await monitor.connect()
        with closing(writer), suppress(ConnectionError):
            for data in [head, *[piece] * 100]:
                writer.write(data)
                await writer.drain()
                await asyncio.sleep(0)  # or the stream beside it would pause in this process, and not in the server
            statuses.update(map(int, (await reader.readline()).split()[1:2]))

    await asyncio.gather(*(upload() for _ in range(500)))


async def _slow_schemas(monitor: ServerMonitor, statuses: set[int]) -> None:
    def body() -> Body:
        text = {"type": "string", "maxLength": 100}
        schema = {"type": "object", "properties": {secrets.token_hex(4): text for _ in range(8)}}
        return ask("Hi", max_tokens=1, guided_json=schema, guided_decoding_backend="outlines")

    await asyncio.gather(*(_post(_CHAT, body(), monitor, statuses) for _ in range(48)))


def _words(count: int) -> str:
    return " ".join(random.Random(0).choices(["north", "river", "stone", "under", "eight", "lamps"], k=count))


def _stories(count: int) -> list[str]:
    return [f"Story number {number}. Once upon a time" for number in range(count)]


_PREDICTED = {"prompt": _stories(63), "max_tokens": 64, "prediction": {"type": "content", "content": _words(100_000)}}
GREEDY = {
    "choices": GreedyClient("n: 128", partial(_post, _CHAT, ask(_STORY, n=128, temperature=1))),
    "prompts": GreedyClient("100 prompts", partial(_post, _TEXT, {"prompt": _stories(100), "max_tokens": None})),
    "prediction": GreedyClient("63 prompts and a prediction of 600 KB", partial(_post, _TEXT, _PREDICTED)),
    "echo": GreedyClient(
        "echo with logprobs, 2,000 tokens and n: 128",
        partial(_post, _TEXT, {"prompt": _words(2000), "n": 128, "max_tokens": 1, "echo": True, "logprobs": 5}),
    ),
    "logprobs": GreedyClient(
        "Unstreamed top_logprobs with n: 128",
        partial(_post, _CHAT, ask(_STORY, n=128, max_tokens=64, temperature=1, logprobs=True, top_logprobs=20)),
    ),
    "grammar": GreedyClient(
        "An ambiguous grammar with n: 48",
        partial(_post, _CHAT, ask(_STORY, n=48, temperature=1, guided_grammar=_AMBIGUOUS)),
        frozenset([200, 500]),
    ),
    "uploads": GreedyClient("500 unfinished uploads of 4 MB", _unfinished_uploads, frozenset([408, 429])),
    "schemas": GreedyClient("48 slow schemas under Outlines", _slow_schemas, frozenset([200, 400, 429, 503]), True),
}
