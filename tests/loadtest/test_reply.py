import pytest

from loadtest.reply import Call, Reply, ReplyError
from loadtest.validity import violation
from tests.loadtest.scripted import chunk, frame

SCHEMA = {"type": "object", "required": ["a"], "properties": {"a": {"type": "integer"}}}
JSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}}
TOOLS = {"tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}], "tool_choice": "required"}
USAGE = {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 10}}


def read(*events):
    reply = Reply()
    for event in events:
        reply.read_line(b": keep-alive\n")
        reply.read_line(frame(event))
    reply.check_complete()
    return reply


@pytest.mark.parametrize(
    ("first", "decode_tokens"),
    [(chunk("ab", tokens=4), 6), (chunk("ab") | {"timings": {"predicted_n": 3}}, 7), (chunk("ab"), 9)],
)
def test_the_first_chunks_tokens_are_left_out_of_decoding(first, decode_tokens):
    reply = read(chunk("", role="assistant"), first, chunk("c", "stop"), USAGE)
    assert (reply.text, reply.tokens, reply.decode_tokens) == ("abc", 10, decode_tokens)


def test_a_reply_in_one_chunk_has_no_time_per_token():
    assert read(chunk("all", tokens=10), chunk(None, "stop"), USAGE).tpot is None


def test_tool_call_deltas_are_joined():
    parts = [{"name": "f", "arguments": '{"a"'}, {"arguments": ": 1}"}]
    deltas = [chunk(tool_calls=[{"index": 0, "function": part}]) for part in parts]
    assert read(*deltas, chunk(None, "tool_calls"), USAGE).calls == {0: Call("f", '{"a": 1}')}


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        ([chunk("a"), USAGE], "finish reason"),
        ([chunk("a", "stop")], "usage"),
        ([{"error": {"message": "boom"}}], "boom"),
    ],
)
def test_a_stream_that_ends_badly_is_a_failure(events, cause):
    with pytest.raises(ReplyError, match=cause):
        read(*events)


@pytest.mark.parametrize(
    ("body", "valid", "invalid"),
    [
        (JSON, Reply('{"a": 1}'), Reply('{"a": 1')),
        ({"guided_json": SCHEMA}, Reply('{"a": 1}'), Reply('{"a": "1"}')),
        ({"response_format": {"type": "json_object"}}, Reply("{}"), Reply("[]")),
        ({"structured_outputs": {"regex": "[0-9]+"}}, Reply("12"), Reply("12a")),
        ({"guided_choice": ["yes", "no"]}, Reply("no"), Reply("n")),
        (TOOLS, Reply(calls={0: Call("f", '{"a": 1}')}), Reply(calls={0: Call("f", "{}")})),
        (TOOLS, Reply(calls={0: Call("f", '{"a": 1}')}), Reply(calls={0: Call("g", '{"a": 1}')})),
        (TOOLS, Reply(calls={0: Call("f", '{"a": 1}')}), Reply("no call")),
    ],
)
def test_replies_are_judged_by_their_requests_constraint(body, valid, invalid):
    assert violation(body, valid) is None
    assert violation(body, invalid)
