"""One conversation becomes one request and gets one reply, whichever protocol or class it comes through."""

import json

import pytest
from msgspec.structs import replace
from websockets.sync.client import connect

from asyncspec import LLM, Constraint, SamplingParams
from asyncspec.engine.driver import Engine
from tests.chat.samples import CITY, CLOCK, HELLO, TAGGED_TEMPLATE, WEATHER, history, tokenizer_with
from tests.models import CHAT_TEMPLATE, save_tiny_model
from tests.server import running_server

TOOLS = [WEATHER, CLOCK]
NAMED = {"type": "function", "function": {"name": "weather"}}
SAMPLING = {"seed": 3, "temperature": 0.8}
MAX_TOKENS = 120
HINTS = {"prediction": "The quick brown fox", "cache_salt": "mine"}

# Messages, options and the answer's schema. No two of them may come to the same request.
CONVERSATIONS = {
    "plain": (HELLO, {}, None),
    "system": ([{"role": "developer", "content": "Be brief."}, *HELLO], {}, None),
    "schema": (HELLO, {}, CITY),
    "tools": (HELLO, {"tools": TOOLS}, None),
    "tools and schema": (HELLO, {"tools": TOOLS}, CITY),
    "required": (HELLO, {"tools": TOOLS, "tool_choice": "required", "reasoning_effort": "none"}, None),
    "named": (HELLO, {"tools": TOOLS, "tool_choice": NAMED, "reasoning_effort": "none"}, None),
    "one call": (HELLO, {"tools": TOOLS, "parallel_tool_calls": False}, None),
    "results, no more calls": (history("Oslo", "Rome"), {"tools": TOOLS, "tool_choice": "none"}, None),
    "no reasoning": (HELLO, {"reasoning_effort": "none"}, CITY),
    "template variable": (HELLO, {"chat_template_kwargs": {"enable_thinking": False}}, {"type": "boolean"}),
    "verbosity": (HELLO, {"verbosity": "low"}, None),
    "no generation prompt": (HELLO, {"add_generation_prompt": False}, None),
    "continued": ([*HELLO, {"role": "assistant", "content": "I am"}], {"continue_final_message": True}, None),
}


@pytest.fixture(
    scope="module", params=[TAGGED_TEMPLATE, CHAT_TEMPLATE], ids=["own tool format", "built-in tool prompt"]
)
def doors(request, tmp_path_factory):
    tokenizer = tokenizer_with("<think>", "</think>", "<tool_call>", "</tool_call>")
    model = save_tiny_model(tmp_path_factory.mktemp("doors"), tokenizer=tokenizer, max_position_embeddings=2048)
    settings = {"chat_template": request.param, "reasoning_parser": "think", "threads": 1, "kv_cache_tokens": 8192}
    with running_server(model, **settings) as server, LLM(model, **settings) as llm:
        yield server, llm


@pytest.fixture
def submitted(monkeypatch):
    requests, submit = [], Engine.submit

    def record(engine, request):
        requests.append(replace(request, group=""))  # a name of its own for each
        return submit(engine, request)

    monkeypatch.setattr(Engine, "submit", record)
    return requests


