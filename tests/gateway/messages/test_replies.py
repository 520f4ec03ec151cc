"""What a client gets, streamed and not."""

import json
from typing import Literal

import anthropic
import pydantic
import pytest

from asyncspec.types.config import EngineConfig
from tests.chat.samples import CITY, HELLO, TAGGED_TEMPLATE
from tests.gateway.doubles import ScriptedEngine, gate_steps
from tests.gateway.messages.calling import (
    CLOCK,
    KEY,
    NO_THINKING,
    SEARCH,
    WEATHER,
    arguments,
    both_ways,
    client_of,
    create,
)
from tests.gateway.wire import post, read_until, send
from tests.server import running_server

NOTE = {"name": "note", "input_schema": {"type": "object"}}
NOTES = [{"text": 'é🦊 "} </tool_call>', "id": 2**70 + 1}, {}]
CALLS = "\n".join(f"<tool_call>\n{json.dumps({'name': 'note', 'arguments': note})}\n</tool_call>" for note in NOTES)
REPLY = f"<think>\nTwo notes.\n</think>\n\nHere they are.\n{CALLS}"


@pytest.fixture(scope="module")
def scripted(tiny_model):
    engine = ScriptedEngine(EngineConfig(model=tiny_model, threads=1, kv_cache_tokens=1024))
    settings = {"chat_template": TAGGED_TEMPLATE, "reasoning_parser": "think", "served_model_names": ["tiny"]}
    with running_server(engine, **settings) as server, client_of(server) as client:
        yield engine, client


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_thinking_text_and_calls_are_blocks_however_the_reply_is_cut_into_steps(scripted, size):
    engine, client = scripted
    engine.steps = [REPLY[start : start + size] for start in range(0, len(REPLY), size)]
    message = both_ways(client, tools=[NOTE])
    thought, said, *calls = message.content
    assert (thought.thinking, said.text, message.stop_reason) == ("Two notes.", "Here they are.", "tool_use")
    assert [(call.name, call.input) for call in calls] == [("note", note) for note in NOTES]
    assert len({call.id for call in calls}) == 2


def test_each_block_starts_grows_and_stops_before_the_next(scripted):
    engine, client = scripted
    engine.steps = [REPLY]
    events = client.messages.create(**arguments(tools=[NOTE]), stream=True)
    seen = [(event.type.removeprefix("content_block_"), getattr(event, "index", None)) for event in events]
    deltas = [2, 1, 1, 1]  # the thinking has its signature too
    blocks = [(kind, index) for index, count in enumerate(deltas) for kind in ["start", *["delta"] * count, "stop"]]
    assert seen == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]


def test_the_packages_tool_runner_goes_on_without_a_thread(scripted):
    engine, client = scripted
    engine.steps = ['</think><tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>']

    @anthropic.beta_tool
    def weather(city: str) -> str:
        engine.steps = [f"</think>Snow in {city}."]
        return "Snow."

    runner = client.beta.messages.tool_runner(**arguments(), tools=[weather], max_iterations=3)
    assert runner.until_done().content[0].text == "Snow in Oslo."


def test_a_call_that_is_cut_has_an_empty_input(client):
    choice = {"type": "any", "disable_parallel_tool_use": True}
    forced = {"tools": [WEATHER], "tool_choice": choice, "thinking": NO_THINKING, "guided_whitespace_pattern": ""}
    whole = create(client, **forced, max_tokens=200)
    cut = create(client, **forced, max_tokens=whole.usage.output_tokens - 8)
    assert (whole.stop_reason, cut.stop_reason) == ("tool_use", "max_tokens")
    assert [(call.name, call.input) for call in cut.content] == [("weather", {})]


def test_a_named_tool_is_called_once_with_valid_input(client):
    choice = {"type": "tool", "name": "weather"}
    message = both_ways(client, tools=[CLOCK, WEATHER], tool_choice=choice, thinking=NO_THINKING, max_tokens=200)
    (call,) = message.content
    assert (call.name, message.stop_reason) == ("weather", "tool_use")
    assert call.input["city"] in CITY["properties"]["city"]["enum"]


def thinking(server, **options):
    """The model never ends its reasoning by itself."""
    closing = server.engine.tokenizer.backend.token_to_id("</think>")
    config = {"type": "enabled", "budget_tokens": 9, **options}
    return {"thinking": config, "logit_bias": {closing: -100}, "guided_regex": "[0-9]{6}"}


def test_the_budget_ends_the_thinking(server, client):
    message = both_ways(client, **thinking(server))
    assert [block.type for block in message.content] == ["thinking", "text"]
    assert 10 <= message.usage.output_tokens_details.thinking_tokens <= 13  # the marker, and a character's end
    assert (len(message.content[1].text), message.stop_reason) == (6, "end_turn")


