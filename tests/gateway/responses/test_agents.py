"""Requests in the shapes that Codex 0.177 and the AI SDK 7.1 send."""

import json
import re

import openai
import pytest
from openai.types.responses import Response

from asyncspec.chat.prompt import Chat
from asyncspec.engine.stream import Stream
from asyncspec.types.errors import EngineError
from gateway.responses.output import InputReader
from tests.chat.samples import EDITS, EDITS_REGEX
from tests.gateway.responses.checks import ENDINGS, TOOL, checked, said, user
from tests.server import wait_until

SHORT = {"model": "tiny", "max_output_tokens": 12, "temperature": 0}
EDIT = {
    "type": "custom",
    "name": "edit",
    "description": "Changes files.",
    "format": {"type": "grammar", "syntax": "lark", "definition": EDITS},
}
NOTE = {"type": "custom", "name": "note"}
FILES = {"type": "namespace", "name": "files", "description": "They are on a disk.", "tools": [TOOL, NOTE]}
HOSTED = [
    {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": {"type": "object"}},
    {"type": "web_search", "external_web_access": False, "search_content_types": ["text"]},
]
CODEX = {
    "model": "tiny",
    "tools": [TOOL | {"strict": False}, EDIT, FILES, *HOSTED],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"effort": "medium", "summary": "auto"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "thread",
    "text": {"verbosity": "low"},
    "client_metadata": {"thread_id": "thread"},
}


def message(role, *texts):
    content = [{"type": "input_text", "text": text} for text in texts]
    return {"type": "message", "id": f"msg_{role}", "role": role, "content": content}


RULES, TASK = message("developer", "You write code.", "Ask first."), message("user", "Add a file.")


def forcing(kind, name, **choice):
    """A random model makes a whole call only if it has to."""
    chosen = {"type": kind, "name": name} | choice
    return {"tool_choice": chosen, "finish_within_budget": True, "max_output_tokens": 90, "seed": 1}


def stream(server, **body):
    reply = server.http.post("/v1/responses", json=body | {"stream": True})
    assert reply.status_code == 200, reply.text
    return checked([json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: ")])


def send(socket, **body):
    socket.send({"type": "response.create", "stream": True} | body)
    events = [socket.recv()]
    while events[-1].type not in (*ENDINGS, "error"):
        events.append(socket.recv())
    return checked(events)


@pytest.fixture
def prompts(monkeypatch):
    """The text of each prompt so far."""
    seen, prepare = [], Chat.prepare

    def noting(self, conversation):
        seen.append((prompt := prepare(self, conversation)).text)
        return prompt

    monkeypatch.setattr(Chat, "prepare", noting)
    return seen


def test_codex_gets_a_patch_that_follows_its_grammar_and_sends_back_the_result(server, prompts):
    request = CODEX | forcing("custom", "edit") | {"input": [RULES, TASK]}
    response = stream(server, **request)
    [call] = response["output"]
    assert (call["type"], call["name"], call["status"]) == ("custom_tool_call", "edit", "completed")
    assert re.fullmatch(EDITS_REGEX, call["input"])
    assert json.dumps(EDITS)[1:-1] in prompts[0] and "Keep your answers short" in prompts[0]
    whole = server.http.post("/v1/responses", json=request | {"speculation": "off"})
    assert said(Response.model_validate_json(whole.content).to_dict()) == said(response)

    result = {"type": "custom_tool_call_output", "id": "ctco_1", "call_id": call["call_id"], "output": "Written."}
    stream(server, **CODEX | SHORT, input=[RULES, TASK, call, result])
    assert json.dumps({"input": call["input"]}, ensure_ascii=False) in prompts[-1] and "Written." in prompts[-1]


def test_codex_warms_the_cache_on_its_socket_and_goes_on_from_there(server, prompts):
    request = CODEX | SHORT | {"cache_salt": "warm"}
    with server.client.responses.connect() as socket:
        warm = send(socket, **request, input=[RULES], generate=False)
        assert (warm["status"], warm["output"], warm["usage"]["output_tokens"]) == ("completed", [], 0)
        first = send(socket, **request, input=[TASK], previous_response_id=warm["id"])
    assert first["usage"]["input_tokens_details"]["cached_tokens"] > warm["usage"]["input_tokens"] - 48
    assert said(first) == said(stream(server, **CODEX | SHORT, input=[RULES, TASK]))
    assert prompts[1] == prompts[2]


def test_tools_that_come_as_an_item_last_for_the_conversation(server, prompts):
    """For some models Codex sends no `tools`, and warms up with no input."""
    request = {name: value for name, value in CODEX.items() if name != "tools"} | SHORT
    default = {"type": "namespace", "name": "functions", "description": "", "tools": [EDIT]}
    tools = {"type": "additional_tools", "id": "at_1", "role": "developer", "tools": [default, FILES]}
    with server.client.responses.connect() as socket:
        warm = send(socket, **request, input=[], generate=False)
        forced = request | forcing("custom", "edit")
        first = send(socket, **forced, input=[tools, RULES, TASK], previous_response_id=warm["id"])
        [call] = first["output"]
        output = [{"type": "input_text", "text": "Written."}]
        result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": output}
        send(socket, **request, input=[result], previous_response_id=first["id"])
        send(socket, **request, input=[tools, RULES, TASK, call, result])
    assert (call["namespace"], call["name"]) == ("functions", "edit")
    assert prompts[-1] == prompts[-2] and '"files.note"' in prompts[-1]


@pytest.mark.parametrize("warming", [{"generate": False}, {"prompt_cache_options": {"prewarm": True}}])
def test_a_warm_up_over_http_generates_nothing_whatever_the_reply_would_be(server, warming):
    request = {"input": "Hello.", "tools": [EDIT], "min_tokens": 5} | forcing("custom", "edit")
    warm = server.http.post("/v1/responses", json=request | warming).json()
    assert (warm["status"], warm["output"], warm["usage"]["output_tokens"]) == ("completed", [], 0)
    later = stream(server, **request | {"input": [], "previous_response_id": warm["id"]})
    assert said(later) == said(stream(server, **request))


def test_a_hosted_tool_that_is_only_offered_is_left_out_with_a_note(server, prompts):
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "web_search"}, TOOL]}
    plain = stream(server, **SHORT, input="Hello.", tools=[TOOL])
    for choice in "auto", allowed:
        response = stream(server, **SHORT, input="Hello.", tools=[TOOL, *HOSTED], tool_choice=choice)
        assert (prompts[-1], response["tools"], plain["notes"]) == (prompts[0], plain["tools"], [])
        assert [note.split()[1] for note in response["notes"]] == ["tool_search", "web_search"]


