"""A POST route: JSON in, and JSON or an event stream out. The work ends when the client leaves."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Generic

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from gateway.http.buffers import REFUSAL
from gateway.http.dialects import dialect_of
from gateway.http.errors import CLIENT_LEFT, ApiError, json_response
from gateway.http.job import Job, admit
from gateway.http.long_json import LongJson
from gateway.http.parsing import Body, convert, parse_object
from gateway.http.service import Service
from gateway.http.sse import send_frames


class Endpoint(Generic[Body]):
    """An ASGI app. The handler returns a reply to encode, a LongJson, or an async iterator of `sse.frame`s.

    `body` and `reply` are the types that the OpenAPI document shows.
    """

    def __init__(
        self, service: Service, handler: Callable[[Job, Body], Awaitable[object]], body: type[Body], reply: object
    ) -> None:
        self.service = service
        self.handler = handler
        self.body = body
        self.reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        config, dialect = self.service.config, dialect_of(scope)
        try:
            with admit(self.service, scope["path"]) as job:
                headers = dialect.id_headers(job.id)
                body = convert(
                    parse_object(await _read(Request(scope, receive), job), config.max_json_depth), self.body
                )
                async with _while_connected(receive):
                    reply = await self.handler(job, body)
                    if isinstance(reply, AsyncIterator):
                        failure = await send_frames(send, reply, dialect, job.id, config.keep_alive_seconds)
                        job.error = failure or job.error
                    elif isinstance(reply, LongJson):
                        await reply.send(send, headers)
                    else:
                        await json_response(reply, headers=headers)(scope, receive, send)
        except ApiError as error:
            if error.status != CLIENT_LEFT:
                await dialect.response(error)(scope, receive, send)


async def _read(request: Request, job: Job) -> bytes:
    config = job.service.config
    too_large = ApiError(413, f"The request is larger than {config.max_body_bytes} bytes.", code="request_too_large")
    if int(request.headers.get("content-length", "").lstrip("0") or 0) > config.max_body_bytes:
        raise too_large
    chunks: list[bytes] = []
    size, more = 0, True
    try:
        async with job.unless_cut(), asyncio.timeout(config.stall_seconds):
            while more:
                message = await request.receive()
                if message["type"] == "http.disconnect":
                    raise ApiError(CLIENT_LEFT, "The client left.")
                if refusal := getattr(request.state, REFUSAL, None):
                    raise refusal
                chunks.append(message.pop("body", b""))
                if (size := size + len(chunks[-1])) > config.max_body_bytes:
                    raise too_large
                more = message.get("more_body", False)
        return b"".join(chunks)
    except TimeoutError:
        raise ApiError(408, f"The request did not arrive within {config.stall_seconds:g} seconds.") from None
    finally:
        chunks.clear()  # an error's traceback would keep them until the next garbage collection


@asynccontextmanager
async def _while_connected(receive: Receive) -> AsyncIterator[None]:
    """Cancels the block when the client disconnects, which Starlette leaves to its handlers."""
    deadline = asyncio.timeout(None)

    async def watch() -> None:
        await receive()  # the body has been read, so this can only be the disconnect
        deadline.reschedule(0)

    try:
        async with deadline:
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        if not deadline.expired():
            raise
        raise ApiError(CLIENT_LEFT, "The client left.") from None
