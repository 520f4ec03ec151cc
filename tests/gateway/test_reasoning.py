"""How a reply shows its reasoning, and how it hides it."""

import itertools
import re

import openai
import pytest

from asyncspec.types.events import Event, Logprob
from gateway.openai.reasoning import ReasoningTokens
from tests.chat.samples import TAGGED_TEMPLATE, open_chat, prepare, tokenizer_with
from tests.gateway.responses.checks import checked, said
from tests.gateway.wire import HELLO
from tests.models import CHAT_TEMPLATE, save_tiny_model
from tests.server import running_server

NAMES = ("reasoning", "reasoning_content")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = save_tiny_model(tmp_path_factory.mktemp("thinker"), tokenizer=tokenizer_with("<think>", "</think>"))
    with running_server(model, chat_template=TAGGED_TEMPLATE, reasoning_parser="think", speculation="fixed") as server:
        yield server


def marker(server):
    return server.engine.tokenizer.backend.token_to_id("</think>")


def thinking(server, **fields):
    """A bias on the closing marker ends the reasoning after a few tokens."""
    return {"seed": 3, "logit_bias": {marker(server): 4}, "guided_regex": "[0-9]{6}", **fields}


def chat(server, messages=HELLO, *, stream=False, **fields):
    extra = thinking(server, **{"max_tokens": 400, "return_token_ids": True} | fields)
    reply = server.client.chat.completions.create(model="", messages=messages, stream=stream, extra_body=extra)
    return [chunk.to_dict() for chunk in reply] if stream else reply.to_dict()


def test_reasoning_arrives_under_both_names(server):
    message = chat(server)["choices"][0]["message"]
    deltas = [chunk["choices"][0]["delta"] for chunk in chat(server, stream=True)]
    assert all(delta.get("reasoning") == delta.get("reasoning_content") for delta in deltas)
    assert message["reasoning"] == message["reasoning_content"] == "".join(d.get("reasoning", "") for d in deltas) != ""


def test_a_reply_without_reasoning_has_neither_name(server):
    assert not chat(server, reasoning_effort="none")["choices"][0]["message"].keys() & NAMES


@pytest.mark.parametrize("names", [NAMES[:1], NAMES[1:], NAMES], ids=" and ".join)
def test_either_name_goes_back_to_the_template(server, names):
    earlier = {"role": "assistant", "content": "Fine."} | dict.fromkeys(names, "Am I?")
    (choice,) = chat(server, [*HELLO, earlier, *HELLO])["choices"]
    assert "<think>Am I?</think>Fine." in server.engine.tokenizer.decode(choice["prompt_token_ids"])


def test_hidden_reasoning_is_counted_and_the_answer_keeps_its_tokens_and_logprobs(server):
    request = {"n": 3, "logprobs": True}
    shown, hidden = (chat(server, include_reasoning=include, **request) for include in (True, False))
    chunks = [chunk["choices"][0] for chunk in chat(server, stream=True, include_reasoning=False, **request)]
    assert hidden["usage"]["completion_tokens"] == shown["usage"]["completion_tokens"]
    assert any("reasoning" in choice["message"] for choice in shown["choices"])

    for full, choice in zip(shown["choices"], hidden["choices"], strict=True):
        start, content = full["token_ids"].index(marker(server)) + 1, full["message"]["content"]
        tokens, logprobs = full["token_ids"][start:], full["logprobs"]["content"][start:]
        assert choice["message"] == {"role": "assistant", "content": content}
        assert (choice["token_ids"], choice["logprobs"]["content"]) == (tokens, logprobs)

        _, *parts, _ = (chunk for chunk in chunks if chunk["index"] == choice["index"])
        assert not any(part["delta"].keys() & NAMES for part in parts)
        assert "".join(part["delta"].get("content", "") for part in parts) == content
        assert [token for part in parts for token in part["token_ids"]] == tokens
        assert [entry for part in parts for entry in part["logprobs"]["content"]] == logprobs


def test_a_reply_that_is_cut_in_its_hidden_reasoning_is_empty(server):
    request = {"include_reasoning": False, "logprobs": True, "logit_bias": None, "max_tokens": 5}
    (choice,) = chat(server, **request)["choices"]
    assert (choice["message"], choice["finish_reason"]) == ({"role": "assistant", "content": ""}, "length")
    assert choice["token_ids"] == choice["logprobs"]["content"] == []
    assert [chunk["choices"][0]["finish_reason"] for chunk in chat(server, stream=True, **request)] == [None, "length"]


def test_nothing_is_hidden_of_a_reply_without_reasoning(server):
    request = {"reasoning_effort": "none", "logprobs": True}
    assert chat(server, include_reasoning=False, **request)["choices"] == chat(server, **request)["choices"]


