import json
import re
from typing import Literal

import jsonschema
import openai
import pytest
from openai.types.responses import Response
from pydantic import BaseModel

from asyncspec.types.errors import EngineError
from gateway.responses.store import Store, Stored
from tests.chat.samples import CITY, WEATHER
from tests.gateway.responses.checks import TOOL, checked, said, user

SHORT = {"model": "tiny", "max_output_tokens": 12, "temperature": 0}


def chat_reply(server, messages, **options):
    return server.client.chat.completions.create(
        model="tiny", messages=messages, max_tokens=12, temperature=0, **options
    )


def test_a_response_says_what_a_chat_completion_says(server):
    raw = server.client.responses.with_raw_response.create(
        instructions="Be brief.", input="Hello.", top_logprobs=2, **SHORT
    )
    response = Response.model_validate_json(raw.content)
    expected = chat_reply(
        server, [{"role": "system", "content": "Be brief."}, user("Hello.")], logprobs=True, top_logprobs=2
    )

    assert response.output_text == expected.choices[0].message.content
    logprobs = response.output[0].content[0].logprobs
    assert [entry.to_dict() for entry in logprobs] == expected.choices[0].logprobs.to_dict()["content"]
    assert (response.usage.input_tokens, response.usage.output_tokens) == (expected.usage.prompt_tokens, 12)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_the_reported_seed_replays_a_response_as_a_stream(server):
    request = SHORT | {"input": "Hello.", "temperature": 1}
    whole = server.client.responses.create(**request)
    events = server.client.responses.create(stream=True, extra_body={"seed": whole.seed}, **request)
    assert said(checked(events)) == said(whole.to_dict())


class Verdict(BaseModel):
    mood: Literal["glad", "sad"]
    sure: bool


def test_the_clients_helpers_parse_a_format(server):
    request = {"model": "tiny", "input": "Hello.", "text_format": Verdict, "temperature": 0}
    parsed = server.client.responses.parse(**request).output_parsed
    with server.client.responses.stream(**request) as stream:
        assert stream.get_final_response().output_parsed == parsed
    assert isinstance(parsed, Verdict)


def test_an_empty_reply_still_has_a_message(server):
    events = server.client.responses.create(input="Hello.", stream=True, extra_body={"logit_bias": {1: 100}}, **SHORT)
    assert said(checked(events)) == [("message", "")]


def test_a_previous_response_is_the_history_without_its_instructions(server):
    first = server.client.responses.create(instructions="Be brief.", input="Hello.", **SHORT)
    second = server.client.responses.create(previous_response_id=first.id, input="And?", **SHORT)
    expected = chat_reply(server, [user("Hello."), {"role": "assistant", "content": first.output_text}, user("And?")])
    assert second.output_text == expected.choices[0].message.content
    assert second.usage.input_tokens == expected.usage.prompt_tokens


def test_only_a_stored_response_can_be_read_or_continued(server):
    responses = server.client.responses
    kept, unkept = (responses.create(input="Hello.", store=store, **SHORT) for store in (True, False))
    assert responses.retrieve(kept.id) == kept
    responses.delete(kept.id)
    for gone in kept, unkept:
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(gone.id)
        with pytest.raises(openai.BadRequestError) as refusal:
            responses.create(previous_response_id=gone.id, input="And?", **SHORT)
        assert refusal.value.code == "previous_response_not_found"


def test_a_full_store_drops_what_was_used_longest_ago():
    store = Store(max_bytes=30)
    for name in "abc":
        store.put(name, Stored(b"12345", b"67890"))
    store.get("a")
    store.put("d", Stored(b"12345", b"67890"))
    assert [name for name in "abcd" if store.get(name)] == ["a", "c", "d"]


def test_an_item_that_is_cited_outlasts_its_response():
    store = Store(max_bytes=25)
    store.put("item", b"12345")
    for name in "abc":
        store.put(name, Stored(b"12345", b"67890"))
        assert store.item("item") == b"12345"
    assert (store.get("a"), store.get("item"), store.item("c")) == (None, None, None)


