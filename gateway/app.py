"""Every route, in one ASGI app."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp

from gateway.completions import routes as completions
from gateway.http.access import guarded
from gateway.http.dialects import dialect_of
from gateway.http.errors import ApiError, as_api_error
from gateway.http.root_path import also_under
from gateway.http.service import Service
from gateway.messages import routes as messages
from gateway.responses import routes as responses
from gateway.site import demo
from gateway.site.about import About


def create_app(service: Service) -> ASGIApp:
    about, config = About(service), service.config
    public = [
        Route("/health", about.health),
        Route("/version", about.version),
        Route("/metrics", about.metrics),
        *demo.routes(),
    ]
    if not config.disable_fastapi_docs:
        public.append(Route("/openapi.json", about.openapi, include_in_schema=False))
    routes: list[BaseRoute] = [
        *completions.routes(service),
        *responses.routes(service),
        *messages.routes(service),
        Route("/v1/models", about.models),
        Route("/v1/models/{model:path}", about.model),
        *public,
    ]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _no_route, ApiError: _refusal})
    app.state.public_paths = {route.path for route in public}
    app.router.redirect_slashes = not config.prefix  # behind a proxy, its redirects would lose the prefix
    return also_under(config.prefix, guarded(app, config, app.state.public_paths))


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    refusal = ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}")
    refusal.headers.update(error.headers or {})
    return await _refusal(request, refusal)


async def _refusal(request: Request, error: Exception) -> Response:
    return dialect_of(request.scope).response(as_api_error(error))
