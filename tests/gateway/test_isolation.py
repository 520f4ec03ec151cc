"""One request cannot harm the others, whether its client leaves, stalls or floods."""

import json
import logging
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.gateway.doubles import Gate, gate_steps
from tests.gateway.wire import CHAT, HELLO, chat, connect, events_of, log_lines, read_until, start_request
from tests.server import running_server, wait_until

ENDLESS = {"messages": HELLO, "max_tokens": 900, "ignore_eos": True, "speculation": "off"}
both_ways = pytest.mark.parametrize("stream", [True, False])


@pytest.fixture(scope="module")
def server(tiny_model):
    limits = {"max_num_seqs": 1, "max_waiting_requests": 3, "max_num_batched_tokens": 16}
    with running_server(tiny_model, **limits, max_body_bytes=100_000, keep_alive_seconds=0.05) as server:
        yield server


@pytest.fixture(scope="module")
def impatient(tiny_model):
    with running_server(tiny_model, stall_seconds=1, kv_cache_tokens=32768) as server:
        yield server


@pytest.fixture(autouse=True)
def _log_requests(request, caplog):
    """A request is logged after its reply is sent, so each test waits for its own lines, or the next would get them."""
    caplog.set_level(logging.INFO, "asyncspec")
    servers = list(map(request.getfixturevalue, {"server", "impatient", "tiny_server"} & {*request.fixturenames}))
    yield
    wait_until(lambda: not any(server.service._jobs for server in servers))


def leave(connection, caplog):
    """Closes the connection, and waits until the server has ended its request."""
    connection.close()
    wait_until(lambda: any(line["status"] == "499" for line in log_lines(caplog)))


@both_ways
@pytest.mark.parametrize(("words", "steps"), [(100, 1), (1, 8)], ids=["prefilling", "decoding"])
def test_leaving_frees_the_pages_within_two_steps(server, monkeypatch, caplog, stream, words, steps):
    messages = [{"role": "user", "content": f"{stream} " + "fox " * words}]
    with gate_steps(monkeypatch, server) as gate:
        connection = start_request(server, **ENDLESS | {"messages": messages}, stream=stream)
        gate.let_pass(steps)
        wait_until(lambda: gate.arrivals == steps + 1)
        assert server.engine.stats().pages_used > 0
        leave(connection, caplog)
        gate.let_pass(2)
        server.wait_until_idle()
    assert ("completion_tokens" in log_lines(caplog)[0]) == (words == 1)


@both_ways
def test_leaving_the_queue_leaves_the_running_request_alone(server, monkeypatch, caplog, stream):
    expected = chat(server, ignore_eos=True, speculation="off").json()["choices"]
    before = server.engine.stats().generation_tokens
    with ThreadPoolExecutor(1) as pool, gate_steps(monkeypatch, server) as gate:
        running = pool.submit(chat, server, ignore_eos=True, speculation="off")
        wait_until(lambda: gate.arrivals)
        connection = start_request(server, **ENDLESS, stream=stream)
        wait_until(lambda: len(server.engine._choices) == 2)
        gate.let_pass(1)
        wait_until(lambda: server.engine.stats().waiting == 1)
        leave(connection, caplog)
    assert running.result().json()["choices"] == expected
    server.wait_until_idle()
    assert server.engine.stats().generation_tokens == before + 8


@both_ways
def test_leaving_while_tokenized_starts_nothing_and_the_loop_is_free_meanwhile(server, monkeypatch, caplog, stream):
    before = server.engine.stats().generation_tokens
    with Gate(monkeypatch, server.engine.tokenizer, "encode") as gate:
        connection = start_request(server, **ENDLESS, stream=stream)
        wait_until(lambda: gate.arrivals)
        assert server.http.get("/health").status_code == 200
        leave(connection, caplog)
    assert chat(server, max_tokens=1).status_code == 200
    assert server.engine.stats().generation_tokens == before + 1


@both_ways
def test_leaving_while_the_guide_compiles_starts_nothing(server, caplog, stream):
    before = server.engine.stats().generation_tokens
    exponential = {"guided_regex": f"[ab]*a[ab]{{{24 + stream}}}", "guided_decoding_backend": "outlines"}
    connection = start_request(server, messages=HELLO, **exponential, stream=stream)
    wait_until(lambda: server.engine._submitting)
    leave(connection, caplog)
    assert chat(server, max_tokens=1).status_code == 200
    assert server.engine.stats().generation_tokens == before + 1


