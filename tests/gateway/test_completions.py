"""`/v1/completions`, `/tokenize` and `/detokenize`."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from asyncspec.chat.conversation import ChatOptions
from asyncspec.chat.prompt import Chat
from gateway.completions.chat import ChatRequest
from gateway.openai.fields import ConstraintFields
from tests.gateway.wire import HELLO, chat
from tests.server import running_server

PROMPTS = ["The quick brown fox", "How are you?", "é🦊"]

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as `openai` calls this endpoint


def create(server, **options):
    return server.client.completions.create(**{"model": "", "seed": 5} | options)


def tokens_of(server, **body):
    return server.http.post("/tokenize", json=body).json()["tokens"]


def test_a_batch_answers_each_prompt_as_if_alone(tiny_server):
    alone = [create(tiny_server, prompt=prompt, n=2) for prompt in PROMPTS]
    texts = [choice.text for reply in alone for choice in reply.choices]
    ids = [tokens_of(tiny_server, prompt=prompt) for prompt in PROMPTS]
    for prompts in PROMPTS, ids:
        batch = create(tiny_server, prompt=prompts, n=2)
        assert [(choice.index, choice.text) for choice in batch.choices] == list(enumerate(texts))
        assert batch.usage.total_tokens == sum(reply.usage.total_tokens for reply in alone)
    assert create(tiny_server, prompt=ids[0]).choices[0].text == texts[0]


def test_one_reported_seed_replays_a_whole_batch(tiny_server):
    first = create(tiny_server, prompt=PROMPTS, seed=None)
    assert create(tiny_server, prompt=PROMPTS, seed=first.seed).choices == first.choices


def test_a_streamed_batch_adds_up_to_the_whole_one(tiny_server):
    options = {"prompt": PROMPTS, "n": 2, "echo": True, "logprobs": 1}
    parts = [choice for chunk in create(tiny_server, **options, stream=True) for choice in chunk.choices]
    for whole in create(tiny_server, **options).choices:
        own = [part for part in parts if part.index == whole.index]
        assert "".join(part.text for part in own) == whole.text
        assert whole.text.startswith(PROMPTS[whole.index // 2])
        assert [part.finish_reason for part in own if part.finish_reason] == [whole.finish_reason]
        for name, values in whole.logprobs:
            assert [value for part in own for value in getattr(part.logprobs, name)] == values


def test_echo_scores_a_text_as_transformers_does(tiny_model):
    text = "The quick brown fox jumps over the lazy dog"
    with running_server(tiny_model, quantization="none") as server:
        reply = create(server, prompt=text, echo=True, logprobs=2, max_tokens=0)
        ids = torch.tensor(tokens_of(server, prompt=text))
    expected = AutoModelForCausalLM.from_pretrained(tiny_model)(ids[None]).logits[0].log_softmax(-1)

    (choice,) = reply.choices
    logprobs = choice.logprobs
    assert (choice.text, choice.finish_reason, reply.usage.completion_tokens) == (text, "length", 0)
    assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
    assert logprobs.token_logprobs[1:] == pytest.approx(expected.gather(1, ids[1:, None])[:, 0].tolist(), abs=0.02)
    best = expected[:-1, : server.engine.tokenizer.vocab_size].amax(1)  # the model's other ids are padding
    assert [max(top.values()) for top in logprobs.top_logprobs[1:]] == pytest.approx(best.tolist(), abs=0.02)
    assert all(map(text.startswith, logprobs.tokens, logprobs.text_offset))


def test_one_bad_prompt_refuses_its_batch_and_leaves_nothing_running(tiny_server):
    body = {"prompt": [[5, 6], [5, 10**6]], "max_tokens": 900, "ignore_eos": True, "stream": True}
    response = tiny_server.http.post("/v1/completions", json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "prompt")
    tiny_server.wait_until_idle()


@pytest.mark.parametrize("prompt", ["", [], [[]], [1, "a"], [-1], [2**70], {"text": "a"}, ["a"] * 129, [1] * 9000])
def test_a_bad_prompt_is_refused(tiny_server, prompt):
    assert tiny_server.http.post("/v1/completions", json={"prompt": prompt}).status_code == 400


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "null"}}}},
        {"response_format": {"type": "json_object"}, "guided_whitespace_pattern": ""},
        {"structured_outputs": {"choice": ["a", "b"]}, "finish_within_budget": True},
        {"guided_json": '{"type": "null"}', "guided_decoding_backend": "xgrammar"},
        {"guided_regex": "a+"},
        {"guided_choice": ["a"]},
        {"guided_grammar": 'start: "a"'},
    ],
)
def test_tokenize_gives_the_template_the_constraint_that_chat_does(tiny_server, monkeypatch, fields):
    seen, prepare = [], Chat.prepare
    monkeypatch.setattr(Chat, "prepare", lambda self, given: seen.append(given) or prepare(self, given))
    reply = chat(tiny_server, return_token_ids=True, **fields).json()
    assert tokens_of(tiny_server, messages=HELLO, **fields) == reply["choices"][0]["prompt_token_ids"]
    of_chat, of_tokenize = ((given.params.structured_outputs, given.guide_options) for given in seen)
    assert of_tokenize == of_chat and of_chat[0]


def test_tokenize_lets_every_other_field_of_a_chat_body_pass(tiny_server):
    others = {*ChatRequest.__struct_fields__} - {*ConstraintFields.__struct_fields__, *ChatOptions.__struct_fields__}
    fields = dict.fromkeys(others - {"model", "messages", "response_format", "truncate_prompt_tokens"}, 7)
    assert tokens_of(tiny_server, messages=HELLO, **fields) == tokens_of(tiny_server, messages=HELLO)


@pytest.mark.parametrize(
    "fields", [{"guided_regex": "a", "response_format": {"type": "json_object"}}, {"guided_jsn": {"type": "null"}}]
)
def test_tokenize_refuses_a_wrong_constraint_as_chat_does(tiny_server, fields):
    refusal = tiny_server.http.post("/tokenize", json={"messages": HELLO} | fields)
    assert (refusal.status_code, refusal.json()) == (400, chat(tiny_server, **fields).json())


def test_continue_final_message_leaves_the_message_open(tiny_server):
    messages = [*HELLO, {"role": "assistant", "content": "I am"}]
    reply = chat(tiny_server, messages=messages, continue_final_message=True, return_token_ids=True).json()
    assert tiny_server.engine.tokenizer.decode(reply["choices"][0]["prompt_token_ids"]).endswith("assistant\nI am")


def test_detokenize_undoes_tokenize(tiny_server, tiny_sentencepiece_model):
    with running_server(tiny_sentencepiece_model) as sentencepiece:
        for server in tiny_server, sentencepiece:
            for text in "", "The fox é🦊\n<|im_end|>":
                tokens = tokens_of(server, prompt=text)
                assert server.http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": text}
    assert tiny_server.http.post("/detokenize", json={"tokens": [10**6]}).status_code == 400
