"""Who may use the server: the Host and Origin headers, and the API key, for HTTP and WebSocket alike."""

import base64
import hmac
import ipaddress
from collections.abc import Awaitable, Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.http.dialects import ID_HEADERS, dialect_of
from gateway.http.errors import ApiError, logger
from gateway.settings import GatewayConfig

# A browser cannot set a WebSocket's headers, so it offers two subprotocols: this one, and the prefix with its key.
SUBPROTOCOL = "asyncspec"
_KEY_PREFIX = "bearer."


def guarded(app: ASGIApp, config: GatewayConfig, public_paths: Collection[str]) -> ASGIApp:
    """The key is checked inside the CORS layer: a preflight carries none, and a page should be able to read a 401."""
    origins = [origin.lower().rstrip("/") for origin in config.allowed_origins]
    app = _KeyGuard(app, config.api_keys, public_paths)
    if origins:
        app = CORSMiddleware(
            app,
            origins,
            allow_methods=config.allowed_methods or ["*"],
            allow_headers=config.allowed_headers or ["*"],
            allow_credentials=config.allow_credentials,
            expose_headers=[*ID_HEADERS, "retry-after"],
        )
    return _SiteGuard(app, config, origins)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


class _SiteGuard:
    """Refuses requests from other sites' pages. The Host header is checked too, against DNS rebinding."""

    def __init__(self, app: ASGIApp, config: GatewayConfig, origins: list[str]) -> None:
        self._app = app
        self._origins = origins
        self._hosts = [_hostname(host) for host in config.allowed_hosts]
        self._any_host = "*" in self._hosts or not (self._hosts or is_loopback(config.host))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin", "").lower()
        if not (self._any_host or is_loopback(name := _hostname(host)) or name in self._hosts):
            error = ApiError(403, "This Host header is not allowed; see --allowed-hosts.", code="host_not_allowed")
        elif origin and origin.partition("://")[2] != host and not {origin, "*"} & {*self._origins}:
            error = ApiError(403, "This origin is not allowed; see --allowed-origins.", code="origin_not_allowed")
        else:
            await self._app(scope, receive, send)
            return
        await _refuse(error, scope, receive, send)


class _KeyGuard:
    """Any one of the keys lets a request in. With none, all are let in."""

    def __init__(self, app: ASGIApp, keys: Collection[str], public_paths: Collection[str]) -> None:
        self._app = app
        self._keys = [key.strip().encode() for key in keys]
        self._subprotocols = [_KEY_PREFIX.encode() + base64.urlsafe_b64encode(key).rstrip(b"=") for key in self._keys]
        self._public_paths = public_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._keys and scope["path"] not in self._public_paths and not self._has_key(scope):
            error = ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")
            await _refuse(error, scope, receive, send)
        else:
            offered = SUBPROTOCOL in scope.get("subprotocols", ())
            await self._app(scope, receive, _naming_subprotocol(send) if offered else send)

    def _has_key(self, scope: Scope) -> bool:
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = [headers.get("x-api-key", ""), token if scheme.lower() == "bearer" else ""]
        if any(_is_among(key.strip().encode("latin-1"), self._keys) for key in given if key):
            return True
        return any(_is_among(offer.encode(), self._subprotocols) for offer in scope.get("subprotocols", ()))


def _is_among(given: bytes, secrets: list[bytes]) -> bool:
    return any(hmac.compare_digest(given, secret) for secret in secrets)


def _naming_subprotocol(send: Send) -> Send:
    """A browser closes the socket unless the server picks one of its offers."""

    def send_named(message: Message) -> Awaitable[None]:
        return send({**message, "subprotocol": SUBPROTOCOL} if message["type"] == "websocket.accept" else message)

    return send_named


def _hostname(authority: str) -> str:
    try:
        return urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return ""


async def _refuse(error: ApiError, scope: Scope, receive: Receive, send: Send) -> None:
    logger.info(f"status={error.status} code={error.detail.code}")
    response = dialect_of(scope).response(error)
    await response(scope, receive, send)  # Starlette sends it in place of a WebSocket's handshake too
