import json

import pytest
from websockets.sync.client import connect

from gateway.responses.websocket import MAX_REQUESTS
from tests.gateway.responses.checks import ENDINGS, TOOL, checked, said
from tests.server import PATIENCE, running_server, wait_until

SHORT = {"input": "Hello.", "max_output_tokens": 12, "seed": 7}
LONG = {"input": "Hello.", "max_output_tokens": 8000, "ignore_eos": True, "speculation": "off"}


class Client:
    def __init__(self, socket):
        self.socket = socket

    def send(self, kind="response.create", **fields):
        self.socket.send(json.dumps({"type": kind, **fields}))

    def read(self, until=(*ENDINGS, "error")):
        events = []
        while not events or events[-1]["type"] not in until:
            events.append(json.loads(self.socket.recv(PATIENCE)))
        return events

    def ask(self, **fields):
        self.send(**fields)
        return self.read()


@pytest.fixture
def client(server):
    with connect(server.ws_url, proxy=None, max_queue=None) as socket:
        yield Client(socket)
    server.wait_until_idle()


def test_openais_client_runs_lanes_that_equal_http(server):
    requests = {lane: SHORT | {"model": "tiny", "input": lane} for lane in ("a", "b", "c")}
    events = {lane: [] for lane in requests}
    with server.client.responses.connect() as connection:
        for lane, request in requests.items():
            connection.send({"type": "response.create", "stream_id": lane, **request})
        while not all(seen and seen[-1].type in ENDINGS for seen in events.values()):
            event = connection.recv()
            events[event.stream_id].append(event)
    for lane, request in requests.items():
        assert said(checked(events[lane])) == said(server.http.post("/v1/responses", json=request).json())


def test_a_lane_runs_in_order_while_another_overtakes_it(client):
    client.send(stream_id="slow", **LONG)
    client.send(stream_id="slow", **SHORT)
    client.send(stream_id="quick", **SHORT)
    events = client.read()
    assert events[-1]["stream_id"] == "quick"

    client.send("response.cancel", stream_id="slow")
    cancelled = checked(event for event in events + client.read() if event["stream_id"] == "slow")
    assert cancelled["status"] == "cancelled"
    assert said(checked(client.read())) == said(events[-1]["response"])


@pytest.mark.parametrize("started", [False, True])
def test_cancelling_frees_the_pages_and_keeps_the_socket(server, client, started):
    client.send(**LONG)
    events = client.read(until=["response.output_text.delta"]) if started else []
    client.send("response.cancel", response_id=events[0]["response"]["id"] if started else None)
    response = checked(events + client.read())
    assert response["status"] == "cancelled"
    assert response["usage"]["output_tokens"] < LONG["max_output_tokens"]
    server.wait_until_idle()
    assert checked(client.ask(**SHORT))["usage"]["output_tokens"] == 12


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("{", "not valid JSON"),
        (b"\xff", "not valid JSON"),
        ("[]", "JSON object"),
        ("{}", "type"),
        ('{"type": "response.steer"}', "response.steer"),
        ('{"type": "response.cancel"}', "no such running response"),
        ('{"type": "response.create", "stream_id": []}', "stream_id"),
        ('{"type": "response.create", "input": "a", "temperature": -1}', "temperature"),
        ('{"type": "response.create", "input": "a", "guided_regex": "("}', "regex"),
    ],
)
def test_a_bad_message_gets_an_error_and_the_socket_lives_on(client, message, cause):
    client.socket.send(message)
    (event,) = client.read()
    assert (event["type"], event["status"]) == ("error", 400)
    assert cause in event["error"]["message"]
    assert checked(client.ask(**SHORT))["usage"]["output_tokens"] == 12


@pytest.mark.parametrize(
    ("lanes", "code"),
    [("abcd", "too_many_lanes"), ("a" * (MAX_REQUESTS + 8), "socket_queue_full")],
    ids=["lanes", "queue"],
)
def test_a_socket_holds_only_so_much_work(client, lanes, code):
    for lane in lanes:
        client.send(stream_id=lane, **LONG)
    refusal = client.read(until=["error"])[-1]
    assert (refusal["status"], refusal["error"]["code"], refusal["stream_id"]) == (429, code, lanes[-1])


def test_an_unstored_response_can_be_continued_on_its_own_socket_alone(server, client):
    first = checked(client.ask(store=False, **SHORT))
    follow_up = SHORT | {"previous_response_id": first["id"]}
    assert checked(client.ask(**follow_up))["usage"]["input_tokens"] > 2 * first["usage"]["input_tokens"]
    assert server.http.post("/v1/responses", json=follow_up).status_code == 400


def traced(events):
    assert all(("trace" in event) == ("delta" in event) for event in events[:-1])
    traces = [event["trace"] for event in events if "trace" in event]
    assert all(sum(trace["steps"]) == len(trace["tokens"]) for trace in traces)
    return [token for trace in traces for token in trace["tokens"]], sum(trace["rejected"] for trace in traces)


def test_the_trace_names_each_tokens_source_and_hides_rejected_guesses(client):
    request = SHORT | {"max_output_tokens": 60, "trace": True, "structured_outputs": {"regex": "[a-z]{30}[a-z]?é🦊"}}
    plain = client.ask(speculation="off", **request)
    ((_, text),) = said(checked(plain))
    wrong = "q" * 9
    events = client.ask(prediction={"content": text[:15] + wrong}, **request)
    tokens, rejected = traced(events)

    assert "".join(token["text"] for token in tokens) == text
    assert [token["id"] for token in tokens] == [token["id"] for token in traced(plain)[0]]
    figures = checked(events)["metrics"]["speculative_decoding"]
    assert rejected == figures["num_draft_tokens"] - figures["num_accepted_draft_tokens"] > 0
    assert sum(token["source"] == "prediction" for token in tokens) == figures["accepted_by_source"]["prediction"] > 0
    assert wrong[:3] not in json.dumps(events)


def test_the_trace_covers_a_whole_tool_call(client):
    events = client.ask(
        input="Hello.", seed=7, tools=[TOOL], tool_choice={"type": "function", "name": "weather"}, trace=True
    )
    tokens, _ = traced(events)
    ((_, arguments),) = said(checked(events))
    call = json.loads("".join(token["text"] for token in tokens))
    assert call == {"name": "weather", "arguments": json.loads(arguments)}
    assert "forced" in {token["source"] for token in tokens}


def test_a_client_that_stops_reading_stops_its_lane_and_is_dropped(tiny_model):
    """The echoed metadata fills the socket's buffers long before the last request."""
    requests = 12
    with (
        running_server(tiny_model, stall_seconds=1, max_body_bytes=2**24) as server,
        connect(server.ws_url, proxy=None, max_queue=1, max_size=None, compression=None, close_timeout=0) as socket,
    ):
        for _ in range(requests):
            Client(socket).send(metadata={"padding": "x" * 2**20}, **SHORT)
        usage = server.http.post("/v1/responses", json=SHORT).json()["usage"]
        wait_until(lambda: 'status="499"' in server.http.get("/metrics").text)
        server.wait_until_idle()
        assert server.engine.stats().prompt_tokens < requests * usage["input_tokens"]
