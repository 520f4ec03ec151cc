"""How a reply shows its reasoning."""

import pytest

from tests.chat.samples import TAGGED_TEMPLATE, tokenizer_with
from tests.gateway.wire import HELLO
from tests.models import save_tiny_model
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
    return {"seed": 2, "logit_bias": {marker(server): 4}, "guided_regex": "[0-9]{6}", **fields}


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
