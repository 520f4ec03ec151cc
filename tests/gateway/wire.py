"""Requests as they are on the wire, for what the `openai` client hides or cannot send."""

import json
import socket

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "How are you?"}]


def chat(server, **fields):
    return server.http.post(CHAT, json={"messages": HELLO, "max_tokens": 8, "seed": 1} | fields)


def events_of(response):
    """The data of each event, decoded unless it is `[DONE]`."""
    lines = [line.removeprefix("data: ") for line in response.text.split("\n\n") if line.startswith("data: ")]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=60)


def start_request(server, path=CHAT, **fields):
    """Sends a whole request and reads nothing."""
    body = json.dumps(fields).encode()
    connection = connect(server)
    connection.sendall(
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
    )
    return connection


def read_until(connection, marker):
    data = b""
    while marker not in data:
        received = connection.recv(65536)
        assert received, f"closed after {data!r}"
        data += received
    return data


def log_lines(caplog):
    """The request lines, as dictionaries."""
    lines = [line for line in caplog.messages if line.startswith("id=")]
    return [dict(field.split("=") for field in line.split()) for line in lines]
