"""The API key and the Origin and Host guards, over HTTP and WebSocket."""

import base64
import json
import re

import pytest
from starlette.responses import Response
from starlette.testclient import TestClient
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect

from gateway.http.access import _KeyGuard
from tests.gateway import wire
from tests.server import running_server

KEY = "sk-a/b+c=?>>"  # not a valid subprotocol as it stands
BEARER = {"Authorization": f"Bearer {KEY}"}
FRIEND = "https://app.example"
PUBLIC = {"/health", "/version", "/metrics"}


@pytest.fixture(scope="module")
def server(tiny_model):
    access = {"api_key": KEY, "allowed_origins": [FRIEND + "/"], "allowed_hosts": ["LLM.example"]}
    with running_server(tiny_model, **access, max_body_bytes=1000) as server:
        yield server


def handshake(server, host=None, **options):
    """The status. The socket always goes to the server itself; `host` only changes the header."""
    url = f"ws://{host}/v1/responses" if host else server.ws_url
    try:
        with wire.connect(server) as sock, connect(url, sock=sock, **options):
            return 101
    except InvalidStatus as refusal:
        return refusal.response.status_code


def offers(key):
    return ["asyncspec", "bearer." + base64.urlsafe_b64encode(key.encode()).decode().rstrip("=")]


def test_every_route_but_the_public_ones_needs_the_key(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    assert {wire.CHAT, "/tokenize", "/v1/responses/{response_id}"} | PUBLIC < paths.keys()
    for path, operations in paths.items():
        for method in operations:
            without, right = (server.http.request(method, path, headers=headers) for headers in ({}, BEARER))
            assert without.status_code == (200 if path in PUBLIC else 401)
            assert right.status_code != 401


@pytest.mark.parametrize(
    ("authorization", "status"),
    [(f"bearer  {KEY}", 200), (f"Bearer {KEY}x", 401), (f"Basic {KEY}", 401), ("Bearer", 401), (b"Bearer \xe9", 401)],
)
def test_only_the_right_key_passes(server, authorization, status):
    assert server.http.get("/v1/models", headers={"Authorization": authorization}).status_code == status


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"x-api-key": KEY}, 200),
        ({"x-api-key": KEY, "Authorization": "Bearer other"}, 200),
        ({"x-api-key": "other"} | BEARER, 200),
        ({"x-api-key": f"{KEY}x"}, 401),
        ({"x-api-key": ""}, 401),
        ({"x-api-key": b"\xe9"}, 401),
    ],
)
def test_the_key_may_come_as_x_api_key(server, headers, status):
    assert server.http.get("/v1/models", headers=headers).status_code == status


def test_any_of_several_keys_passes():
    client = TestClient(_KeyGuard(Response(), ["first", "second"], ()))
    statuses = [client.get("/", headers={"x-api-key": key}).status_code for key in ("first", "second", "third")]
    assert statuses == [200, 200, 401]


def test_a_websocket_takes_the_key_as_a_header_or_as_a_subprotocol(server):
    assert handshake(server) == handshake(server, subprotocols=offers("wrong")) == 401
    assert handshake(server, additional_headers=BEARER) == 101
    with connect(server.ws_url, subprotocols=offers(KEY)) as socket:
        assert socket.subprotocol == "asyncspec"
        socket.send(json.dumps({"type": "response.create", "input": "Hello", "max_output_tokens": 16}))
        assert json.loads(socket.recv())["type"] == "response.created"


def test_a_large_websocket_message_closes_the_socket(server):
    with (
        connect(server.ws_url, additional_headers=BEARER) as socket,
        pytest.raises(ConnectionClosedError, match="1009"),
    ):
        socket.send("a" * 1001)
        socket.recv()


