"""The routes under /v1/responses."""

from collections.abc import AsyncIterator

from starlette.requests import Request
from starlette.responses import Response as HttpResponse
from starlette.routing import BaseRoute, Route, WebSocketRoute
from starlette.websockets import WebSocket

from gateway.http.endpoint import Endpoint
from gateway.http.errors import ApiError, json_response
from gateway.http.job import Job
from gateway.http.service import Service
from gateway.http.sse import named_frames
from gateway.responses.reply import Response
from gateway.responses.request import ResponseRequest
from gateway.responses.start import start_response
from gateway.responses.store import Store
from gateway.responses.websocket import Connection


def routes(service: Service) -> list[BaseRoute]:
    store = Store()

    async def create(job: Job, body: ResponseRequest) -> Response | AsyncIterator[bytes]:
        renderer = await start_response(job, body, store)
        if body.stream:
            return named_frames(renderer.steps())
        async for _ in renderer.steps():
            pass
        if job.error:
            raise job.error
        return renderer.response

    async def retrieve(request: Request) -> HttpResponse:
        entry = store.get(request.path_params["response_id"])
        if not entry:
            raise _missing()
        return HttpResponse(entry.response, media_type="application/json")

    async def delete(request: Request) -> HttpResponse:
        response_id = request.path_params["response_id"]
        if not store.pop(response_id):
            raise _missing()
        return json_response({"id": response_id, "object": "response", "deleted": True})

    async def connect(socket: WebSocket) -> None:
        await Connection(service, store, socket).serve()

    return [
        Route("/v1/responses", Endpoint(service, create, ResponseRequest, Response), methods=["POST"]),
        Route("/v1/responses/{response_id}", retrieve, methods=["GET"]),
        Route("/v1/responses/{response_id}", delete, methods=["DELETE"]),
        WebSocketRoute("/v1/responses", connect),
    ]


def _missing() -> ApiError:
    return ApiError(404, "There is no stored response with that id.", code="response_not_found")
