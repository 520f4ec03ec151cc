"""A server that speaks OpenAI's API, through the standard library."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from http.client import HTTPException
from ssl import SSLCertVerificationError
from typing import Any, BinaryIO
from urllib.error import HTTPError, URLError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

import msgspec
from msgspec import Struct

from asyncspec.types.errors import StartupError

_LIST_SECONDS = 30  # for the list of models; a reply may wait in a queue for any time


class RemoteError(Exception):
    """The server is absent, refuses or fails. The message may quote it."""


class Delta(Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class Choice(Struct):
    delta: Delta = msgspec.field(default_factory=Delta)
    text: str | None = None
    finish_reason: str | None = None


class Usage(Struct):
    completion_tokens: int = 0


class Chunk(Struct):
    choices: list[Choice] = []
    usage: Usage | None = None
    error: Any = None


class _Model(Struct):
    id: str


class _Models(Struct):
    data: list[_Model]


class Remote:
    def __init__(self, url: str, key: str | None) -> None:
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isascii()
        except ValueError:
            valid = False
        if not valid:
            raise StartupError(f"--url must look like http://localhost:8000/v1, not {url!r}.")
        if key and not (key.isascii() and key.isprintable()):
            raise StartupError("The API key must be printable ASCII.")
        self._url = url.rstrip("/") + ("" if parts.path.strip("/") else "/v1")
        self._key = key

    def first_model(self) -> str:
        with self._open("models", None, _LIST_SECONDS) as response:
            models = msgspec.json.decode(response.read(), type=_Models).data
        if not models:
            raise RemoteError(f"The server at {self._url} lists no model.")
        return models[0].id

    def stream(self, route: str, body: dict[str, Any]) -> Generator[Chunk, None, None]:
        """Closing it ends the request."""
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        with self._open(route, msgspec.json.encode(body), None) as response:
            for line in response:
                field, _, data = line.strip().partition(b":")
                if field != b"data":
                    continue
                if data.strip() == b"[DONE]":
                    return
                if (chunk := msgspec.json.decode(data, type=Chunk)).error:
                    raise RemoteError(f"The server failed: {_message(data) or chunk.error}")
                yield chunk
        raise RemoteError(f"The server at {self._url} broke off its reply.")

    @contextmanager
    def _open(self, route: str, data: bytes | None, timeout: float | None) -> Iterator[BinaryIO]:
        request = Request(f"{self._url}/{route}", data, {"Content-Type": "application/json"})
        if self._key:
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        try:
            try:
                with urlopen(request, timeout=timeout) as response:
                    yield response
            except HTTPError as error:
                with error:
                    cause = _message(error.read()) or f"{error.reason}."
                advice = " Give it with --api-key." if error.code == 401 else ""
                if error.code == 404 and not self._url.endswith("/v1"):
                    advice = "; --url usually ends in /v1."
                raise RemoteError(f"{request.full_url} answered {error.code}: {cause}{advice}") from None
        except URLError as error:
            if isinstance(error.reason, SSLCertVerificationError):
                raise RemoteError(
                    f"The certificate of {self._url} is refused ({error.reason.verify_message}); "
                    "to trust one of your own, set SSL_CERT_FILE to its file."
                ) from None
            cause = getattr(error.reason, "strerror", None) or str(error.reason)
            raise RemoteError(f"No server answers at {self._url} ({cause}); start one, or give --url.") from None
        except (OSError, HTTPException):
            raise RemoteError(f"The server at {self._url} broke off its reply.") from None
        except (msgspec.DecodeError, UnicodeError):
            raise RemoteError(f"The server at {self._url} does not speak OpenAI's API; check --url.") from None


def _message(data: bytes) -> str | None:
    """Of an error in OpenAI's shape."""
    try:
        return str(msgspec.json.decode(data)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return None