def test_truncation_drops_the_fewest_old_turns_that_leave_room_and_keeps_the_system_message(thinker):
    system, last = {"role": "developer", "content": "Be brief."}, user("And?")
    turns = [[user(f"{n} " + "x" * 200), {"role": "assistant", "content": "y" * 100}] for n in range(200)]
    whole = [system, *(message for turn in turns for message in turn), last]
    cut = thinker.client.responses.create(input=whole, truncation="auto", **SHORT)
    expected = thinker.client.responses.create(input=[system, *whole[-7:]], truncation="auto", **SHORT)
    assert (said(cut.to_dict()), cut.usage.input_tokens) == (said(expected.to_dict()), expected.usage.input_tokens)
    assert (cut.notes, expected.notes) == (["Messages left out to fit the context: 394."], [])
    with pytest.raises(openai.BadRequestError, match="context"):
        thinker.client.responses.create(input=[system, *whole[-9:]], **SHORT)


def test_the_reasoning_of_earlier_turns_is_dropped_on_request_and_noted_if_it_cannot_be_kept(server, thinker):
    thought = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "So."}]}
    plain = [user("Hello."), {"role": "assistant", "content": "Yes."}, user("And?")]

    def ask(running, items, context):
        return running.client.responses.create(input=items, reasoning={"context": context}, **SHORT)

    items = [plain[0], thought, *plain[1:]]
    kept, dropped = ask(thinker, items, "all_turns"), ask(thinker, items, "current_turn")
    assert kept.usage.input_tokens > dropped.usage.input_tokens == ask(thinker, plain, "auto").usage.input_tokens
    assert (kept.notes, ask(server, items, "all_turns").notes) == (
        [],
        ["The chat template left out earlier reasoning."],
    )


def test_a_call_and_its_result_go_back_by_id_or_as_items(server):
    asked = {"model": "tiny", "tools": [TOOL], "tool_choice": {"type": "function", "name": "weather"}}
    first = checked(server.client.responses.create(input="Hello.", stream=True, temperature=0, **asked))
    (call,) = first["output"]
    jsonschema.validate(json.loads(call["arguments"]), CITY)

    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Sunny."}
    by_id = server.client.responses.create(previous_response_id=first["id"], input=[result], tools=[TOOL], **SHORT)
    as_items = server.client.responses.create(input=[user("Hello."), call, result], tools=[TOOL], **SHORT)
    called = {"role": "assistant", "tool_calls": [{"id": call["call_id"], "function": call}]}
    expected = chat_reply(server, [user("Hello."), called, {"role": "tool", "content": "Sunny."}], tools=[WEATHER])
    assert by_id.output_text == as_items.output_text == expected.choices[0].message.content
    assert by_id.usage.input_tokens == as_items.usage.input_tokens == expected.usage.prompt_tokens


def test_reasoning_text_and_calls_go_back_as_one_message(thinker):
    call = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    items = [
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "So."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        *[{"type": "function_call", "call_id": "a", **call}] * 2,
    ]
    message = {
        "role": "assistant",
        "reasoning_content": "So.",
        "content": "Wait.",
        "tool_calls": [{"function": call}] * 2,
    }
    response = thinker.client.responses.create(input=[user("Hello."), *items], **SHORT)
    expected = chat_reply(thinker, [user("Hello."), message])
    assert said(response.to_dict()) == [("reasoning", expected.choices[0].message.reasoning_content)]
    assert response.usage.input_tokens == expected.usage.prompt_tokens


def think(thinker, seed, bias=None, speculation="auto", **request):
    """A bias on the closing marker ends the reasoning after a few tokens."""
    token = thinker.engine.tokenizer.backend.token_to_id
    logit_bias = {token(text): value for text, value in ({"</think>": 4} | (bias or {})).items()}
    extra = {"seed": seed, "logit_bias": logit_bias, "speculation": speculation, "trace": True}
    events = thinker.client.responses.create(
        model="tiny", input="Hello.", stream=True, max_output_tokens=400, extra_body=extra | request
    )
    events = [event.to_dict() for event in events]
    return checked(events), [token["text"] for event in events for token in event.get("trace", {}).get("tokens", [])]


@pytest.mark.parametrize("seed", range(3))
def test_the_guide_starts_after_the_reasoning(thinker, seed):
    response, tokens = think(thinker, seed, structured_outputs={"regex": "[0-9]{4}"})
    thought, _, answer = "".join(tokens).partition("</think>")
    assert re.fullmatch("[0-9]{4}", answer)
    assert said(response) == [("reasoning", thought.strip()), ("message", answer)]
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] == tokens.index("</think>") + 1


