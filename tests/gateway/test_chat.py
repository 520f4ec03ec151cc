"""`/v1/chat/completions` through the `openai` client."""

import json
import re
from typing import Literal

import jsonschema
import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel

from tests.gateway.wire import HELLO, chat, events_of
from tests.models import EOS_IDS

SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
LONG_SCHEMA = {
    "type": "object",
    "properties": {"story": {"type": "string"}, "done": {"type": "boolean"}},
    "required": ["story", "done"],
}


class Light(BaseModel):
    colour: Literal["red", "green"]
    on: bool


class Door(BaseModel):
    locked: bool


TOOLS = [openai.pydantic_function_tool(Light), openai.pydantic_function_tool(Door)]


def create(server, **options):
    return server.client.chat.completions.create(**{"model": "", "messages": HELLO, "max_tokens": 24} | options)


def text_of(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def test_a_stream_adds_up_to_the_whole_reply(tiny_server):
    options = {"model": "tiny", "messages": HELLO, "max_tokens": 30, "n": 3, "seed": 7, "logprobs": True}
    whole = tiny_server.client.chat.completions.create(**options, top_logprobs=2)
    with tiny_server.client.chat.completions.stream(**options, top_logprobs=2) as stream:
        joined = stream.until_done().current_completion_snapshot

    def essence(reply):
        return [(c.index, c.message.content, c.finish_reason, c.logprobs.content) for c in reply.choices]

    assert essence(joined) == essence(whole)
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert whole.usage.completion_tokens == sum(len(choice.logprobs.content) for choice in whole.choices)
    assert {len(entry.top_logprobs) for entry in whole.choices[0].logprobs.content} == {2}


def test_replies_pass_openais_own_types_strictly(tiny_server):
    options = {"tools": TOOLS, "tool_choice": "required", "max_tokens": 60, "logprobs": True, "top_logprobs": 1}
    ChatCompletion.model_validate(chat(tiny_server, **options).json(), strict=True)
    *chunks, _ = events_of(chat(tiny_server, **options, stream=True, stream_options={"include_usage": True}))
    assert len([ChatCompletionChunk.model_validate(chunk, strict=True) for chunk in chunks]) > 3


@pytest.mark.parametrize("include_usage", [True, False])
def test_role_first_one_finish_and_usage_last_only_if_asked(tiny_server, include_usage):
    response = chat(tiny_server, n=2, stream=True, stream_options={"include_usage": include_usage})
    *chunks, done = events_of(response)
    assert done == "[DONE]"
    for index in 0, 1:
        own = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
        assert [choice["delta"].get("role") for choice in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [bool(choice["finish_reason"]) for choice in own] == [False] * (len(own) - 1) + [True]
    assert [chunk for chunk in chunks if "usage" in chunk or not chunk["choices"]] == chunks[-1:] * include_usage
    assert [chunk for chunk in chunks if "metrics" in chunk and chunk["seed"] == 1] == chunks[-1:]
    assert {chunk["id"] for chunk in chunks} == {"chatcmpl-" + response.headers["x-request-id"]}


def test_continuous_usage_counts_up_on_every_chunk(tiny_server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = create(tiny_server, stream=True, stream_options=options, extra_body={"ignore_eos": True})
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts == sorted(counts)
    assert (counts[0], counts[-1]) == (0, 24)


def test_characters_split_across_tokens_arrive_whole(tiny_server):
    extra = {"guided_choice": ["é🦊語"], "speculation": "off"}
    choices = [chunk.choices[0] for chunk in create(tiny_server, stream=True, logprobs=True, extra_body=extra)]
    assert [choice.delta.content for choice in choices if choice.delta.content] == ["é", "🦊", "語"]
    *entries, stop = [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]
    assert b"".join(bytes(entry.bytes) for entry in entries) == "é🦊語".encode()
    assert (entries[0].token, stop.token[:2]) == ("\\xc3", "<|")


def test_the_reported_seed_replays_the_reply(tiny_server):
    first, second = create(tiny_server), create(tiny_server)
    assert first.seed != second.seed
    assert max(first.seed, second.seed) < 2**53  # JavaScript reads it exactly
    assert create(tiny_server, seed=first.seed).choices == first.choices


def test_cached_tokens_are_reported_within_one_salt_only(tiny_server):
    def cached(salt):
        messages = [{"role": "user", "content": "The quick brown fox. " * 10}]
        reply = create(tiny_server, messages=messages, max_tokens=1, extra_body={"cache_salt": salt})
        return reply.usage.prompt_tokens_details.cached_tokens

    assert (cached("one"), cached("one") >= 32, cached("two")) == (0, True, 0)


def test_a_prediction_changes_the_counts_and_not_the_reply(tiny_server):
    def reply(salt, **options):
        return create(tiny_server, seed=3, extra_body={"guided_regex": "[0-9]{20}", "cache_salt": salt}, **options)

    plain = reply("plain")
    text = plain.choices[0].message.content
    edited = [{"type": "text", "text": text[:10]}, {"type": "text", "text": str(9 - int(text[10])) + text[11:]}]
    predicted = reply("predicted", prediction={"type": "content", "content": edited})
    assert predicted.choices == plain.choices
    details = predicted.usage.completion_tokens_details
    assert details.accepted_prediction_tokens > 0
    assert details.rejected_prediction_tokens > 0
    assert plain.usage.completion_tokens_details.accepted_prediction_tokens == 0


def test_speculation_can_be_switched_off_for_one_request(tiny_server):
    on, off = (chat(tiny_server, guided_choice=["The quick brown fox"], speculation=s).json() for s in ("auto", "off"))
    assert on["choices"] == off["choices"]
    assert off["metrics"]["speculative_decoding"]["num_draft_tokens"] == 0
    figures = on["metrics"]["speculative_decoding"]
    assert figures["num_accepted_draft_tokens"] == sum(figures["accepted_by_source"].values()) > 0
    assert figures["draft_acceptance_rate"] == figures["num_accepted_draft_tokens"] / figures["num_draft_tokens"]
    assert figures["mean_acceptance_length"] > 1


def test_every_spelling_of_a_schema_gives_the_same_valid_reply(tiny_server):
    spellings = [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "strict": True, "schema": SCHEMA}}},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"structured_outputs": {"json": SCHEMA, "regex": None}, "response_format": {"type": "text"}},
        {"structured_outputs": {"json": json.dumps(SCHEMA)}},
        {"guided_json": SCHEMA, "guided_regex": "", "guided_choice": []},
        {"guided_json": json.dumps(SCHEMA), "guided_decoding_backend": "xgrammar"},
    ]
    (text,) = {text_of(chat(tiny_server, max_tokens=200, **spelling)) for spelling in spellings}
    jsonschema.validate(json.loads(text), SCHEMA)


