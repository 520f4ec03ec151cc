"""The drain and the time limit end a request wherever it is, and say why."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from websockets.sync.client import connect as open_socket

from tests.gateway.doubles import Gate, gate_steps
from tests.gateway.wire import HELLO, events_of, last_event, post, read_reply, send, start_request
from tests.server import running_server, wait_until

CREATE = json.dumps({"type": "response.create", "input": "Hi"})


def start_unstreamed(server, stack):
    connections = [
        start_request(server, messages=HELLO, logprobs=True),
        start_request(server, "/v1/completions", prompt=["a", "b"]),
        start_request(server, "/v1/responses", input="Hi"),
        send(server, post(b"{}")[:-1]),
    ]
    return list(map(stack.enter_context, connections))


def test_the_drain_gives_503_at_every_stage(tiny_model, monkeypatch):
    with ExitStack() as serving, ThreadPoolExecutor(1) as pool, ExitStack() as stack:
        server = serving.enter_context(running_server(tiny_model, drain_seconds=0))
        stack.enter_context(gate_steps(monkeypatch, server))
        unstreamed = start_unstreamed(server, stack)
        chat = stack.enter_context(start_request(server, messages=HELLO, stream=True))
        response = stack.enter_context(start_request(server, "/v1/responses", input="Hi", stream=True))
        socket = stack.enter_context(open_socket(server.ws_url))
        socket.send(CREATE)
        socket.send(CREATE)
        wait_until(lambda: len(server.engine._choices) == 7)
        tokenizer = stack.enter_context(Gate(monkeypatch, server.engine.tokenizer, "encode"))
        unstreamed.append(stack.enter_context(start_request(server, messages=HELLO, stream=True)))
        wait_until(lambda: tokenizer.arrivals and len(server.service._jobs) == 8)

        pool.submit(serving.pop_all().close)
        for reply in map(read_reply, unstreamed):
            assert (reply.status_code, reply.json()["error"]["code"]) == (503, "shutting_down")
            assert {"date", "retry-after"} <= {*reply.headers}
        assert events_of(read_reply(chat))[-1]["error"]["code"] == "shutting_down"
        failed = json.loads(read_reply(response).text.rpartition("data: ")[2])
        for event in failed, last_event(socket):
            assert event["type"] == "response.failed"
            assert "shutting down" in event["response"]["error"]["message"]
        assert last_event(socket)["status"] == 503


def test_the_time_limit_gives_504_and_frees_the_pages(tiny_model, monkeypatch):
    """No step ends meanwhile. On a slow machine a stream may be cut before it begins, which is as right."""
    with running_server(tiny_model, max_request_seconds=0.5) as server:
        with gate_steps(monkeypatch, server), ExitStack() as stack, open_socket(server.ws_url) as socket:
            unstreamed = start_unstreamed(server, stack)
            streamed = stack.enter_context(start_request(server, messages=HELLO, stream=True))
            socket.send(CREATE)
            for reply in map(read_reply, unstreamed):
                assert (reply.status_code, reply.json()["error"]["code"]) == (504, "time_limit")
                assert reply.headers["x-should-retry"] == "false"
            reply = read_reply(streamed)
            assert (events_of(reply) or [reply.json()])[-1]["error"]["code"] == "time_limit"
            event = last_event(socket)
            assert "limit of 0.5 seconds" in event.get("response", event)["error"]["message"]
        server.wait_until_idle()
        assert server.http.get("/health").status_code == 200