@pytest.mark.parametrize("seed", [0, 1, 3])  # these write text before their call
def test_logprobs_cover_the_text_and_leave_out_reasoning_and_calls(thinker, seed):
    request = {"tools": [TOOL], "top_logprobs": 1, "bias": {"<tool_call>": 4, "<|im_end|>": 2}}
    response, tokens = think(thinker, seed, **request)
    reasoning, message, *_ = response["output"]
    (part,) = message["content"]
    spelled = bytes(byte for entry in part["logprobs"] for byte in entry["bytes"]).decode(errors="replace")
    assert reasoning["type"] == "reasoning" and "<tool_call>" in tokens
    assert spelled.strip() == part["text"].strip()


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_calls_follow_reasoning_and_speculation_does_not_change_them(thinker, tool_choice):
    request = {"tools": [TOOL], "tool_choice": tool_choice, "bias": {"<tool_call>": 8, "<|im_end|>": 5}}
    most_calls = 0
    for seed in range(4):
        response, _ = think(thinker, seed, **request)
        assert said(response) == said(think(thinker, seed, speculation="off", **request)[0])
        calls = [
            item for item in response["output"] if item["type"] == "function_call" and item["status"] == "completed"
        ]
        for call in calls:
            jsonschema.validate(json.loads(call["arguments"]), CITY)
        most_calls = max(most_calls, len(calls))
    assert most_calls > 1


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": []}, "Give input"),
        ({"input": [{"content": "Hello."}]}, "needs a role"),
        ({"input": [user([{"type": "input_image", "image_url": "data:,"}])]}, "input_image"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
        ({"input": "long " * 9000}, "context"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "needs a schema"),
        ({"text": {"format": {"type": "json_object"}}, "guided_regex": "a"}, "one constraint"),
        ({"input": [{"type": "item_reference"}]}, "needs an id"),
        ({"input": [{"type": "configuration_update", "reasoning": {"effort": "low"}}]}, "configuration_update"),
        ({"input": "long " * 9000, "truncation": "auto"}, "context"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "demands the web_search"),
        ({"tools": [TOOL, {"type": "mcp"}], "tool_choice": {"type": "mcp", "server_label": "a"}}, "demands the mcp"),
        ({"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [{"type": "shell"}]}}, "the shell"),
        ({"tools": [TOOL], "tool_choice": {"type": "custom", "name": "other"}}, "'other'"),
        ({"tools": [TOOL | {"type": "fnuction"}]}, "fnuction"),
        ({"tools": [WEATHER]}, "needs a `name`"),
        ({"tools": [{"type": "custom", "name": "a", "format": {"type": "grammar", "syntax": "lark"}}]}, "definition"),
        ({"tools": [TOOL | {"format": {"type": "grammar", "syntax": "regex", "definition": "a"}}]}, "type custom"),
        ({"tools": [TOOL | {"type": "custom"}]}, "type function"),
        ({"tools": [{"type": "function", "name": "a", "input_schema": CITY}]}, "input_schema"),
        ({"tools": [{"type": "namespace", "name": "n" * 129, "tools": [TOOL]}]}, "namespace's name"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ({"reasoning": {"experimental": {"persistent": {"deadline": "24h"}}}}, "reasoning.experimental"),
        ({"previous_input_messages": [user("Hello.")]}, "previous_input_messages"),
        ({"enable_response_messages": True}, "enable_response_messages"),
        ({"background": True}, "background"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_the_stream(server, fields, cause):
    reply = server.http.post("/v1/responses", json={"input": "Hello.", "stream": True} | fields)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]


def test_a_failure_after_the_start_ends_the_response_as_failed(server, monkeypatch):
    async def fail(stream):
        raise EngineError("The runner failed.")

    monkeypatch.setattr("asyncspec.engine.stream.Stream.__anext__", fail)
    response = checked(server.client.responses.create(input="Hello.", stream=True, **SHORT))
    assert (response["status"], response["error"]["message"]) == ("failed", "The runner failed.")
    with pytest.raises(openai.InternalServerError, match="The runner failed"):
        server.client.responses.create(input="Hello.", **SHORT)
