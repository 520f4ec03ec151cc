"""Health, version, metrics, the OpenAPI document and the list of models."""

import time

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.requests import Request
from starlette.responses import Response

from asyncspec import __version__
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
