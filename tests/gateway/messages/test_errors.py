"""Every failure has Anthropic's shape, whichever layer it comes from."""

import re

import anthropic
import pytest
from anthropic.types import ErrorResponse

from asyncspec.types.errors import OverloadedError
from tests.chat.samples import CITY, HELLO
from tests.gateway.doubles import gate_steps
from tests.gateway.messages.calling import (
    CLOCK,
    KEY,
    SEARCH,
    arguments,
    assistant,
    client_of,
    create,
    result,
    system,
    text,
    use,
    user,
)
from tests.gateway.wire import post, read_reply, send
from tests.server import wait_until

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AA=="}}
CITED = {"type": "document", "source": {"type": "text", "data": "A"}, "citations": {"enabled": True}}
DAMAGED = {"type": "thinking", "thinking": "", "signature": "asyncspec.1.A"}
UNKNOWN_TOOL = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "gone"}}
FORMAT = {"type": "json_schema", "schema": CITY}
KEYED = {"x-api-key": KEY}


def failure(call, kind):
    with pytest.raises(kind) as caught:
        call()
    body = ErrorResponse.model_validate(caught.value.body)
    assert body.request_id == caught.value.request_id
    return body.error


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": []}, "at least one message"),
        ({"messages": [user(IMAGE)]}, "image is not supported"),
        ({"messages": [user(result("a", [IMAGE]))]}, "image is not supported"),
        ({"messages": [user(PDF)]}, "'base64' is not supported"),
        ({"messages": [user(CITED)]}, "citations"),
        ({"messages": [user(use("clock"))]}, "'tool_use'"),
        ({"messages": [user(result("a", "A", status="running"))]}, "status"),
        ({"messages": [*HELLO, assistant({"type": "server_tool_use"}), *HELLO]}, "'server_tool_use'"),
        ({"messages": [*HELLO, assistant(DAMAGED), *HELLO]}, "signature"),
        ({"messages": [*HELLO, assistant(use("clock"))]}, "tool_result must follow"),
        ({"messages": [*HELLO, assistant({"type": "thinking", "thinking": "So"})]}, "only thinking"),
        ({"messages": [*HELLO, system(UNKNOWN_TOOL)]}, "'gone'"),
        ({"tools": [SEARCH, CLOCK], "tool_choice": {"type": "tool", "name": "web_search"}}, "demands 'web_search'"),
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "demands 'web_search'"),
        ({"tools": [CLOCK], "tool_choice": {"type": "tool", "name": "gone"}}, "'gone'"),
        ({"tools": [CLOCK], "tool_choice": {"type": "tool"}}, "needs a name"),
        ({"tools": [{"type": "function", "function": CLOCK}]}, "OpenAI's shape"),
        ({"tools": [{"name": "weather", "parameters": CITY}]}, "OpenAI's shape"),
        ({"documents": [{"text": "A fox."}]}, "does not read documents"),
        ({"tools": [{"input_schema": CITY}]}, "needs a name"),
        ({"tools": [CLOCK, CLOCK | {"description": "Another."}]}, "Two different tools"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"output_config": {"task_budget": {"type": "tokens", "total": 9}}}, "task_budget"),
        ({"output_config": {"format": FORMAT}, "output_format": FORMAT | {"schema": {}}}, "one constraint"),
        ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "clear_tool_uses"),
        ({"context_management": {"edits": [{"type": "clear_thinking_20251015"}]}}, "clear_thinking"),
        ({"compaction": {"type": "summarize"}}, "compaction"),
        ({"container": "box"}, "container"),
        ({"thread": {"type": "create"}}, "thread"),
        ({"resumption": {"type": "enabled"}}, "resumption"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(client, fields, cause):
    error = failure(lambda: client.messages.create(**arguments(**fields), stream=True), anthropic.BadRequestError)
    assert error.type == "invalid_request_error"
    assert cause in error.message


def test_a_long_prompt_is_counted_and_refused_in_anthropics_words(client):
    messages = [user(text("? " * 1000))]
    count = client.messages.count_tokens(model="tiny", messages=messages).input_tokens
    error = failure(lambda: create(client, messages=messages), anthropic.BadRequestError)
    assert error.message == f"prompt is too long: {count} tokens > 1023 maximum"

    error = failure(lambda: create(client, system="? " * 40_000), anthropic.BadRequestError)
    assert re.match("prompt is too long.*characters", error.message)


def test_the_package_raises_the_right_exception(server, client, monkeypatch):
    def kind(exception, call=lambda: create(client)):
        return failure(call, exception).type

    def overload():
        raise OverloadedError("Too many.")

    with client_of(server, "wrong") as stranger:
        assert kind(anthropic.AuthenticationError, lambda: create(stranger)) == "authentication_error"
        assert kind(anthropic.AuthenticationError, stranger.models.list) == "authentication_error"
    foreign = client.with_options(default_headers={"Origin": "https://other.example"})
    assert kind(anthropic.PermissionDeniedError, lambda: create(foreign)) == "permission_error"
    assert kind(anthropic.NotFoundError, lambda: create(client, model="claude")) == "not_found_error"
    assert kind(anthropic.NotFoundError, lambda: client.models.retrieve("claude")) == "not_found_error"
    assert kind(anthropic.NotFoundError, client.messages.batches.list) == "not_found_error"
    monkeypatch.setattr(server.engine, "check_capacity", overload)
    assert kind(anthropic.RateLimitError) == "rate_limit_error"
    monkeypatch.setattr(server.service, "draining", True)
    assert kind(anthropic.InternalServerError) == "overloaded_error"


def test_errors_of_http_itself_have_the_shape_too(server):
    with send(server, post(b"{}", "/v1/messages?beta=true", "A header without a colon\r\n")) as connection:
        unreadable = read_reply(connection)
    responses = [
        unreadable,
        server.http.post("/v1/messages/count_tokens", content=b"{", headers=KEYED),
        server.http.get("/v1/messages", headers=KEYED),
        server.http.post("/v1/messages", content=b" " * 100_001, headers=KEYED),
    ]
    assert [(each.status_code, each.json()["type"], each.json()["error"]["type"]) for each in responses] == [
        (400, "error", "invalid_request_error"),
        (400, "error", "invalid_request_error"),
        (405, "error", "invalid_request_error"),
        (413, "error", "request_too_large"),
    ]
    assert responses[2].headers["allow"] == "POST"


def test_a_failure_in_mid_stream_is_an_error_event(server, client, monkeypatch):
    with gate_steps(monkeypatch, server) as gate, client.messages.stream(**arguments(ignore_eos=True)) as stream:
        gate.let_pass(1)
        wait_until(lambda: gate.arrivals == 2)
        gate.failure = RuntimeError()
        gate.open()
        assert failure(stream.until_done, anthropic.APIStatusError).type == "api_error"
    assert create(client).usage.output_tokens
