"""Requests as they are on the wire, for what the `openai` client hides or cannot send."""

import json
import socket
from http.client import parse_headers

import httpx2
from prometheus_client.parser import text_string_to_metric_families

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


def post(body, path=CHAT, headers=""):
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{headers}Content-Length: {len(body)}\r\n\r\n".encode() + body


def send(server, data):
    connection = connect(server)
    connection.sendall(data)
    return connection


def start_request(server, path=CHAT, **fields):
    """Sends a whole request and reads nothing."""
    return send(server, post(json.dumps(fields).encode(), path))


def read_reply(connection):
    """Reads no further than the reply's end, so that the next can follow."""

    def read(size):
        data = b""
        while len(data) < size:
            data += (received := connection.recv(size - len(data)))
            assert received, f"closed after {data!r}"
        return data

    with connection.makefile("rb", buffering=0) as file:
        status, headers = int(file.readline().split()[1]), parse_headers(file)
        body = read(int(headers.get("content-length", 0)))
        while "transfer-encoding" in headers and (chunk := read(int(file.readline(), 16) + 2)[:-2]):
            body += chunk
    return httpx2.Response(status, headers=headers.items(), content=body)


def read_until(connection, marker):
    data = b""
    while marker not in data:
        received = connection.recv(65536)
        assert received, f"closed after {data!r}"
        data += received
    return data


def last_event(socket):
    """Of the next response on a WebSocket."""
    ends = "response.completed", "response.incomplete", "response.failed", "error"
    while (event := json.loads(socket.recv(60)))["type"] not in ends:
        pass
    return event


def log_lines(caplog):
    """The request lines, as dictionaries."""
    lines = [line for line in caplog.messages if line.startswith("id=")]
    return [dict(field.split("=") for field in line.split()) for line in lines]


def scrape(server):
    """Values by name and by the labels other than the model's."""
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {
        " ".join([name.removeprefix("asyncspec:"), *(labels[key] for key in sorted(labels) if key != "model_name")]): n
        for family in families
        for name, labels, n, *_ in family.samples
    }
