"""Server-sent events."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from starlette.datastructures import Headers
from starlette.types import Send

from gateway.http.dialects import Dialect
from gateway.http.errors import ApiError, as_api_error

WireEvent = dict[str, Any]  # as a client gets it, with its name under "type"

DONE = b"data: [DONE]\n\n"

_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache, no-transform",
    "x-accel-buffering": "no",
}
_encode = msgspec.json.Encoder().encode


def frame(data: object, event: str | None = None) -> bytes:
    line = b"data: %b\n\n" % _encode(data)
    return b"event: %b\n%b" % (event.encode(), line) if event else line


async def named_frames(steps: AsyncIterator[list[WireEvent]]) -> AsyncIterator[bytes]:
    """One write for each step."""
    async for events in steps:
        yield b"".join(frame(event, event["type"]) for event in events)


async def send_frames(
    send: Send, frames: AsyncIterator[bytes], dialect: Dialect, request_id: str, keep_alive_seconds: float
) -> ApiError | None:
    """Sends a whole response. A failure after the headers becomes its last event, and is returned."""
    silent = True

    async def write(data: bytes, more: bool = True) -> None:
        await send({"type": "http.response.body", "body": data, "more_body": more})

    async def keep_alive() -> None:  # one timer for the stream is cheaper than a timeout for each frame
        nonlocal silent
        while True:
            silent = True
            await asyncio.sleep(keep_alive_seconds / 2)
            if silent:
                await write(dialect.keep_alive)

    headers = Headers(_HEADERS | dialect.id_headers(request_id))
    await send({"type": "http.response.start", "status": 200, "headers": headers.raw})
    timer = asyncio.create_task(keep_alive())
    failure = None
    try:
        async for data in frames:
            silent = False
            await write(data)
    except Exception as error:
        failure = as_api_error(error)
    finally:
        timer.cancel()
    await write(frame(dialect.error_body(failure, request_id), dialect.error_event) if failure else b"", more=False)
    return failure
