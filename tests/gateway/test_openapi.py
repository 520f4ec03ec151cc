"""Requests generated from the OpenAPI document, valid and not."""

import pytest
import schemathesis
from hypothesis import Phase, given, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from tests.gateway.wire import HELLO
from tests.server import running_server

CHECKS = [not_a_server_error, content_type_conformance, response_schema_conformance]
EXAMPLES = 12

# Chance alone seldom gets past these, and so would seldom reach the engine.
WAY_IN = {
    "/v1/chat/completions": {"model": "", "messages": HELLO},
    "/v1/completions": {"model": "", "prompt": "The fox"},
    "/v1/messages": {"model": "", "messages": HELLO},
    "/v1/responses": {"model": "", "input": "Hello"},
}


@pytest.fixture(scope="module")
def document(tiny_model):
    with running_server(tiny_model, max_model_len=64, max_choices=4) as server:
        yield schemathesis.openapi.from_url(f"{server.url}/openapi.json")
        server.wait_until_idle()


def test_the_document_is_valid_openapi(document):
    document.validate()


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/messages/count_tokens"])
def test_each_protocols_reply_and_error_match_the_document(document, path):
    cases = [document[path]["POST"].Case(body={"messages": messages}) for messages in (HELLO, [])]
    assert [case.call_and_validate(checks=CHECKS).status_code for case in cases] == [200, 400]


@pytest.mark.slow
@pytest.mark.parametrize("mode", schemathesis.GenerationMode, ids=lambda mode: mode.value)
@pytest.mark.parametrize("path", [*WAY_IN, "/tokenize", "/detokenize"])
def test_no_request_gets_a_500_and_every_reply_matches_the_document(document, path, mode):
    @given(document[path]["POST"].as_strategy(generation_mode=mode))
    @settings(max_examples=EXAMPLES, phases=[Phase.generate])
    def check(case):
        case.call_and_validate(checks=CHECKS)
        if path in WAY_IN and isinstance(case.body, dict):
            for name, value in case.body.items():
                case.body = WAY_IN[path] | {name: value}
                case.call_and_validate(checks=CHECKS)

    check()