def test_tools_of_one_name_are_told_apart_by_their_namespace(server, prompts):
    request = {"input": "Hello.", "tools": [TOOL, FILES, FILES | {"name": "web"}]}
    for namespace in None, "files", "web":
        [call] = stream(server, **request, **forcing("function", "weather", namespace=namespace))["output"]
        assert (call.get("namespace"), call["name"]) == (namespace, "weather")
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Sunny."}
    stream(server, **request | SHORT | {"input": [user("Hello."), call, result]})
    assert '{"name": "web.weather", "arguments"' in prompts[-1]
    assert prompts[-1].count("About the files tools: They are on a disk.") == 1
    refusal = server.http.post("/v1/responses", json=request | forcing("custom", "note"))
    assert "files.note or web.note" in refusal.json()["error"]["message"]


def test_the_ai_sdk_cites_earlier_items_and_names_a_tool_without_its_namespace(thinker, prompts):
    request = {"tools": [FILES], "include": ["web_search_call.action.sources"], "thinking_token_budget": 3}
    hello = user([{"type": "input_text", "text": "Hello."}])
    first = stream(thinker, **request, **forcing("custom", "note"), input=[hello])
    result = {"type": "custom_tool_call_output", "call_id": first["output"][-1]["call_id"], "output": "Noted."}
    items = [hello, *first["output"], result]
    second = stream(thinker, **request, seed=1, max_output_tokens=12, input=items)
    kinds = [item["type"] for item in first["output"] + second["output"]]
    assert kinds == ["reasoning", "custom_tool_call", "reasoning", "message"]

    items += [*second["output"], user("And?")]
    stream(thinker, **request, **SHORT, input=items)
    for kind in {"type": "item_reference"}, {}:
        cited = [kind | {"id": item["id"]} if "id" in item else item for item in items]
        stream(thinker, **request, **SHORT, input=cited)
        assert prompts[-1] == prompts[2]


