"""An unstreamed reply with logprobs says what the stream says, and takes little memory while it is gathered."""

import tracemalloc

import msgspec
import pytest

from asyncspec.types.events import Event, Logprob
from gateway.completions.gathering import Gathered
from gateway.http.long_json import ITEMS, LongJson
from tests.gateway.wire import CHAT, HELLO, events_of

TEXTS = {"prompt": ["The fox", "A dog ran off"], "logprobs": 3}


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (CHAT, {"messages": HELLO, "logprobs": True, "top_logprobs": 20}),
        (CHAT, {"messages": HELLO, "logprobs": True}),
        ("/v1/completions", TEXTS),
        ("/v1/completions", TEXTS | {"echo": True}),
        ("/v1/completions", TEXTS | {"echo": True, "max_tokens": 0}),
    ],
)
def test_the_logprobs_are_those_of_the_stream(tiny_server, route, fields):
    fields = {"n": 2, "seed": 1, "max_tokens": 12, "ignore_eos": True} | fields
    whole = tiny_server.http.post(route, json=fields).json()
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, _ = events_of(tiny_server.http.post(route, json=fields | options))
    streamed = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        for name, values in (choice.get("logprobs") or {}).items():
            streamed.setdefault(choice["index"], {}).setdefault(name, []).extend(values or ())
    gathered = [{name: values or [] for name, values in choice["logprobs"].items()} for choice in whole["choices"]]
    assert gathered == [streamed[index] for index in range(len(streamed))]
    assert [choice["index"] for choice in whole["choices"]] == sorted(streamed)
    assert whole["usage"]["total_tokens"] == chunks[-1]["usage"]["total_tokens"]


def test_a_token_with_twenty_alternatives_is_held_in_under_400_bytes():
    def event(token):
        top = [(token + other, -other / 7) for other in range(20)]
        return Event(0, [token], f" {token}", ["sampled"], 1, [Logprob(token, float("-inf"), top)])

    tokens = range(1000, 3000)
    gathered = Gathered(event(0), None)
    tracemalloc.start()
    try:
        for token in tokens:
            gathered.add(event(token))
        own = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/gateway/*")])
    finally:
        tracemalloc.stop()
    assert 0 < sum(trace.size for trace in own.traces) < 400 * len(tokens)
    joined = gathered.joined()
    assert (joined.tokens, joined.rejected) == ([*tokens], len(tokens))
    assert joined.logprobs == [event(token).logprobs[0] for token in tokens]


async def test_a_choice_is_rendered_only_once_the_one_before_has_been_sent():
    sent = []

    async def send(message):
        sent.append(message.get("body", b""))

    await LongJson({"model": "\0", "choices": [ITEMS], "end": 1}, [lambda: len(sent)] * 3).send(send, {})
    assert msgspec.json.decode(b"".join(sent)) == {"model": "\0", "choices": [2, 3, 4], "end": 1}
