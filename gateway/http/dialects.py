"""How an error, a request's id and a silence are written: OpenAI's way, or Anthropic's for its routes."""

import re
from typing import Literal

from msgspec import Struct
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Scope

from gateway.http.errors import REQUEST_ID, ApiError, ErrorBody, json_response

_ANTHROPIC_ID = "request-id"
ID_HEADERS = (REQUEST_ID, _ANTHROPIC_ID)

_ANTHROPIC_TYPES = {
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}  # for any other status, the type is the same as OpenAI's


class AnthropicErrorCode(Struct):
    error_code: str


class AnthropicErrorDetail(Struct, omit_defaults=True):
    type: str
    message: str
    details: AnthropicErrorCode | None = None


class AnthropicErrorBody(Struct):
    type: Literal["error"]
    error: AnthropicErrorDetail
    request_id: str | None


class Dialect:
    """OpenAI's."""

    error_type: type[Struct] = ErrorBody
    error_event: str | None = None
    keep_alive = b": keep-alive\n\n"

    def id_headers(self, request_id: str) -> dict[str, str]:
        return {REQUEST_ID: request_id}

    def error_body(self, error: ApiError, request_id: str | None) -> Struct:
        return ErrorBody(error.detail)

    def response(self, error: ApiError) -> Response:
        request_id = error.headers.get(REQUEST_ID)
        headers = error.headers | (self.id_headers(request_id) if request_id else {})
        return json_response(self.error_body(error, request_id), error.status, headers)


class _Anthropic(Dialect):
    error_type = AnthropicErrorBody
    error_event = "error"
    keep_alive = b'event: ping\ndata: {"type":"ping"}\n\n'

    def id_headers(self, request_id: str) -> dict[str, str]:
        return dict.fromkeys(ID_HEADERS, request_id)

    def error_body(self, error: ApiError, request_id: str | None) -> Struct:
        kind = _ANTHROPIC_TYPES.get(error.status, error.detail.type)
        details = AnthropicErrorCode(error.detail.code) if error.detail.code else None
        return AnthropicErrorBody("error", AnthropicErrorDetail(kind, error.detail.message, details), request_id)


OPENAI, ANTHROPIC = Dialect(), _Anthropic()


def dialect_at(path: str) -> Dialect:
    """The path may have a prefix, and a query."""
    return ANTHROPIC if re.search(r"/v1/messages($|[/?])", path) else OPENAI


def dialect_of(scope: Scope) -> Dialect:
    """Both APIs list their models at one path, and there a header tells their clients apart."""
    if "/v1/models" in scope["path"] and "anthropic-version" in Headers(scope=scope):
        return ANTHROPIC
    return dialect_at(scope["path"])