def test_thinking_that_is_not_displayed_still_reaches_the_next_turn(server, client, prompt_for):
    shown, omitted = (both_ways(client, **thinking(server, display=way)) for way in ("summarized", "omitted"))
    assert (omitted.content[0].thinking, omitted.content[1]) == ("", shown.content[1])
    for message in shown, omitted:
        prompt = prompt_for([*HELLO, {"role": "assistant", "content": message.content}, *HELLO])
        assert f"<think>{shown.content[0].thinking}</think>{shown.content[1].text}" in prompt
    assert both_ways(client, **thinking(server), include_reasoning=False).content == shown.content[1:]


def test_a_model_that_does_not_reason_answers_with_a_note_on_the_budget(tiny_server):
    with client_of(tiny_server) as client:
        plain, asked = create(client), create(client, thinking={"type": "enabled", "budget_tokens": 1024})
    assert asked.content == plain.content
    assert asked.notes == ["thinking.budget_tokens was left out: this model does not reason."]


def test_a_stop_sequence_is_named_and_left_out(client):
    fields = {"thinking": NO_THINKING, "guided_regex": "one(, two, three)?", "ignore_eos": True}
    message = both_ways(client, **fields, stop_sequences=["four", ", two"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("one", "stop_sequence", ", two")


def test_max_tokens_and_the_end_of_the_context_are_told_apart(server, client):
    room = server.engine.info.max_model_len - client.messages.count_tokens(model="tiny", messages=HELLO).input_tokens
    replies = [create(client, max_tokens=limit, ignore_eos=True) for limit in (5, room, 32000)]
    assert [(reply.stop_reason, reply.usage.output_tokens) for reply in replies] == [
        ("max_tokens", 5),
        ("max_tokens", room),
        ("model_context_window_exceeded", room),
    ]


def test_no_tokens_fills_the_cache_and_cached_tokens_are_counted_apart(client):
    asked = {"system": "The quick brown fox. " * 20, "tools": [WEATHER]}
    count = client.messages.count_tokens(model="tiny", messages=HELLO, **asked).input_tokens
    warming = create(client, **asked, cache_salt="cold", max_tokens=0)
    assert (warming.content, warming.stop_reason, warming.usage.output_tokens) == ([], "max_tokens", 0)
    assert (warming.usage.input_tokens, warming.usage.cache_read_input_tokens) == (count, 0)

    usage = both_ways(client, **asked, cache_salt="cold").usage
    assert usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens == count
    assert 0 < usage.input_tokens <= 16


def test_filling_the_cache_takes_a_request_whose_reply_would_need_many_tokens(client):
    warming = create(client, max_tokens=0, min_tokens=5, guided_regex="[ab]{20}", finish_within_budget=True)
    assert (warming.content, warming.usage.output_tokens) == ([], 0)


def test_parse_gives_the_object(client):
    class Answer(pydantic.BaseModel):
        colour: Literal["red", "green"]
        sure: bool

    request = arguments(thinking=NO_THINKING, finish_within_budget=True, max_tokens=100)
    for api in client.messages, client.beta.messages:
        assert isinstance(api.parse(**request, output_format=Answer).parsed_output, Answer)


def test_the_seed_and_the_notes_reach_the_client(client):
    odd = {"name": "odd", "input_schema": {"properties": {"a": {"type": "string", "pattern": r"(a)\1"}}}}
    fields = {"tools": [odd, SEARCH], "mcp_servers": [{"type": "url", "name": "docs", "url": "https://mcp.example"}]}
    whole = create(client, **fields, seed=None)
    with client.messages.stream(**arguments(**fields, seed=whole.seed)) as stream:
        streamed = stream.get_final_message()
    assert (streamed.seed, streamed.usage.output_tokens) == (whole.seed, whole.usage.output_tokens)
    for message in whole, streamed:
        assert "web_search" in message.notes[0]
        assert "mcp_servers" in message.notes[1]
        assert "pattern" in message.guide["notes"][0]


def test_the_request_id_ends_the_messages_id(client):
    whole = create(client)
    with client.messages.stream(**arguments()) as stream:
        assert stream.get_final_message().id == f"msg_{stream.request_id}"
    assert whole.id == f"msg_{whole._request_id}"


def test_a_waiting_stream_sends_pings(server, monkeypatch):
    body = json.dumps({"messages": HELLO, "max_tokens": 2, "stream": True}).encode()
    request = post(body, "/v1/messages", f"x-api-key: {KEY}\r\n")
    with gate_steps(monkeypatch, server) as gate, send(server, request) as connection:
        assert b"message_start" in read_until(connection, b'event: ping\ndata: {"type":"ping"}\n\n')
        gate.open()
        read_until(connection, b"message_stop")


def test_the_models_are_listed_for_each_client_in_its_own_shape(server, client):
    (model,) = client.models.list()
    assert (model.id, model.max_input_tokens) == ("tiny", 1023)
    assert client.models.retrieve("tiny").created_at == model.created_at
    assert "display_name" not in server.client.models.retrieve("tiny").to_dict()
