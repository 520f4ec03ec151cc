"""Every failure as OpenAI would report it: a status and an `error` object."""

import logging

import msgspec
from msgspec import Struct
from starlette.responses import Response

from asyncspec.types.errors import EngineError, OverloadedError, RequestError, UnavailableError

logger = logging.getLogger("asyncspec")

REQUEST_ID = "x-request-id"  # the header
CLIENT_LEFT = 499  # nginx's status for it

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}
_HEADERS[504] = {"x-should-retry": "false"}  # OpenAI's clients would otherwise send the request twice more


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(Struct):
    error: ErrorDetail


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = dict(_HEADERS.get(status, {}))
        kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.detail = ErrorDetail(message, kind, param, code)


def as_api_error(error: Exception) -> ApiError:
    """An unexpected error is logged, and the client learns nothing of it."""
    match error:
        case ApiError():
            return error
        case RequestError():
            return ApiError(400, str(error), param=error.param)
        case OverloadedError():
            return ApiError(429, str(error), code="queue_full")
        case UnavailableError():
            return ApiError(503, str(error), code="unavailable")
        case EngineError():
            return ApiError(500, str(error), code="engine_error")
    logger.error("A request failed unexpectedly.", exc_info=error)
    return ApiError(500, "The server failed on this request; its log has the cause.", code="internal_error")


def json_response(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, media_type="application/json")
