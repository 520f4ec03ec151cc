"""HTTP itself: the number of connections, pipelining, upgrades and headers."""

import json
from email.utils import parsedate_to_datetime

import pytest
from websockets.sync.client import connect as open_socket

from gateway.http.connections import MAX_PIPELINED, _Http
from tests.gateway.doubles import gate_steps
from tests.gateway.wire import CHAT, HELLO, chat, connect, post, read_reply, read_until, send, start_request
from tests.server import running_server, wait_until

FIELDS = {"messages": HELLO, "max_tokens": 8, "seed": 1}
BODY = json.dumps(FIELDS).encode()
STREAMED = post(json.dumps(FIELDS | {"stream": True}).encode())
HEAD = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\n"
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
H2C = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABkAAQCAAAAAAIAAAAA\r\n"
CHUNKED = f"{HEAD}{H2C}Transfer-Encoding: chunked\r\n\r\n".encode() + b"%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY)
HANDSHAKE = (
    b"GET /v1/responses HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n\r\n"
)


@pytest.fixture(autouse=True)
def _nothing_goes_wrong(caplog):
    yield
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]


def test_at_the_limit_an_idle_connection_gives_way_and_then_the_newcomer_gets_503(tiny_model, monkeypatch):
    with (
        running_server(tiny_model, max_connections=2) as server,
        gate_steps(monkeypatch, server) as gate,
        open_socket(server.ws_url) as socket,
        connect(server) as idle,
        start_request(server, **FIELDS) as running,
    ):
        wait_until(lambda: gate.arrivals)
        with connect(server) as newcomer:
            for reply in map(read_reply, (idle, newcomer)):
                assert (reply.status_code, reply.json()["error"]["code"]) == (503, "connections_full")
                assert {"date", "retry-after"} <= {*reply.headers}
        gate.open()
        assert read_reply(running).status_code == chat(server).status_code == 200
        assert socket.ping().wait(60)


@pytest.mark.parametrize(
    ("waiting", "excess"), [(MAX_PIPELINED, HEALTH * 500), (1, HANDSHAKE)], ids=["too many", "a handshake"]
)
def test_a_pipeline_is_answered_up_to_what_cannot_wait_and_then_closed(tiny_server, waiting, excess):
    with send(tiny_server, STREAMED + HEALTH * waiting + excess) as connection:
        replies = [read_reply(connection) for _ in range(1 + waiting)]
        assert connection.recv(1) == b""
    assert {reply.status_code for reply in replies} == {200}
    assert replies[0].text.endswith("data: [DONE]\n\n")
    assert replies[-1].headers["connection"] == "close"


def test_garbage_in_a_pipeline_ends_the_running_request_and_adds_nothing_to_its_reply(tiny_server, monkeypatch):
    with gate_steps(monkeypatch, tiny_server), send(tiny_server, STREAMED) as connection:
        read_until(connection, b"assistant")
        connection.sendall(HEALTH + b"garbage\r\n\r\n")
        assert b"HTTP/1.1" not in connection.makefile("rb").read()
        wait_until(lambda: not tiny_server.service._jobs)


@pytest.mark.parametrize("request_bytes", [post(BODY, headers=H2C), CHUNKED], ids=["sized", "chunked"])
@pytest.mark.parametrize("piece", [1, 50, 10_000])
def test_an_offer_of_http2_is_declined_and_the_body_is_kept(tiny_server, monkeypatch, request_bytes, piece):
    expected = chat(tiny_server).json()["choices"]
    parse = _Http.data_received

    def in_pieces(protocol, data):
        for start in range(0, len(data), piece):
            parse(protocol, data[start : start + piece])

    monkeypatch.setattr(_Http, "data_received", in_pieces)
    with send(tiny_server, request_bytes * 2 + post(BODY)) as connection:
        assert [read_reply(connection).json()["choices"] for _ in range(3)] == [expected] * 3


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        pytest.param(HEALTH, 200, id="health"),
        pytest.param(HEALTH.replace(b"health", b""), 200, id="page"),
        pytest.param(HEALTH.replace(b"health", b"none"), 404, id="no route"),
        pytest.param(HEALTH.replace(b"localhost", b"other.example"), 403, id="forbidden"),
        pytest.param(post(BODY), 200, id="whole"),
        pytest.param(STREAMED, 200, id="streamed"),
        pytest.param(post(json.dumps(FIELDS | {"logprobs": True}).encode()), 200, id="logprobs"),
        pytest.param(post(b"{"), 400, id="not JSON"),
        pytest.param(b"garbage\r\n\r\n", 400, id="not HTTP"),
        pytest.param(HANDSHAKE, 101, id="handshake"),
        pytest.param(HANDSHAKE.replace(b": 13", b": 1"), 400, id="bad handshake"),
        pytest.param(HANDSHAKE.replace(b"localhost", b"other.example"), 403, id="forbidden handshake"),
        pytest.param(HANDSHAKE.replace(b"responses", b"none"), 403, id="handshake with no route"),
    ],
)
def test_every_reply_has_one_date(tiny_server, request_bytes, status):
    with send(tiny_server, request_bytes) as connection:
        reply = read_reply(connection)
    [date] = reply.headers.get_list("date")
    assert (reply.status_code, parsedate_to_datetime(date).tzname()) == (status, "UTC")


def test_trailers_without_end_are_cut_off(tiny_server):
    with send(tiny_server, CHUNKED[:-2] + b"X-Long: ") as connection, pytest.raises(ConnectionError):
        for _ in range(1000):
            connection.sendall(b"a" * 65536)


@pytest.mark.parametrize(("length", "status"), [(len(BODY), 200), (10**9, 413), (10**30, 400)])
def test_leading_zeros_do_not_change_a_content_length(tiny_server, length, status):
    with send(tiny_server, f"{HEAD}Content-Length: {'0' * 5000}{length}\r\n\r\n".encode() + BODY) as connection:
        assert read_reply(connection).status_code == status