def test_only_the_items_of_a_stored_response_can_be_cited(server):
    deleted, unkept = (server.client.responses.create(input="Hello.", store=store, **SHORT) for store in (True, False))
    server.client.responses.delete(deleted.id)
    for gone in deleted, unkept:
        with pytest.raises(openai.BadRequestError, match=gone.output[0].id) as refusal:
            server.client.responses.create(input=[{"type": "item_reference", "id": gone.output[0].id}], **SHORT)
        assert refusal.value.code == "item_not_found"


def test_a_reply_that_the_user_stopped_can_be_cited_and_deleted(server, prompts):
    request = {"model": "tiny", "input": "Hello.", "extra_body": {"guided_regex": "[ab]{9000}"}}
    with server.client.responses.create(**request, stream=True) as events:
        response = next(events).response
        item_id = next(event.item_id for event in events if event.type == "response.output_text.delta")
    wait_until(lambda: server.http.get(f"/v1/responses/{response.id}").status_code == 200)
    stopped = server.client.responses.retrieve(response.id)
    items = [user("Hello."), {"type": "item_reference", "id": item_id}, user("Shorter.")]
    stream(server, **SHORT, input=items)
    assert stopped.status == "cancelled" and f"\n{stopped.output_text}<|im_end|>" in prompts[-1]
    server.client.responses.delete(response.id)
    assert server.http.post("/v1/responses", json=SHORT | {"input": items}).status_code == 400


def test_what_came_before_a_failure_can_be_cited(server, prompts, monkeypatch):
    read, steps = Stream.__anext__, iter(range(2))

    async def fail_later(stream):
        if next(steps, None) is None:
            raise EngineError("The runner failed.")
        return await read(stream)

    with monkeypatch.context() as patch:
        patch.setattr(Stream, "__anext__", fail_later)
        failed = stream(server, input="Hello.", guided_regex="[ab]{9000}")
    stream(server, **SHORT, input=[user("Hello."), {"id": failed["output"][0]["id"]}, user("Again.")])
    assert failed["status"] == "failed" and f"\n{said(failed)[0][1]}<|im_end|>" in prompts[-1]


def test_a_client_that_asks_for_a_summary_gets_the_reasoning_as_one_too(thinker, prompts):
    request = {"input": "Hello.", "guided_choice": ["Yes."], "thinking_token_budget": 8, "seed": 1}
    plain = stream(thinker, **request, reasoning={"effort": "low"})
    request["reasoning"] = {"effort": "low", "summary": "detailed"}
    with thinker.client.responses.stream(model="tiny", input="Hello.", extra_body=request) as events:
        assert events.get_final_response().output[0].summary[0].text == said(plain)[0][1]
    summed = stream(thinker, **request)
    assert (said(summed), plain["output"][0]["summary"]) == (said(plain), [])

    for items in plain["output"], summed["output"], [{"id": item["id"]} for item in summed["output"]]:
        stream(thinker, **SHORT, input=[user("Hello."), *items, user("And?")])
    assert prompts[-1] == prompts[-2] == prompts[-3]


def test_a_conversation_cannot_outgrow_the_store_with_reasoning_that_the_template_drops(server, monkeypatch):
    monkeypatch.setattr("gateway.responses.start.MAX_BYTES", 1500)
    request = SHORT | {"input": [{"type": "reasoning", "content": "x" * 1000}, user("And?")]}
    for _ in range(2):
        request["previous_response_id"] = stream(server, **request)["id"]
    refusal = server.http.post("/v1/responses", json=request).json()["error"]
    assert refusal["param"] == "previous_response_id" and "1500 bytes" in refusal["message"]


@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_an_input_is_the_same_however_its_arguments_are_chunked(ensure_ascii):
    text = 'a: "b"\\u\n\x01é🦊\\'
    arguments = json.dumps({"input": text}, indent=1, ensure_ascii=ensure_ascii)
    for size in range(1, len(arguments) + 1):
        reader = InputReader()
        assert "".join(reader.read(arguments[at : at + size]) for at in range(0, len(arguments), size)) == text
