"""The request fields that vLLM adds to OpenAI's, and the flags that change what a request gets."""

import json

import pytest
import torch
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForCausalLM

from tests.gateway.wire import CHAT, HELLO, chat, events_of
from tests.models import CORPUS, SPECIAL, byte_level_tokenizer, save_tiny_model
from tests.server import running_server

LONG = CORPUS[2] * 600  # beyond the context, even if every token were the longest


def complete(server, **fields):
    response = server.http.post("/v1/completions", json={"prompt": CORPUS[2], "max_tokens": 8, "seed": 1} | fields)
    assert response.status_code == 200, response.text
    return response.json()


def first(reply):
    return (reply if isinstance(reply, dict) else reply.json())["choices"][0]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its tokenizer puts a token before every text."""
    tokenizer = byte_level_tokenizer()
    tokenizer.post_processor = TemplateProcessing(f"{SPECIAL[0]} $A", special_tokens=[(SPECIAL[0], 0)])
    return save_tiny_model(tmp_path_factory.mktemp("model"), tokenizer=tokenizer)


@pytest.fixture(scope="module")
def server(model):
    with running_server(model, quantization="none", speculation="fixed") as server:
        yield server


@pytest.fixture(scope="module")
def logprobs_after(model):
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return lambda tokens: reference(torch.tensor([tokens])).logits[0].log_softmax(1).detach()


@pytest.mark.parametrize("route", ["chat", "text"])
def test_prompt_logprobs_are_the_models_own(server, logprobs_after, route):
    fields = {"prompt_logprobs": 2, "return_token_ids": True, "n": 2}
    holder = chat(server, **fields).json() if route == "chat" else complete(server, **fields)["choices"][1]
    tokens, (none, *tables) = holder["prompt_token_ids"], holder["prompt_logprobs"]
    assert none is None
    for token, table, expected in zip(tokens[1:], tables, logprobs_after(tokens[:-1]), strict=True):
        likeliest = expected[: server.service.tokenizer.vocab_size].topk(2).indices.tolist()
        ranks = {str(token): None} | {str(other): rank for rank, other in enumerate(likeliest, 1)}
        assert {name: entry["rank"] for name, entry in table.items()} == ranks
        for name, entry in table.items():
            assert entry["logprob"] == pytest.approx(expected[int(name)].item(), abs=1e-3)
            assert entry["decoded_token"] == server.service.tokenizer.decode([int(name)])


def test_echo_and_prompt_logprobs_each_keep_their_own_count(server):
    both = first(complete(server, echo=True, logprobs=1, prompt_logprobs=3))
    assert both["logprobs"] == first(complete(server, echo=True, logprobs=1))["logprobs"]
    more = first(complete(server, echo=True, logprobs=5, prompt_logprobs=3))
    assert both["prompt_logprobs"] == more["prompt_logprobs"]


def test_logprob_token_ids_replace_the_likeliest(server, logprobs_after):
    wanted = [300, 70, 5]
    fields = {"logprobs": True, "logprob_token_ids": wanted, "return_tokens_as_token_ids": True}
    choice = first(chat(server, **fields, return_token_ids=True))
    rows = logprobs_after(choice["prompt_token_ids"] + choice["token_ids"][:-1])[-len(choice["token_ids"]) :]
    for token, entry, expected in zip(choice["token_ids"], choice["logprobs"]["content"], rows, strict=True):
        assert entry["token"] == f"token_id:{token}"
        found = {top["token"]: top["logprob"] for top in entry["top_logprobs"]}
        assert found == pytest.approx({f"token_id:{other}": expected[other].item() for other in wanted}, abs=1e-3)


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": 5}, lambda ids, _: [0, *ids[-4:]]),
        ({"truncate_prompt_tokens": 5, "truncation_side": "right"}, lambda ids, _: [0, *ids[:4]]),
        ({"truncate_prompt_tokens": 5, "add_special_tokens": False}, lambda ids, _: ids[-5:]),
        ({"truncate_prompt_tokens": 1}, lambda ids, _: [0]),
        ({"truncate_prompt_tokens": -1}, lambda ids, context: [0, *ids[-(context - 8 - 1) :]]),
    ],
)
def test_a_long_prompt_is_truncated_and_keeps_its_first_token(server, fields, kept):
    expected = kept(server.service.tokenizer.encode(LONG), server.engine.info.max_model_len)
    shown = {"return_token_ids": True, "echo": True}
    assert first(complete(server, prompt=LONG, **fields, **shown)) == first(complete(server, prompt=expected, **shown))


def test_token_ids_and_conversations_are_truncated_too(server):
    ids = [5, 6, 7] * 1000
    assert first(complete(server, prompt=ids, truncate_prompt_tokens=4)) == first(complete(server, prompt=ids[-4:]))
    assert first(complete(server, truncate_prompt_tokens=10**6)) == first(complete(server))
    messages = [{"role": "user", "content": LONG}]
    assert chat(server, messages=messages).status_code == 400
    reply = chat(server, messages=messages, truncate_prompt_tokens=12, return_prompt_text=True).json()
    assert reply["usage"]["prompt_tokens"] == 12
    assert reply["prompt_text"].endswith("forest.<|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.parametrize("side", ["left", "right"])
def test_what_truncation_will_drop_is_never_tokenized(server, monkeypatch, side):
    lengths, encode = [], server.service.tokenizer.encode
    monkeypatch.setattr(
        server.service.tokenizer, "encode", lambda text, **o: lengths.append(len(text)) or encode(text, **o)
    )
    fields = {"truncate_prompt_tokens": 10, "truncation_side": side}
    replies = (
        complete(server, prompt=LONG, **fields),
        chat(server, messages=[{"role": "user", "content": LONG}], **fields).json(),
    )
    assert [reply["usage"]["prompt_tokens"] for reply in replies] == [10, 10]
    assert max(lengths) == 10 * server.service.longest_token


def test_only_allowed_tokens_are_written_and_no_bad_word(server):
    tokenizer = server.service.tokenizer
    allowed = [*tokenizer.encode("x"), *tokenizer.encode("z"), *tokenizer.encode("q")]
    fields = {"allowed_token_ids": allowed, "max_tokens": 150, "temperature": 5}
    assert {"xz", "qqq"} <= {word for word in ("xz", "qqq") if word in first(complete(server, **fields))["text"]}
    text = first(complete(server, **fields, bad_words=["xz", " qqq"]))["text"]
    assert (len(text), {*text}) == (150, {*"xzq"})
    assert "xz" not in text and "qqq" not in text
    assert {*first(complete(server, **fields, bad_words=["z"]))["text"]} == {*"xq"}


def test_a_guide_outranks_bans(server):
    banned = {"bad_words": ["x", "z"], "max_tokens": 30}
    assert first(complete(server, guided_regex="[xzq]{9}", **banned))["text"] == "q" * 9
    choice = first(complete(server, guided_regex="[xz]{9}", allowed_token_ids=[5], **banned))
    assert (len(choice["text"]), choice["finish_reason"]) == (9, "stop")


@pytest.mark.parametrize(
    ("detection", "fields", "text"),
    [
        ({"max_pattern_size": 3, "min_count": 3}, {}, "qq" + "xzz" * 3),
        ({"max_pattern_size": 3, "min_count": 2}, {}, "qq"),
        ({"max_pattern_size": 3, "min_count": 2, "min_pattern_size": 2}, {}, "qq" + "xzz" * 2),
        ({"max_pattern_size": 3, "min_count": 3}, {"min_tokens": 14}, "qq" + "xzz" * 4),
        ({"max_pattern_size": 2, "min_count": 3}, {}, None),
        ({}, {}, None),
    ],
)
def test_repetition_ends_a_reply(server, detection, fields, text):
    fields |= {"guided_regex": "qq(xzz){6}", "repetition_detection": detection, "max_tokens": 50}
    whole, *_, last, _ = first(chat(server, **fields)), *events_of(chat(server, **fields, stream=True))
    assert whole["message"]["content"] == (text or "qq" + "xzz" * 6)
    for choice in whole, first(last):
        expected = ("repetition", "repetition_detected") if text else ("stop", None)
        assert (choice["finish_reason"], choice.get("stop_reason")) == expected


def test_a_chat_tells_of_its_prompt_beside_its_choices(server):
    messages = [*HELLO, {"role": "assistant", "content": "I am"}]
    fields = {"messages": messages, "continue_final_message": True, "add_special_tokens": True}
    asked = {"return_token_ids": True, "return_prompt_text": True, "echo": True, "request_id": "mine"}
    tokens = server.http.post("/tokenize", json=fields | asked | {"bad_words": ["a"]}).json()["tokens"]
    assert tokens[:2] == [0, 0]
    whole, (*chunks, _) = (
        chat(server, **fields, **asked).json(),
        events_of(chat(server, **fields, **asked, stream=True)),
    )
    for reply in whole, chunks[0]:
        assert (reply["id"], reply["prompt_token_ids"]) == ("chatcmpl-mine", tokens)
        assert reply["prompt_text"] == server.service.tokenizer.decode(tokens[1:])
    content = "I am" + first(chat(server, **fields))["message"]["content"]
    assert (
        first(whole)["message"]["content"] == "".join(first(c)["delta"].get("content", "") for c in chunks) == content
    )


def test_verbosity_reaches_the_prompt(server):
    assert "short" in chat(server, verbosity="low", return_prompt_text=True).json()["prompt_text"]


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt_logprobs": 1, "stream": True},
        {"prompt_logprobs": 21},
        {"prompt_logprobs": -1},
        {"truncate_prompt_tokens": 0},
        {"max_tokens": 10**6, "truncate_prompt_tokens": -1},
        {"truncation_side": "middle"},
        {"logprob_token_ids": [1]},
        {"logprob_token_ids": [99999], "logprobs": True},
        {"allowed_token_ids": [-1]},
        {"bad_words": [" "]},
        {"bad_words": ["x" * 200] * 100},
        {
            "repetition_detection": {"max_pattern_size": 1, "min_count": 2},
            "guided_regex": "a",
            "finish_within_budget": True,
        },
        {"repetition_detection": {"max_pattern_size": 2}},
        {"repetition_detection": {"max_pattern_size": 10**9, "min_count": 2}},
        {"documents": [{"text": "a"}]},
        {"watermarking": True},
        {"return_weight_versions": True},
        {"moderation": {"model": "any"}},
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields):
    response = chat(server, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, next(iter(fields)))


@pytest.mark.parametrize("field", ["prompt_logprobs", "truncate_prompt_tokens"])
def test_a_route_without_a_field_refuses_it(server, field):
    response = server.http.post("/v1/responses", json={"input": "Hi", field: 1})
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)


def test_flags_decide_what_every_request_gets(model):
    flags = {
        "seed": 5,
        "max_logprobs": 40,
        "return_tokens_as_token_ids": True,
        "enable_force_include_usage": True,
        "enable_prefix_caching": False,
        "guided_decoding_disable_any_whitespace": True,
        "kv_cache_tokens": None,
        "kv_cache_memory_bytes": 200_000,
    }
    with running_server(model, **flags) as server:
        seeds = [complete(server, seed=None)["seed"] for _ in range(2)]
        info = server.engine.info
        assert 200_000 - info.runner.page_bytes < info.cache_tokens // 16 * info.runner.page_bytes <= 200_000
        reply = complete(server, logprobs=40, return_token_ids=True)
        assert reply["usage"]["prompt_tokens"] > 16 and reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        logprobs = first(reply)["logprobs"]
        assert logprobs["tokens"] == [f"token_id:{token}" for token in first(reply)["token_ids"]]
        assert len(logprobs["top_logprobs"][0]) >= 40
        assert (
            "token_id"
            not in first(complete(server, logprobs=0, return_tokens_as_token_ids=False))["logprobs"]["tokens"][0]
        )
        assert all("usage" in chunk for chunk in events_of(chat(server, stream=True))[:-1])
        newline = {str(server.service.tokenizer.encode("\n")[0]): 100}
        guided = {"guided_json": {"const": [1, 2]}, "logit_bias": newline, "max_tokens": 100}
        text = first(server.http.post(CHAT, json={"messages": HELLO} | guided))["message"]["content"]
        assert "\n" not in text and json.loads(text) == [1, 2]
    with running_server(model, seed=5) as server:
        assert [complete(server, seed=None)["seed"] for _ in range(2)] == seeds != seeds[::-1]
        assert "\n" in first(chat(server, **guided))["message"]["content"]