@pytest.mark.parametrize("size", [1, 3, 100])
def test_the_marker_may_span_tokens_and_end_inside_a_step(server, size):
    tokenizer = server.engine.tokenizer
    thought, answer = tokenizer.encode("The fox</thi") + tokenizer.encode("nk>"), tokenizer.encode("the lazy dog")
    reply, reasoning = thought + answer, ReasoningTokens(prepare(server.service.chat), tokenizer)
    steps = [reply[start : start + size] for start in range(0, len(reply), size)]
    events = [Event(0, step, "", ["sampled"] * len(step), 0, [Logprob(t, 0, []) for t in step]) for step in steps]
    left = [*filter(None, map(reasoning.take_from, events))]
    assert reasoning.count == len(thought)
    assert [token for event in left for token in event.tokens] == answer
    assert [logprob.token for event in left for logprob in event.logprobs] == answer
    assert sum(len(event.sources) for event in left) == len(answer)


@pytest.mark.parametrize(("text", "answer"), [("<think>So.</think>Yes.", "Yes."), ("<thing>", "<thing>")])
def test_tokens_that_might_open_the_reasoning_are_held_until_that_is_known(tmp_path, text, answer):
    own = open_chat(tmp_path, reasoning_parser="auto")
    reasoning = ReasoningTokens(prepare(own), own.tokenizer)
    tokens = [token for char in text for token in own.tokenizer.encode(char)]
    left = filter(None, (reasoning.take_from(Event(0, [token], "", ["sampled"], 0)) for token in tokens))
    assert own.tokenizer.decode(token for event in left for token in event.tokens) == answer
    assert reasoning.count == len(text) - len(answer)


@pytest.mark.parametrize("guided_regex", ["[0-9]{6}", None])
def test_a_thinking_budget_closes_the_reasoning_with_speculation_on_or_off(server, guided_regex):
    fields = {"thinking_token_budget": 9, "logit_bias": {marker(server): -100, 1: -100, 2: -100}, "max_tokens": 30}
    (on,), (off,) = (
        chat(server, guided_regex=guided_regex, speculation=s, **fields)["choices"] for s in ("auto", "off")
    )
    assert on == off
    assert 9 <= on["token_ids"].index(marker(server)) <= 12  # a character is finished first
    assert on["message"]["content"]


def test_a_forced_closing_gets_its_own_line_if_the_template_gives_it_one(server):
    switch = "{% if enable_thinking is false %}<think>\n\n</think>\n{% endif %}"
    newline, biased = server.engine.tokenizer.encode("\n"), {"logit_bias": {70: 100}}
    with running_server(
        server.engine.info.model, chat_template=CHAT_TEMPLATE + switch, reasoning_parser="think"
    ) as own:
        for running, lead in (server, []), (own, newline):
            tokens = chat(running, thinking_token_budget=2, **biased)["choices"][0]["token_ids"]
            assert tokens[: tokens.index(marker(server))] == [70, 70, *lead]
        with pytest.raises(openai.BadRequestError, match="at least") as caught:
            chat(own, finish_within_budget=True, max_tokens=1)
        least = int(re.search(r"at least (\d+)", caught.value.message)[1])
        for budget, thought in itertools.product(range(least, least + 5), [None, 0, 2]):
            fields = {"finish_within_budget": True, "max_tokens": budget, "thinking_token_budget": thought}
            (choice,) = chat(own, **fields, **biased)["choices"]
            assert choice["finish_reason"] == "stop" and re.fullmatch(r"\s*[0-9]{6}", choice["message"]["content"])


def respond(server, **fields):
    """The response, and the tokens of its trace."""
    extra = thinking(server, **{"max_output_tokens": 400, "trace": True, "top_logprobs": 1} | fields)
    stream = server.client.responses.create(model="", input="Hello.", stream=True, extra_body=extra)
    events = [event.to_dict() for event in stream]
    return checked(events), [token["id"] for event in events for token in event.get("trace", {}).get("tokens", [])]


def test_a_response_hides_its_reasoning_item_but_counts_and_remembers_it(server):
    (shown, tokens), (hidden, traced) = (respond(server, include_reasoning=include) for include in (True, False))
    start = tokens.index(marker(server)) + 1
    assert [kind for kind, _ in said(shown)] == ["reasoning", "message"]
    assert [item["content"] for item in hidden["output"]] == [shown["output"][1]["content"]]
    assert traced == tokens[start:]
    assert hidden["usage"]["output_tokens"] == len(tokens)
    assert hidden["usage"]["output_tokens_details"]["reasoning_tokens"] == start
    assert said(server.client.responses.retrieve(hidden["id"]).to_dict()) == said(hidden)

    first, second = (respond(server, previous_response_id=each["id"])[0] for each in (shown, hidden))
    assert (first["usage"]["input_tokens"], said(first)) == (second["usage"]["input_tokens"], said(second))


def test_a_response_that_is_cut_in_its_hidden_reasoning_has_no_output(server):
    response, traced = respond(server, include_reasoning=False, logit_bias=None, max_output_tokens=5)
    assert (response["status"], response["output"], traced) == ("incomplete", [], [])
