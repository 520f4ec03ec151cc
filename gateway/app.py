"""Every route, in one ASGI app."""

import time

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp

from asyncspec import __version__
from gateway import openapi, page, tokens
from gateway.access import guarded
from gateway.completions.chat import ChatChoice, ChatRequest, create_chat_completion
from gateway.completions.reply import Reply
from gateway.completions.text import TextChoice, TextRequest, create_completion
from gateway.endpoint import Endpoint
from gateway.errors import ApiError, as_api_error, json_response
from gateway.responses import routes as responses
from gateway.service import Service


def create_app(service: Service) -> ASGIApp:
    about = _About(service)
    public = [
        Route("/health", about.health),
        Route("/version", about.version),
        Route("/metrics", about.metrics),
        Route("/openapi.json", about.openapi, include_in_schema=False),
        *page.routes(),
    ]
    posts: dict[str, ASGIApp] = {
        "/v1/chat/completions": Endpoint(service, create_chat_completion, ChatRequest, Reply[ChatChoice]),
        "/v1/completions": Endpoint(service, create_completion, TextRequest, Reply[TextChoice]),
        "/tokenize": Endpoint(service, tokens.tokenize, tokens.TokenizeRequest, tokens.Tokenized),
        "/detokenize": Endpoint(service, tokens.detokenize, tokens.DetokenizeRequest, tokens.Detokenized),
    }
    routes: list[BaseRoute] = [
        *(Route(path, endpoint, methods=["POST"]) for path, endpoint in posts.items()),
        *responses.routes(service),
        Route("/v1/models", about.models),
        Route("/v1/models/{model:path}", about.model),
        *public,
    ]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _no_route, ApiError: _refusal})
    app.state.public_paths = {route.path for route in public}
    return guarded(app, service.config, app.state.public_paths)


class _About:
    """The routes that describe the server."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._started = int(time.time())

    async def health(self, request: Request) -> Response:
        self._service.check_health()
        return json_response({"status": "ok"})

    async def version(self, request: Request) -> Response:
        return json_response({"version": __version__})

    async def metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._service.meters.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def openapi(self, request: Request) -> Response:
        return json_response(openapi.document(request.app.routes, request.app.state.public_paths))

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self._card(name) for name in self._service.model_names]})

    async def model(self, request: Request) -> Response:
        return json_response(self._card(self._service.model_name(request.path_params["model"])))

    def _card(self, name: str) -> dict[str, object]:
        context = self._service.engine.info.max_model_len
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "asyncspec",
            "max_model_len": context,
        }


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    response = ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}").response()
    response.headers.update(error.headers or {})
    return response


async def _refusal(request: Request, error: Exception) -> Response:
    return as_api_error(error).response()
