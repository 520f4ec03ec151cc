"""One chat request, over server-sent events or over the Responses WebSocket."""

import json
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

import websocket

from loadtest.client import SILENCE_LIMIT, STREAMING, Server
from loadtest.reply import Call, Reply, ReplyError
from loadtest.workload import Body

_KEY = os.environ.get("ASYNCSPEC_API_KEY")
_AUTHORIZATION = {"Authorization": f"Bearer {_KEY}"} if _KEY else {}
_RENAMED = {"messages": "input", "max_tokens": "max_output_tokens", "max_completion_tokens": "max_output_tokens"}
_FINISH_REASONS = {"response.completed": "stop", "response.incomplete": "length"}


@contextmanager
def post(server: Server, body: Body | bytes, withheld: int = 0) -> Iterator[HTTPConnection]:
    """Sends a chat request, but for its last `withheld` bytes. Leaving the block hangs up."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    url = urlsplit(server.route("/v1/chat/completions"))
    headers = _AUTHORIZATION | {"Content-Type": "application/json", "Content-Length": str(len(data))}
    connect = HTTPSConnection if url.scheme == "https" else HTTPConnection
    with closing(connect(url.netloc, timeout=SILENCE_LIMIT)) as connection:
        connection.request("POST", url.path, data[: len(data) - withheld], headers)
        yield connection


def response_of(connection: HTTPConnection, status: int = 200) -> HTTPResponse:
    response = connection.getresponse()
    if response.status != status:
        raise ReplyError(f"HTTP {response.status}, not {status}: {response.read(400).decode(errors='replace')}")
    return response


def chat_over_sse(server: Server, body: Body) -> Reply:
    reply = Reply()
    with post(server, body | STREAMING) as connection:
        for line in response_of(connection):
            reply.read_line(line)
    reply.check_complete()
    return reply


class Socket:
    """Use it in a `with` block, whose end drops the connection without a closing handshake."""

    def __init__(self, server: Server) -> None:
        url = "ws" + server.route("/v1/responses").removeprefix("http")
        self._socket = websocket.create_connection(url, SILENCE_LIMIT, header=_AUTHORIZATION, suppress_origin=True)

    def __enter__(self) -> "Socket":
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.shutdown()  # type: ignore[no-untyped-call]

    def send(self, message: Body | str) -> None:
        self._socket.send(message if isinstance(message, str) else json.dumps(message))

    def events(self) -> Iterator[dict[str, Any]]:
        while message := self._socket.recv():
            yield json.loads(message)
        raise ConnectionError("The server closed the WebSocket.")

    def chat(self, body: Body) -> Reply:
        reply = Reply()
        self.send(response_create(body))
        events = self.events()
        while not reply.finish_reason:
            _read_event(reply, next(events))
        reply.check_complete()
        return reply


def response_create(body: Body) -> Body:
    """A chat request in the Responses API's terms. The trace says how many tokens the first delta holds."""
    message = {_RENAMED.get(name, name): value for name, value in body.items()}
    if response_format := message.pop("response_format", None):
        message["text"] = {"format": _flatten(response_format)}
    if "tools" in message:
        message["tools"] = [_flatten(tool) for tool in message["tools"]]
    if isinstance(message.get("tool_choice"), dict):
        message["tool_choice"] = _flatten(message["tool_choice"])
    return message | {"type": "response.create", "trace": True}


def _flatten(tagged: dict[str, Any]) -> dict[str, Any]:
    return {"type": tagged["type"], **tagged.get(tagged["type"], {})}


def _read_event(reply: Reply, event: dict[str, Any]) -> None:
    kind = event["type"]
    if kind in ("error", "response.failed"):
        raise ReplyError(f"The response ended with an error: {event.get('response', event)['error']}")
    if kind.endswith(".delta"):
        reply.note_output(len(event["trace"]["tokens"]))
    if kind == "response.output_text.delta":
        reply.text += event["delta"]
    elif kind == "response.output_item.done" and event["item"]["type"] == "function_call":
        reply.calls[event["output_index"]] = Call(event["item"]["name"], event["item"]["arguments"])
    elif kind in _FINISH_REASONS:
        usage = event["response"]["usage"]
        reply.prompt_tokens, reply.tokens = usage["input_tokens"], usage["output_tokens"]
        reply.note_finish(_FINISH_REASONS[kind], reply.tokens)
