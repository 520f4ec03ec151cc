"""What the gateway tells the scheduler: a request's priority, and which prompts belong together."""

import json

import pytest
from websockets.sync.client import connect as open_socket

from asyncspec.types.errors import StartupError
from gateway.commands.arguments import read_settings
from tests.gateway.wire import CHAT, HELLO, last_event
from tests.server import running_server

ROUTES = {
    CHAT: {"messages": HELLO, "max_tokens": 1},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 1},
}
BAD = "high", 1.5, True, [1], 2**63, -(2**63) - 1
every_route = pytest.mark.parametrize("route", [*ROUTES, "WebSocket"])


@pytest.fixture(scope="module")
def server(tiny_model):
    with running_server(tiny_model, scheduling_policy="priority") as server:
        yield server


def submitted(monkeypatch, server):
    requests, submit = [], server.engine.submit
    monkeypatch.setattr(server.engine, "submit", lambda request: requests.append(request) or submit(request))
    return requests


def ask(server, route, priority):
    """The status, and the field that an error names."""
    if route in ROUTES:
        reply = server.http.post(route, json=ROUTES[route] | {"priority": priority})
        return reply.status_code, (reply.json().get("error") or {}).get("param")
    with open_socket(server.ws_url) as socket:
        socket.send(json.dumps(ROUTES["/v1/responses"] | {"type": "response.create", "priority": priority}))
        event = last_event(socket)
    return event.get("status", 200), event.get("error", {}).get("param")


@every_route
def test_a_whole_number_reaches_the_engine_and_anything_else_gets_400(server, monkeypatch, route):
    requests = submitted(monkeypatch, server)
    assert {ask(server, route, priority) for priority in (None, "", 3, -(2**63))} == {(200, None)}
    assert {ask(server, route, priority) for priority in BAD} == {(400, "priority")}
    assert [request.priority for request in requests] == [0, 0, 3, -(2**63)]


@every_route
def test_the_default_policy_ignores_the_field(tiny_server, monkeypatch, route):
    requests = submitted(monkeypatch, tiny_server)
    assert {ask(tiny_server, route, priority) for priority in (3, *BAD)} == {(200, None)}
    assert {request.priority for request in requests} == {0}


def test_the_prompts_of_a_completion_share_a_group_a_priority_and_a_prediction(server, monkeypatch):
    requests = submitted(monkeypatch, server)
    fields = {"prompt": ["a", "b"], "n": 2, "priority": 5, "prediction": {"type": "content", "content": "fox"}}
    for _ in range(2):
        assert server.http.post("/v1/completions", json=fields | {"max_tokens": 1}).status_code == 200
    first, second, other, _ = requests
    assert first.group == second.group != other.group
    assert first.priority == second.priority == 5
    assert first.prediction and first.prediction is second.prediction


def test_the_policy_and_the_limits_are_flags():
    flags = "--scheduling-policy priority --max-buffered-bytes 5000000 --max-connections 7 --max-request-seconds 1.5"
    engine, gateway = read_settings(flags.split(), {})
    assert engine.scheduling_policy == "priority"
    assert (gateway.buffered_bytes, gateway.max_connections, gateway.max_request_seconds) == (5_000_000, 7, 1.5)
    for flag in flags.split()[::2]:
        with pytest.raises(StartupError, match=flag[2:].replace("-", ".")):
            read_settings([flag, "0"], {})
