"""Ways to misbehave. Each raises if the server's answer is wrong; the polite users notice any harm to others."""

import random
import secrets
import socket
import time
from collections.abc import Callable
from functools import partial
from http.client import HTTPConnection

from loadtest.client import STREAMING, Server
from loadtest.reply import Reply, ReplyError
from loadtest.users.transports import Socket, chat_over_sse, post, response_create, response_of
from loadtest.workload import Body, ask

_OVERSIZED = 5 * 2**20  # bytes, against the server's default limit of 4 MiB
_LONG_REPLY = ask("Tell a long story.", max_tokens=256, ignore_eos=True)
_BAD_REQUESTS: dict[str, tuple[Body | bytes, int]] = {
    "broken JSON": (b'{"messages": [', 400),
    "bytes that are not UTF-8": (b'{"messages": "\xff\xfe"}', 400),
    "deeply nested JSON": (b"[" * 100_000, 400),
    "no messages": ({"messages": []}, 400),
    "a temperature out of range": (ask("Hi", temperature=-1), 400),
    "a bad regex": (ask("Hi", guided_regex="(["), 400),
    "a bad schema": (ask("Hi", guided_json={"type": "nothing"}), 400),
    "two constraints": (ask("Hi", guided_regex="a", guided_choice=["b"]), 400),
    "too many choices": (ask("Hi", n=10**6), 400),
    "a prompt beyond the context": (ask("a " * 300_000, stream=True), 400),
    "an oversized body": (b" " * _OVERSIZED, 413),
}


def leave_while_sending(server: Server) -> None:
    with post(server, _LONG_REPLY, withheld=10):
        time.sleep(0.05)


def leave_while_queued(server: Server) -> None:
    with post(server, _LONG_REPLY | STREAMING) as connection:
        response_of(connection)


def leave_while_compiling(server: Server) -> None:
    properties = {secrets.token_hex(4): {"type": "string", "maxLength": 30} for _ in range(100)}
    with post(server, _LONG_REPLY | {"guided_json": {"properties": properties}, "ignore_eos": False}):
        time.sleep(random.uniform(0, 0.05))


def leave_while_prefilling(server: Server) -> None:
    """A client cannot see when its prefill starts, so this waits a random fraction of a short prompt's time."""
    waited = chat_over_sse(server, ask("Hi", max_tokens=1)).ttft
    with post(server, ask("the " * 600, cache_salt=secrets.token_hex(), **STREAMING)) as connection:
        response_of(connection)
        time.sleep(waited * random.uniform(0.8, 1.5))


def leave_while_decoding(server: Server) -> None:
    with post(server, _LONG_REPLY | STREAMING) as connection:
        _await_first_token(connection)


def leave_an_unstreamed_request(server: Server) -> None:
    with post(server, _LONG_REPLY):
        time.sleep(random.uniform(0, 1))


def leave_a_websocket(server: Server) -> None:
    with Socket(server) as connection:
        for lane in "ab":
            connection.send(response_create(_LONG_REPLY) | {"stream_id": lane})
        _await_event(connection, "response.output_text.delta")


def cancel_on_a_websocket(server: Server) -> None:
    with Socket(server) as connection:
        connection.send(response_create(_LONG_REPLY))
        _await_event(connection, "response.created")
        connection.send({"type": "response.cancel"})
        _await_event(connection, "response.incomplete")


def send_junk_on_a_websocket(server: Server) -> None:
    with Socket(server) as connection:
        connection.send(random.choice(["{", "[]", '{"type": "nothing"}', '{"type": "response.create", "input": 7}']))
        _await_event(connection, "error")
        connection.chat(ask("Hi", max_tokens=1))


def stop_reading(server: Server, seconds: float) -> None:
    """Log-probabilities make the reply large, and a small receive buffer makes it back up sooner."""
    with post(server, _LONG_REPLY | STREAMING | {"logprobs": True, "top_logprobs": 20, "n": 2}) as connection:
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        _await_first_token(connection)
        time.sleep(seconds)


def _send_bad_request(body: Body | bytes, status: int, server: Server) -> None:
    with post(server, body) as connection:
        if b'"error"' not in response_of(connection, status).read():
            raise ReplyError("The refusal holds no error object.")


def _await_first_token(connection: HTTPConnection) -> None:
    reply, response = Reply(), response_of(connection)
    while not reply.first_tokens:
        if not (line := response.readline()):
            raise ReplyError("The stream ended before its first token.")
        reply.read_line(line)


def _await_event(connection: Socket, kind: str) -> None:
    for event in connection.events():
        if event["type"] == kind:
            return
        if event["type"] in ("error", "response.failed", "response.completed"):
            raise ReplyError(f"{event['type']} came instead of {kind}: {event.get('response', event).get('error')}")


def acts(pause: float) -> dict[str, Callable[[Server], None]]:
    """By name. `pause` is how long a client stops reading, in seconds."""
    plain = [
        leave_while_sending,
        leave_while_queued,
        leave_while_compiling,
        leave_while_prefilling,
        leave_while_decoding,
        leave_an_unstreamed_request,
        leave_a_websocket,
        cancel_on_a_websocket,
        send_junk_on_a_websocket,
    ]
    return {
        **{act.__name__.replace("_", " "): act for act in plain},
        **{f"send {name}": partial(_send_bad_request, *case) for name, case in _BAD_REQUESTS.items()},
        "stop reading": partial(stop_reading, seconds=pause),
    }
