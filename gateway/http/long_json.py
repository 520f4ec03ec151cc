"""A JSON reply with a list that is too long to hold in memory, and so is rendered as it is sent."""

import asyncio
from collections.abc import Callable, Iterable

import msgspec
from starlette.datastructures import Headers
from starlette.types import Send

ITEMS = msgspec.Raw(b"\0")  # stands for the list's items; no JSON holds this byte


class LongJson:
    def __init__(self, reply: object, items: Iterable[Callable[[], object]]) -> None:
        self._head, _, self._tail = msgspec.json.encode(reply).partition(bytes(ITEMS))
        self._items = items

    async def send(self, send: Send, headers: dict[str, str]) -> None:
        """Each item is rendered off the loop, once the client has taken the one before."""

        async def write(data: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        raw = Headers({"content-type": "application/json"} | headers).raw
        await send({"type": "http.response.start", "status": 200, "headers": raw})
        await write(self._head)
        for index, render in enumerate(self._items):
            await write(b"," * bool(index) + await asyncio.to_thread(_encoded, render))
        await write(self._tail, more=False)


def _encoded(render: Callable[[], object]) -> bytes:
    return msgspec.json.encode(render())
