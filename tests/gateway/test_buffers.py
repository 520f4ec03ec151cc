"""The bytes of all requests together have a bound, and reaching it costs the silent, not the small."""

import json
from contextlib import ExitStack

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.frames import Frame, Opcode
from websockets.sync.client import connect as open_socket

from asyncspec.types.errors import StartupError
from gateway.http.buffers import FREE_BYTES
from gateway.settings import GatewayConfig
from tests.gateway.doubles import gate_steps
from tests.gateway.wire import CHAT, chat, last_event, post, read_reply, send
from tests.server import running_server, wait_until

LIMIT = 1_000_000
THIRD = LIMIT * 2 // 5  # two fit, and a third does not
CREATE = {"type": "response.create", "input": "Hi", "max_output_tokens": 1}


@pytest.fixture(scope="module")
def limited(tiny_model):
    with running_server(tiny_model, max_body_bytes=LIMIT, max_buffered_bytes=LIMIT) as server:
        yield server


@pytest.fixture
def server(limited, caplog):
    yield limited
    wait_until_held(limited)
    assert "ERROR" not in {record.levelname for record in caplog.get_records("call")}
    wait_until(lambda: not limited.service.buffers._sizes)


def wait_until_held(server, *sizes):
    wait_until(lambda: server.service.buffers.used == sum(size - FREE_BYTES for size in sizes))


def padded(size, fields=None):
    return json.dumps(fields or {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}).ljust(size).encode()


def frame(data, opcode=Opcode.TEXT, fin=True):
    return Frame(opcode, data, fin).serialize(mask=True)


def refusal_of(reply):
    return reply.status_code, reply.json()["error"]["code"], reply.headers["retry-after"]


def test_the_longest_silent_upload_is_refused_and_its_connection_stays_usable(server):
    request = post(padded(THIRD))
    with ExitStack() as stack:
        oldest = stack.enter_context(send(server, request[:-2]))
        wait_until_held(server, THIRD - 2)
        silent = stack.enter_context(send(server, request[:-1]))
        wait_until_held(server, THIRD - 2, THIRD - 1)
        oldest.sendall(request[-2:-1])
        wait_until_held(server, THIRD - 1, THIRD - 1)
        assert server.http.post(CHAT, content=padded(THIRD)).status_code == 200
        assert refusal_of(read_reply(silent)) == (429, "buffers_full", "1")
        oldest.sendall(request[-1:])
        assert read_reply(oldest).status_code == 200
        silent.sendall(request[-1:] + request)
        assert read_reply(silent).status_code == 200


def test_beside_running_requests_that_fill_the_buffers_a_small_one_passes_and_a_large_one_may_retry(
    server, monkeypatch
):
    request = post(padded(LIMIT))
    with (
        gate_steps(monkeypatch, server) as gate,
        send(server, request) as running,
        open_socket(server.ws_url) as socket,
    ):
        wait_until(lambda: gate.arrivals)
        with send(server, post(padded(FREE_BYTES))) as small, send(server, request) as large:
            assert refusal_of(read_reply(large)) == (429, "buffers_full", "1")
            socket.send(padded(FREE_BYTES * 2 + 1, CREATE))
            assert (event := last_event(socket))["status"] == 429
            assert event["error"]["code"] == "buffers_full"
            socket.send(padded(FREE_BYTES, CREATE))
            wait_until(lambda: len(server.engine._choices) == 3)
            gate.open()
            assert read_reply(running).status_code == read_reply(small).status_code == 200
            assert last_event(socket)["response"]["usage"]["output_tokens"] == 1
            large.sendall(request)
            assert read_reply(large).status_code == 200


@pytest.mark.parametrize(
    "unfinished", [frame(b" " * THIRD)[:-1], frame(b" " * THIRD, fin=False)], ids=["frame", "fragment"]
)
def test_an_unfinished_message_is_refused_with_1013(server, unfinished):
    with open_socket(server.ws_url) as socket:
        socket.socket.sendall(frame(b"{}") + unfinished)
        assert last_event(socket)["status"] == 400
        wait_until(lambda: server.service.buffers.used >= THIRD - FREE_BYTES - 1)
        assert server.http.post(CHAT, content=padded(LIMIT)).status_code == 200
        with pytest.raises(ConnectionClosed) as closed:
            socket.recv(60)
    assert closed.value.rcvd.code == 1013


def test_a_whole_message_counts_while_its_handler_waits_to_write(server):
    mistake = frame(b"{}".ljust(2 * FREE_BYTES))
    with open_socket(server.ws_url) as socket:
        socket.socket.sendall(mistake[:-1])
        wait_until(lambda: server.service.buffers.used)
        [protocol] = server.service.buffers._sizes
        protocol.writable.clear()  # as when the client has stopped reading
        socket.socket.sendall(mistake[-1:])
        wait_until_held(server)
        socket.send(padded(THIRD, CREATE))
        wait_until(lambda: protocol.queue.qsize() and server.service.buffers.used >= THIRD - FREE_BYTES)
        protocol.loop.call_soon_threadsafe(protocol.writable.set)
        assert last_event(socket)["status"] == 400
        assert last_event(socket)["type"] != "error"
        wait_until_held(server)


def test_what_a_client_leaves_behind_is_released(server, monkeypatch):
    with gate_steps(monkeypatch, server) as gate:
        with open_socket(server.ws_url) as socket, send(server, post(padded(100_000))[:-1]):
            for _ in range(2):
                socket.send(padded(200_000, CREATE))
            wait_until_held(server, 99_999, 200_000, 200_000)
        with send(server, post(padded(20_000)) + post(padded(30_000))):
            wait_until_held(server, 20_000, 30_000)
            wait_until(lambda: gate.arrivals)
            gate.open()
    wait_until_held(server)
    assert chat(server).status_code == 200


def test_a_lone_body_of_the_largest_size_passes_however_it_is_sent(server):
    body = padded(LIMIT)
    for content in body, (body[start : start + 50] for start in range(0, LIMIT, 50)):
        assert server.http.post(CHAT, content=content).status_code == 200
    message = padded(LIMIT, CREATE)
    with open_socket(server.ws_url) as socket:
        for content in message, [message[:-9], message[-9:]]:
            wait_until_held(server)
            socket.send(content)
            assert last_event(socket)["type"] != "error"


def test_a_body_that_is_too_large_is_discarded_and_the_next_request_is_answered(server):
    with send(server, post(padded(5 * LIMIT)) + post(padded(0))) as connection:
        assert [read_reply(connection).status_code for _ in range(2)] == [413, 200]


def test_raising_the_size_of_a_body_raises_the_default_bound(tiny_model):
    size = GatewayConfig().buffered_bytes + 2**20
    assert size == 65 * 2**20
    with running_server(tiny_model, max_body_bytes=size) as server, send(server, post(padded(size))) as connection:
        assert read_reply(connection).status_code == 200
    with pytest.raises(StartupError, match="at least max_body_bytes"):
        GatewayConfig(max_buffered_bytes=LIMIT)