@pytest.mark.parametrize("modern", [True, False])
@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"regex": "[a-c]{5}"}, "[a-c]{5}"),
        ({"choice": ["yes", "no"]}, "yes|no"),
        ({"grammar": 'root ::= "x" [0-9] "y"'}, "x[0-9]y"),
        ({"json": SCHEMA, "whitespace_pattern": ""}, r'\{"a":[12](\.0+)?\}'),
    ],
)
def test_each_kind_of_constraint_holds(tiny_server, modern, fields, pattern):
    body = {"structured_outputs": fields} if modern else {f"guided_{name}": value for name, value in fields.items()}
    assert re.fullmatch(pattern, text_of(chat(tiny_server, max_tokens=30, **body)))


def test_disable_any_whitespace_keeps_json_on_one_line(tiny_server):
    blanks = dict.fromkeys([*tiny_server.engine.tokenizer.encode("\n"), *tiny_server.engine.tokenizer.encode(" ")], 100)
    outputs = {"json": SCHEMA, "disable_any_whitespace": True}
    text = text_of(chat(tiny_server, max_tokens=30, structured_outputs=outputs, logit_bias=blanks))
    assert re.fullmatch(r' ?\{ ?"a" ?: ?[12] ?\} ?', text)


def test_a_cut_reply_says_length_unless_it_must_finish_within_the_budget(tiny_server):
    quote = tiny_server.engine.tokenizer.encode('"')[0]
    body = {"guided_json": LONG_SCHEMA, "max_tokens": 40, "logit_bias": {quote: -20, ord("a"): 10}}
    assert chat(tiny_server, **body).json()["choices"][0]["finish_reason"] == "length"

    (choice,) = chat(tiny_server, **body, finish_within_budget=True).json()["choices"]
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", "budget")
    jsonschema.validate(json.loads(choice["message"]["content"]), LONG_SCHEMA)
    assert chat(tiny_server, **body | {"max_tokens": 2}, finish_within_budget=True, stream=True).status_code == 400