def post(server, route, body):
    response = server.http.post(route, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def wire_fields():
    return SAMPLING | HINTS | {"prediction": {"type": "content", "content": HINTS["prediction"]}}


def chat_body(messages, options, schema):
    answer = schema and {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return {"messages": messages, "max_tokens": MAX_TOKENS, "response_format": answer} | options | wire_fields()


def through_chat(server, *conversation):
    message = post(server, "/v1/chat/completions", chat_body(*conversation))["choices"][0]["message"]
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", [])]
    return message.get("reasoning_content", ""), message["content"] or "", calls


def through_class(llm, messages, options, schema):
    params = SamplingParams(max_tokens=MAX_TOKENS, structured_outputs=schema and Constraint(json=schema), **SAMPLING)
    [output] = llm.chat(messages, params, use_tqdm=False, **options, **HINTS)
    message = output.outputs[0].message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls]
    return message.reasoning_content or "", message.content, calls


def responses_body(messages, options, schema):
    def flat(tool):
        return {"type": "function", **tool["function"]}

    items = []
    for message in messages:
        if message["role"] == "tool":
            items += [
                {"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}
            ]
        elif "tool_calls" in message:
            items += [{"type": "function_call", "call_id": c["id"], **c["function"]} for c in message["tool_calls"]]
        else:
            items += [message]
    body = {"input": items, "max_output_tokens": MAX_TOKENS} | options | wire_fields()
    body["tools"] = [flat(tool) for tool in options.get("tools", [])]
    if options.get("tool_choice") == NAMED:
        body["tool_choice"] = flat(NAMED)
    answer = schema and {"type": "json_schema", "name": "answer", "schema": schema}
    return body | {"text": {"format": answer, "verbosity": options.get("verbosity")}, "verbosity": None}


def said(response):
    def text(kind):
        return "".join(item["content"][0]["text"] for item in response["output"] if item["type"] == kind)

    calls = [(item["name"], item["arguments"]) for item in response["output"] if item["type"] == "function_call"]
    return text("reasoning"), text("message"), calls


def through_websocket(server, body):
    with connect(server.ws_url) as socket:
        socket.send(json.dumps({"type": "response.create"} | body))
        last = next(
            event for event in map(json.loads, socket) if event["type"].endswith(("completed", "incomplete", "error"))
        )
    return said(last["response"])


def messages_body(messages, options, schema):
    """Each option is said in Anthropic's way, where it has one."""

    def turn(message):
        if message["role"] == "tool":
            result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}
            return {"role": "user", "content": [result]}
        calls = [(call["id"], *call["function"].values()) for call in message.get("tool_calls", [])]
        uses = [{"type": "tool_use", "id": id, "name": name, "input": json.loads(text)} for id, name, text in calls]
        return {"role": message["role"], "content": uses or message["content"]}

    def tool(name, description=None, parameters=None):
        return {"name": name, "description": description, "input_schema": parameters}

    rest = {name: value for name, value in options.items() if name != "continue_final_message"}
    choice = rest.pop("tool_choice", "auto")
    choice = {"type": "tool", "name": "weather"} if choice == NAMED else {"type": choice.replace("required", "any")}
    body = {
        "system": [{"type": "text", "text": one["content"]} for one in messages if one["role"] == "developer"],
        "messages": [turn(message) for message in messages if message["role"] != "developer"],
        "max_tokens": MAX_TOKENS,
        "tools": [tool(**one["function"]) for one in rest.pop("tools", [])],
        "tool_choice": choice | {"disable_parallel_tool_use": not rest.pop("parallel_tool_calls", True)},
        "thinking": {"type": "disabled"} if rest.pop("reasoning_effort", None) else None,
        "output_config": schema and {"format": {"type": "json_schema", "schema": schema}},
    }
    return body | rest | wire_fields()


def through_messages(server, body):
    """Streamed, since only that shows a call's arguments as text."""
    texts, calls = {"thinking": "", "text": ""}, []
    lines = server.http.post("/v1/messages", json=body | {"stream": True}).text.split("\n")
    for event in (json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")):
        delta = event.get("delta", {})
        texts = {kind: text + delta.get(kind, "") for kind, text in texts.items()}
        if name := event.get("content_block", {}).get("name"):
            calls.append((name, ""))
        elif "partial_json" in delta:
            calls[-1] = calls[-1][0], calls[-1][1] + delta["partial_json"]
    return *texts.values(), calls


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_every_door_gives_the_same_prompt_constraint_and_reply(doors, submitted, name):
    (server, llm), conversation = doors, CONVERSATIONS[name]
    body = responses_body(*conversation)

    reply = through_chat(server, *conversation)
    assert any(reply)
    assert said(post(server, "/v1/responses", body)) == reply
    assert through_websocket(server, body) == reply
    assert through_messages(server, messages_body(*conversation)) == reply
    assert through_class(llm, *conversation) == reply

    request = submitted[0]
    assert submitted == [request] * 5
    assert (request.cache_salt, server.engine.tokenizer.decode(request.prediction)) == ("mine", HINTS["prediction"])
    assert post(server, "/tokenize", chat_body(*conversation))["tokens"] == request.prompt
    assert post(server, "/v1/messages/count_tokens", messages_body(*conversation)) == {
        "input_tokens": len(request.prompt)
    }


def test_every_option_changes_the_request(doors, submitted):
    """Otherwise the doors could agree by all dropping it."""
    for conversation in CONVERSATIONS.values():
        through_class(doors[1], *conversation)
    assert len({repr(request) for request in submitted}) == len(CONVERSATIONS)


def test_the_effort_in_openais_field_wins_in_a_response(doors, submitted):
    body = responses_body(HELLO, {"reasoning": {"effort": "none"}, "reasoning_effort": "high"}, CITY)
    post(doors[0], "/v1/responses", body)
    through_chat(doors[0], *CONVERSATIONS["no reasoning"])
    assert submitted[0] == submitted[1]


def test_the_guides_options_hold_for_tools_and_are_not_checked_without_a_guide(doors, submitted):
    options = {"finish_within_budget": True, "guided_decoding_backend": "xgrammar", "guided_whitespace_pattern": ""}
    through_chat(doors[0], HELLO, {"tools": TOOLS} | options, None)
    constraint = submitted[0].params.structured_outputs
    assert (constraint.finish_within_budget, constraint.backend, constraint.whitespace_pattern) == (
        True,
        "llguidance",
        "",
    )

    unknown = {"messages": HELLO, "max_tokens": 1, "tools": TOOLS, "guided_decoding_backend": "other"}
    replies = [doors[0].http.post("/v1/chat/completions", json=unknown | {"tool_choice": c}) for c in ("auto", "none")]
    assert [reply.status_code for reply in replies] == [400, 200]


def test_a_continued_message_is_stored_as_one(doors, submitted):
    server, more = doors[0], {"role": "user", "content": "Go on."}
    first = post(server, "/v1/responses", responses_body(*CONVERSATIONS["continued"]))
    post(server, "/v1/responses", {"input": [more], "previous_response_id": first["id"], "max_output_tokens": 1})

    messages = [*HELLO, {"role": "assistant", "content": "I am" + said(first)[1]}, more]
    assert submitted[1].prompt == post(server, "/tokenize", {"messages": messages})["tokens"]