def test_leaving_in_the_middle_of_the_body_is_no_error(server, caplog):
    connection = connect(server)
    connection.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{{".encode())
    leave(connection, caplog)
    assert {record.levelname for record in caplog.records} == {"INFO"}


def test_sixteen_nested_one_ofs_are_served_or_refused_while_others_are_answered(tiny_server):
    schema = {"type": "integer"}
    for level in range(16):
        schema = {"oneOf": [schema, {"type": "object", "properties": {"a": {"minimum": level}}}]}
    with start_request(tiny_server, messages=HELLO, guided_json=schema, max_tokens=4) as connection:
        assert chat(tiny_server).status_code == 200
        assert read_until(connection, b"\r\n").split()[1] in (b"200", b"400")


def test_a_failure_mid_stream_is_one_error_event_and_the_next_request_works(server, monkeypatch, caplog):
    with (
        gate_steps(monkeypatch, server) as gate,
        server.http.stream("POST", CHAT, json=ENDLESS | {"stream": True}) as r,
    ):
        gate.let_pass(5)
        wait_until(lambda: gate.arrivals == 6)
        gate.failure = RuntimeError("a secret")
        gate.open()
        r.read()
    *chunks, last = events_of(r)
    assert len(chunks) > 1
    assert all("choices" in chunk for chunk in chunks)
    assert (last["error"]["type"], "secret" in r.text) == ("server_error", False)
    wait_until(lambda: [line["status"] for line in log_lines(caplog)] == ["500"])

    gate.failure = RuntimeError()
    assert server.http.post("/v1/completions", json={"prompt": ["a", "b"]}).status_code == 500
    assert chat(server).status_code == 200


def test_a_waiting_stream_sends_keep_alives_and_forbids_buffering(server, monkeypatch):
    with gate_steps(monkeypatch, server) as gate, start_request(server, **ENDLESS, stream=True) as connection:
        head = read_until(connection, b": keep-alive\n\n")
        gate.open()
        read_until(connection, b"[DONE]")
    for header in b"content-type: text/event-stream", b"cache-control: no-cache", b"x-accel-buffering: no":
        assert header in head


def test_a_flood_is_refused_at_once_while_health_answers(server, monkeypatch, caplog):
    """No step runs meanwhile, so no refusal can have waited for the model."""
    with gate_steps(monkeypatch, server) as gate, ExitStack() as stack:
        flood = [stack.enter_context(start_request(server, messages=HELLO, max_tokens=1)) for _ in range(1000)]
        assert server.http.get("/health").status_code == 200
        wait_until(lambda: len(caplog.records) >= 996)
        gate.open()
        heads = [read_until(connection, b"\r\n\r\n") for connection in flood]
    assert sum(b" 200 OK" in head for head in heads) == 4
    assert sum(b" 429 " in head and b"retry-after: 1" in head for head in heads) == 996


def test_a_huge_prompt_is_refused_without_being_tokenized(server, monkeypatch):
    with Gate(monkeypatch, server.engine.tokenizer, "encode"):
        text = "a" * 90_000
        responses = [
            chat(server, messages=[{"role": "user", "content": text}], stream=True),
            server.http.post("/v1/completions", json={"prompt": text}),
            chat(server, messages=[{"role": "user"}] * 2000),
            chat(server, tools=[{"function": {"name": "f", "description": text}}]),
            server.http.post("/tokenize", json={"prompt": text}),
        ]
    assert {(r.status_code, r.json()["error"]["code"]) for r in responses} == {(400, "context_length_exceeded")}


def test_a_large_body_gets_413_whether_or_not_it_states_its_length(server):
    body = json.dumps({"messages": HELLO, "user": "u" * 100_000}).encode()
    assert [server.http.post(CHAT, content=content).status_code for content in (body, iter([body]))] == [413, 413]


def test_headers_without_end_are_cut_off(server):
    with connect(server) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET /health HTTP/1.1\r\nX-Long: ")
        for _ in range(1000):
            connection.sendall(b"a" * 65536)


def test_a_request_that_stops_arriving_is_ended(impatient):
    with connect(impatient) as silent, connect(impatient) as in_headers, connect(impatient) as in_body:
        in_headers.sendall(b"GET /health HTTP/1.1\r\n")
        in_body.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{{".encode())
        assert b" 408 " in read_until(in_body, b"\r\n")
        assert silent.recv(1) == in_headers.recv(1) == b""


def test_a_client_that_stops_reading_is_dropped_and_others_are_served(impatient, caplog):
    """The whole reply would be over 40 MB, far more than the sockets hold."""
    with start_request(impatient, **ENDLESS, n=32, logprobs=True, top_logprobs=20, stream=True) as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        assert chat(impatient).status_code == 200
        wait_until(lambda: any(line["status"] == "499" for line in log_lines(caplog)))
        impatient.wait_until_idle()
    assert impatient.engine.stats().generation_tokens < 32 * 900