@pytest.mark.parametrize(
    ("origin", "allowed"),
    [
        ("http://127.0.0.1:{port}", True),
        (FRIEND, True),
        (FRIEND + ".other.example", False),
        ("http://127.0.0.1:1", False),
        ("null", False),
    ],
)
def test_other_origins_are_refused_even_with_the_key(server, origin, allowed):
    origin = origin.format(port=server.port)
    response = server.http.post("/tokenize", json={"prompt": "a"}, headers=BEARER | {"Origin": origin})
    statuses = response.status_code, handshake(server, origin=origin, additional_headers=BEARER)
    assert statuses == ((200, 101) if allowed else (403, 403))


def test_an_allowed_origin_passes_the_preflight_and_can_read_a_refusal(server):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    preflight = server.http.options(wire.CHAT, headers={"Origin": FRIEND} | asking)
    refusal = server.http.post(wire.CHAT, headers={"Origin": FRIEND})
    assert (preflight.status_code, refusal.status_code) == (200, 401)
    assert {response.headers["access-control-allow-origin"] for response in (preflight, refusal)} == {FRIEND}


@pytest.mark.parametrize(
    ("host", "allowed"),
    [
        ("localhost:8000", True),
        ("[::1]:8000", True),
        ("llm.example:8000", True),
        ("other.example", False),
        ("localhost.other.example", False),
    ],
)
def test_a_loopback_server_refuses_foreign_hosts(server, host, allowed):
    response = server.http.get("/health", headers={"Host": host})
    statuses = response.status_code, handshake(server, host, additional_headers=BEARER)
    assert statuses == ((200, 101) if allowed else (403, 403))


def test_by_default_no_other_site_is_allowed(tiny_server):
    for headers in {"Origin": FRIEND}, {"Host": "llm.example"}, {"Host": "[bad"}:
        assert tiny_server.http.get("/v1/models", headers=headers).status_code == 403


def test_the_demo_needs_no_key_and_has_a_strict_policy(server):
    page = server.http.get("/")
    assert page.headers["content-security-policy"].startswith("default-src 'self';")
    (script,) = re.findall(r'<script[^>]* src="([^"]+)"', page.text)
    assert server.http.get(script).headers["content-type"].startswith("text/javascript")
    assert server.http.get("/__init__.py", headers=BEARER).status_code == 404


def test_under_a_root_path_every_route_answers_and_keeps_its_guard(tiny_model):
    with running_server(tiny_model, root_path="llm/a/", api_key=["one", "two"]) as server:
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        for prefix in "", "/llm/a":
            assert server.http.get(f"{prefix}/health").status_code == server.http.get(f"{prefix}/").status_code == 200
            for key, status in ("one", 200), ("two", 200), ("three", 401):
                response = server.http.post(f"{prefix}/v1/messages", json=body, headers={"x-api-key": key})
                assert response.status_code == status
            with connect(server.ws_url.replace("/v1", f"{prefix}/v1"), additional_headers={"x-api-key": "two"}) as ws:
                assert ws.response.status_code == 101
        assert server.http.get("/llm/a").headers["location"] == "/llm/a/"
        assert server.http.get("/llm/ahealth", headers={"x-api-key": "one"}).status_code == 404
        assert server.http.get("/openapi.json").json()["servers"] == [{"url": "/llm/a"}]


def test_flags_decide_what_another_origin_may_send_and_whether_the_api_is_described(tiny_model):
    origin = "https://example.com"
    flags = {"allowed_methods": ["POST"], "allowed_headers": ["x-mine"], "allow_credentials": True}
    with running_server(tiny_model, allowed_origins=[origin], disable_fastapi_docs=True, **flags) as server:

        def preflight(method, header):
            asks = {"origin": origin, "access-control-request-method": method, "access-control-request-headers": header}
            return server.http.options("/v1/completions", headers=asks)

        assert preflight("POST", "x-mine").headers["access-control-allow-credentials"] == "true"
        asked = ("POST", "x-mine"), ("DELETE", "x-mine"), ("POST", "x-other")
        assert [preflight(*ask).status_code for ask in asked] == [200, 400, 400]
        assert server.http.get("/openapi.json").status_code == 404
