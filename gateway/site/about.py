"""Health, version, metrics, the OpenAPI document and the list of models."""

import time
from datetime import UTC, datetime

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.requests import Request
from starlette.responses import Response

from asyncspec import __version__
from gateway.http.dialects import ANTHROPIC, dialect_of
from gateway.http.errors import json_response
from gateway.http.service import Service
from gateway.site import openapi


class About:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._started = int(time.time())

    async def health(self, request: Request) -> Response:
        self._service.check_health()
        return json_response({"status": "ok"})

    async def version(self, request: Request) -> Response:
        return json_response({"version": __version__})

    async def metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._service.prometheus.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def openapi(self, request: Request) -> Response:
        document = openapi.document(request.app.routes, request.app.state.public_paths)
        prefix = self._service.config.prefix
        return json_response(document | {"servers": [{"url": prefix}]} if prefix else document)

    async def models(self, request: Request) -> Response:
        names = self._service.model_names
        page: dict[str, object] = {"object": "list", "data": [self._card(name, request) for name in names]}
        if dialect_of(request.scope) is ANTHROPIC:
            page |= {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return json_response(page)

    async def model(self, request: Request) -> Response:
        return json_response(self._card(self._service.model_name(request.path_params["model"]), request))

    def _card(self, name: str, request: Request) -> dict[str, object]:
        context = self._service.engine.info.max_model_len
        card = {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "asyncspec",
            "max_model_len": context,
        }
        if dialect_of(request.scope) is ANTHROPIC:
            card |= {"type": "model", "display_name": name, "lifecycle": "active", "max_input_tokens": context - 1}
            card["created_at"] = datetime.fromtimestamp(self._started, UTC)
        return card