def test_the_reply_says_where_each_choice_was_steered(tiny_server):
    schema = {"type": "object", "properties": {"a/b": {"type": "integer"}}, "required": ["a/b"]}
    one = tiny_server.engine.tokenizer.pieces.index(b"1")
    body = {"guided_json": schema, "max_tokens": 99, "logit_bias": {one: 100}, "n": 2}
    expected = {
        "backend": "llguidance",
        "notes": ["The number at #/a~1b was ended by the limit on its digits."],
        "steered": [{"cause": "digits", "pointer": "/a~1b", "call": None, "choice": choice} for choice in (0, 1)],
    }
    assert chat(tiny_server, **body).json()["guide"] == expected
    assert events_of(chat(tiny_server, **body, stream=True))[-2]["guide"] == expected
    text = {"format": {"type": "json_schema", "name": "a", "schema": schema}}
    response = tiny_server.client.responses.create(
        model="tiny", input="Hi", text=text, max_output_tokens=99, extra_body={"logit_bias": {one: 100}}
    )
    assert response.guide["steered"] == expected["steered"][:1]
    assert chat(tiny_server, guided_json=SCHEMA, max_tokens=99).json()["guide"] == {
        "backend": "llguidance",
        "notes": [],
    }


def test_a_structural_tag_is_read_wherever_vllm_takes_one(tiny_server):
    tag = {"type": "tag", "begin": "<a>", "content": {"type": "json_schema", "json_schema": SCHEMA}, "end": "</a>"}
    given = {"type": "structural_tag", "format": tag}
    as_text = {"structural_tag": json.dumps(given)}
    for body in {"response_format": given}, {"structured_outputs": as_text}, as_text:
        inside = re.fullmatch("<a>(.*)</a>", text_of(chat(tiny_server, max_tokens=200, **body)), re.DOTALL)
        jsonschema.validate(json.loads(inside[1]), SCHEMA)


def test_disable_additional_properties_closes_objects_that_say_what_keys_they_have(tiny_server):
    bias = {tiny_server.engine.tokenizer.pieces.index(b'"'): 100}
    for closed in False, True:
        outputs = {"json": {"type": "object", "properties": {}}, "disable_additional_properties": closed}
        assert ('"' in text_of(chat(tiny_server, max_tokens=30, structured_outputs=outputs, logit_bias=bias))) != closed


def test_the_reply_says_which_back_end_guided_it(tiny_server):
    def report(**constraint):
        return chat(tiny_server, guided_decoding_backend="outlines", **constraint).json()["guide"]

    assert report(guided_regex="[0-9]{3}")["backend"] == "outlines"
    fallback = report(guided_grammar='start: "(" start? ")"')
    assert (fallback["backend"], len(fallback["notes"])) == ("llguidance", 1)


def test_stop_rules_reach_the_engine(tiny_server):
    def ending(**fields):
        (choice,) = chat(tiny_server, return_token_ids=True, **fields).json()["choices"]
        return choice["message"]["content"], choice["finish_reason"], choice["stop_reason"], len(choice["token_ids"])

    (x,) = tiny_server.engine.tokenizer.encode("x")
    assert ending(logit_bias={x: 100}, stop="xx") == ("", "stop", "xx", 2)
    assert ending(logit_bias={x: 100}, stop=["xx"], include_stop_str_in_output=True) == ("xx", "stop", "xx", 2)
    assert ending(logit_bias={x: 100}, stop_token_ids=[x])[1:] == ("stop", x, 1)
    assert ending(logit_bias={x: 100}, max_completion_tokens=3) == ("xxx", "length", None, 3)
    assert ending(logit_bias={x: 50, EOS_IDS[0]: 100}, min_tokens=2)[:2] == ("xx", "stop")
    assert ending(logit_bias={0: 100}, max_tokens=1, skip_special_tokens=False)[0] == "<|im_start|>"


def test_parse_gives_a_pydantic_model(tiny_server):
    reply = tiny_server.client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Light, seed=1)
    assert isinstance(reply.choices[0].message.parsed, Light)


def test_a_named_tool_choice_gives_exactly_that_call_and_its_result_goes_back(tiny_server):
    named = {"type": "function", "function": {"name": "Door"}}
    options = {"model": "tiny", "tools": TOOLS, "seed": 2}
    with tiny_server.client.chat.completions.stream(**options, messages=HELLO, tool_choice=named) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, type(call.function.parsed_arguments)) == ("tool_calls", Door)

    history = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "It is shut."}]
    reply = create(tiny_server, **options, messages=history, extra_body={"return_token_ids": True})
    prompt = tiny_server.engine.tokenizer.decode(reply.choices[0].prompt_token_ids)
    assert re.search(r'"name": "Door", "arguments": \{"locked": (true|false)\}.*It is shut', prompt, re.DOTALL)


def test_a_required_call_comes_alone_when_parallel_calls_are_off(tiny_server):
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 300}
    for choice in create(tiny_server, **options, n=4, seed=1, logit_bias=dict.fromkeys(EOS_IDS, -100)).choices:
        (call,) = choice.message.tool_calls
        {"Light": Light, "Door": Door}[call.function.name].model_validate_json(call.function.arguments)
        assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")
