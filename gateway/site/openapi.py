"""The OpenAPI document, made from the routes and their msgspec types."""

from collections.abc import Collection, Iterable
from typing import Any

import msgspec
from starlette.routing import BaseRoute, Route

from asyncspec import __version__
from gateway.http.dialects import dialect_at
from gateway.http.endpoint import Endpoint

_KEYS = {
    "key": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def document(routes: Iterable[BaseRoute], public_paths: Collection[str]) -> dict[str, Any]:
    shown = [route for route in routes if isinstance(route, Route) and route.include_in_schema]
    endpoints = [route.endpoint for route in shown if isinstance(route.endpoint, Endpoint)]
    errors = dict.fromkeys(dialect_at(route.path).error_type for route in shown)
    types = [*errors, *(kind for endpoint in endpoints for kind in (endpoint.body, endpoint.reply))]
    references, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    content = {kind: {"application/json": {"schema": schema}} for kind, schema in zip(types, references, strict=True)}

    paths: dict[str, dict[str, Any]] = {}
    for route in shown:
        operation = _operation(route, content)
        operation["security"] = [] if route.path in public_paths else [{name: []} for name in _KEYS]
        methods = sorted((route.methods or set()) - {"HEAD"})
        paths.setdefault(route.path_format, {}).update({method.lower(): operation for method in methods})
    return {
        "openapi": "3.1.0",
        "info": {"title": "asyncspec", "version": __version__},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": _KEYS},
    }


def _operation(route: Route, content: dict[object, dict[str, Any]]) -> dict[str, Any]:
    success: dict[str, Any] = {"description": "Success."}
    failure = {"description": "An error.", "content": content[dialect_at(route.path).error_type]}
    operation: dict[str, Any] = {
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in route.param_convertors
        ],
        "responses": {"200": success, "default": failure},
    }
    if isinstance(endpoint := route.endpoint, Endpoint):
        operation["requestBody"] = {"required": True, "content": content[endpoint.body]}
        events: dict[str, Any] = {"text/event-stream": {}} if "stream" in endpoint.body.__struct_fields__ else {}
        success["content"] = content[endpoint.reply] | events
    return operation
