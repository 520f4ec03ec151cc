"""The WebSocket mode: many responses on one socket. A lane runs its requests in order, and lanes run in parallel.

Nothing is queued on the way out. A lane waits for each send, so a client that stops reading pauses its requests.
"""

import asyncio
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

import msgspec
from msgspec import Struct
from starlette.websockets import WebSocket, WebSocketDisconnect

from asyncspec.types.errors import RequestError
from gateway.http.errors import ApiError, as_api_error
from gateway.http.job import Job, admit
from gateway.http.parsing import convert, parse_object
from gateway.http.service import Service
from gateway.http.sse import WireEvent
from gateway.responses.request import ResponseRequest
from gateway.responses.start import response_id, start_response
from gateway.responses.store import Store

MAX_REQUESTS = 256  # on one socket, running or waiting
MAX_LANE_NAME = 256


class ClientEvent(Struct):
    type: Literal["response.create", "response.cancel"]
    response_id: str | None = None


@dataclass(eq=False)
class LaneRequest:
    """A request in a lane. The first in each lane is running."""

    document: dict[str, Any]
    size: int
    job: Job | None = None
    cancelled: bool = False


class Connection:
    def __init__(self, service: Service, store: Store, socket: WebSocket) -> None:
        self._service = service
        self._shared = store
        self._private = Store(service.config.max_body_bytes)
        self._socket = socket
        self._lanes: dict[str | None, deque[LaneRequest]] = {}  # only those with work
        self._tasks = asyncio.TaskGroup()

    async def serve(self) -> None:
        await self._socket.accept()
        try:
            async with self._tasks:
                while True:
                    if refusal := self._accept(await self._receive()):
                        await self._send(*refusal)
        except* WebSocketDisconnect:
            pass  # the task group has cancelled every lane
        finally:
            for request in chain(*self._lanes.values()):
                self._service.buffers.release(request)

    def _accept(self, data: str | bytes) -> tuple[str | None, WireEvent] | None:
        """Returns any refusal with its lane, so that the message is not held while that waits to be sent."""
        lane = None
        try:
            document = parse_object(data, self._service.config.max_json_depth)
            lane = _lane_of(document)
            event = convert({name: document.get(name) for name in ClientEvent.__struct_fields__}, ClientEvent)
            if event.type == "response.create":
                self._enqueue(lane, LaneRequest(document, len(data)))
            else:
                self._cancel(lane, event.response_id)
        except (ApiError, RequestError) as error:
            return lane, _error_event(as_api_error(error))
        return None

    def _enqueue(self, lane: str | None, request: LaneRequest) -> None:
        config = self._service.config
        sizes = [held.size for requests in self._lanes.values() for held in requests]
        if len(sizes) >= MAX_REQUESTS or sum(sizes) > config.max_body_bytes:
            raise ApiError(429, "This socket holds too many unfinished requests.", code="socket_queue_full")
        if lane not in self._lanes and len(self._lanes) >= config.max_lanes:
            message = f"A socket may have {config.max_lanes} busy lanes."
            raise ApiError(429, message, param="stream_id", code="too_many_lanes")
        refusals: list[ApiError] = []
        self._service.buffers.add(request, request.size, refusals.append)
        self._service.buffers.complete(request)
        if refusals:
            raise refusals.pop()
        if lane not in self._lanes:
            self._lanes[lane] = deque()
            self._tasks.create_task(self._run_lane(lane))
        self._lanes[lane].append(request)

    def _cancel(self, lane: str | None, wanted_id: str | None) -> None:
        for name, requests in self._lanes.items():
            request = requests[0]
            if (request.job and response_id(request.job) == wanted_id) if wanted_id else name == lane:
                request.cancelled = True
                if request.job:
                    request.job.close()
                return
        raise ApiError(400, "There is no such running response to cancel.", code="response_not_running")

    async def _run_lane(self, lane: str | None) -> None:
        requests = self._lanes[lane]
        while requests:
            try:
                await self._respond(lane, requests[0])
            except ApiError as error:
                await self._send(lane, _error_event(error))
            self._service.buffers.release(requests.popleft())
        del self._lanes[lane]

    async def _respond(self, lane: str | None, request: LaneRequest) -> None:
        with admit(self._service, self._socket.scope["path"]) as job, suppress(WebSocketDisconnect):
            renderer = await start_response(
                job, convert(request.document, ResponseRequest), self._shared, self._private
            )
            request.job = job
            if request.cancelled:
                job.close()
            async for events in renderer.steps():
                for event in events:
                    await self._send(lane, event)

    async def _receive(self) -> str | bytes:
        message = await self._socket.receive()
        if message["type"] == "websocket.disconnect":
            raise WebSocketDisconnect(message["code"])
        return message.get("text") or message.get("bytes") or ""

    async def _send(self, lane: str | None, event: WireEvent) -> None:
        text = msgspec.json.encode(event if lane is None else event | {"stream_id": lane}).decode()
        try:
            await self._socket.send_text(text)
        except RuntimeError:  # how Starlette and uvicorn say that the socket has already closed
            raise WebSocketDisconnect from None


def _error_event(error: ApiError) -> WireEvent:
    return {"type": "error", "status": error.status, "error": error.detail}


def _lane_of(document: dict[str, Any]) -> str | None:
    lane = document.get("stream_id")
    if lane is None or (isinstance(lane, str) and len(lane) <= MAX_LANE_NAME):
        return lane or None
    raise RequestError(f"stream_id must be a string of up to {MAX_LANE_NAME} characters.", "stream_id")
