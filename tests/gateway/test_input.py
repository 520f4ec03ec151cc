"""Null and empty mean absent, harmless extras pass, and whatever would change the output is honoured or refused."""

import codecs
import json

import pytest

from gateway.completions.chat import ChatRequest
from tests.gateway.wire import CHAT, HELLO, chat

TOOL = {"type": "function", "function": {"name": "f", "strict": True, "parameters": {"type": "object"}}}
ALL_NULL = dict.fromkeys(set(ChatRequest.__struct_fields__) - {"messages", "max_tokens", "seed"})


def choices_of(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"]


@pytest.mark.parametrize(
    "fields",
    [
        ALL_NULL,
        {"tools": []},
        {"tools": None, "tool_choice": "auto"},
        {"tools": [TOOL], "tool_choice": "none"},
        {"model": "", "stop": [], "logit_bias": {}, "response_format": {}, "structured_outputs": {}},
        {"stop": "", "prediction": {"type": "content", "content": ""}, "stream_options": {"include_usage": True}},
        {"structured_outputs": {"json": None, "structural_tag": None, "disable_any_whitespace": False}},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "How are you?"}], "id": 7}]},
        {"max_tokens": None, "max_completion_tokens": 8},
        {"max_tokens": 8.0, "temperature": 1, "top_k": -1, "top_logprobs": 0},
        {"user": "u", "metadata": {"a": "b"}, "store": True, "service_tier": "auto", "cache_prompt": True},
        {"best_of": 1, "use_beam_search": False, "modalities": ["text"], "bad_words": [], "echo": False},
        {"regex": None, "ebnf": None, "no_stop_trim": False, "separate_reasoning": True},  # as routers add
        {"model": "org/alias"},
        {"tool_choice": "", "top_p": "", "response_format": "", "guided_json": ""},  # as forms send
        {"structured_outputs": {"disable_fallback": False, "_backend": None, "_backend_was_auto": False}},
    ],
)
def test_a_variation_gives_the_same_reply(tiny_server, fields):
    assert choices_of(chat(tiny_server, **fields)) == choices_of(chat(tiny_server))


@pytest.mark.parametrize(
    ("usual", "variant"),
    [
        ({"role": "system", "content": "Be brief."}, {"role": "developer", "content": "Be brief."}),
        ({"role": "assistant", "content": ""}, {"role": "assistant", "content": None, "tool_calls": None}),
        ({"role": "assistant", "content": ""}, {"role": "assistant"}),
    ],
)
def test_a_variation_of_a_message_gives_the_same_reply(tiny_server, usual, variant):
    first, second = (choices_of(chat(tiny_server, messages=[message, *HELLO])) for message in (usual, variant))
    assert first == second


def test_a_byte_order_mark_chunks_and_a_missing_content_type_do_not_matter(tiny_server):
    body = json.dumps({"messages": HELLO, "max_tokens": 8, "seed": 1}, indent=2).replace("\n", "\r\n").encode()
    response = tiny_server.http.post(CHAT, content=iter([codecs.BOM_UTF8, body[:9], body[9:]]))
    assert choices_of(response) == choices_of(chat(tiny_server))


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"messages": [{"role": "user", "content": "fox, " * 1000}]}, "maximum context length"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": "nan"}, "temperature"),
        ({"top_p": 2}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 129}, "128"),
        ({"stop": ["a"] * 33}, "stop"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"logit_bias": {"fox": 1}}, "logit_bias"),
        ({"best_of": 2}, "best_of"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"functions": [TOOL["function"]]}, "functions"),
        ({"guided_jsn": {"type": "object"}}, "guided_jsn"),
        ({"json_schema": {"type": "object"}}, "json_schema"),
        ({"structured_outputs": {"structural_tag": "x"}}, "structural_tag"),
        ({"structured_outputs": {"regexp": "x"}}, "regexp"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "one constraint"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "one constraint"),
        ({"guided_regex": "a", "guided_decoding_backend": "mine"}, "guided_decoding_backend"),
        ({"guided_regex": "("}, "regex"),
        ({"guided_json": "{not json"}, "schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}}, "json_schema.schema"),
        ({"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice"),
    ],
)
def test_a_bad_request_gets_a_400_that_names_the_cause_before_any_stream(tiny_server, fields, named):
    response = chat(tiny_server, **fields, stream=True)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert named in f"{error['message']} {error['param']}"


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (b"", "not valid JSON"),
        (b'{"messages": [', "not valid JSON"),
        (b'{"a": "\xff"}', "not valid JSON"),
        (b'{"a": "\\ud800"}', "not valid JSON"),
        (b'{"a": 1e999}', "not valid JSON"),
        (b"[]", "JSON object"),
        pytest.param(b'{"a":' * 129 + b"1" + b"}" * 129, "128 levels", id="just too deep"),
        pytest.param(b'{"a":' * 128 + b"1" + b"}" * 128, "messages", id="just shallow enough"),
        pytest.param(b"[" * 100_000, "128 levels", id="far too deep"),
        pytest.param(b"[" + b"[]," * 200_000, "brackets", id="too wide"),
    ],
)
def test_a_bad_body_gets_a_400(tiny_server, body, named):
    response = tiny_server.http.post(CHAT, content=body)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


def test_param_is_the_path_of_a_missing_field(tiny_server):
    assert chat(tiny_server, tools=[{"type": "function", "name": "f"}]).json()["error"]["param"] == "tools[0].function"


def test_unknown_models_routes_and_methods_get_openai_errors(tiny_server):
    http = tiny_server.http
    responses = [chat(tiny_server, model="gpt-4"), http.get("/v1/models/gpt-4"), http.get("/v1/none"), http.get(CHAT)]
    assert [response.status_code for response in responses] == [404, 404, 404, 405]
    assert [response.json()["error"]["code"] for response in responses] == ["model_not_found"] * 2 + [None] * 2
