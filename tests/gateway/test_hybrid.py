"""What a client and an operator see of a model with recurrent layers."""

import re

import pytest

from asyncspec.types.plan import PAGE_SIZE
from tests.gateway.process import started
from tests.gateway.wire import scrape
from tests.models import CORPUS
from tests.server import running_server

SYSTEM = {"role": "system", "content": " ".join(CORPUS)}


@pytest.fixture(scope="module")
def server(variants):
    with running_server(variants("qwen3_5 with vision")) as server:
        yield server


def ask(server, messages, salt):
    """The reply, and the prompt's tokens: all, and those that were cached."""
    extra = {"cache_salt": salt, "guided_regex": "[QXZ]{70}"}  # a token for each letter, however it is read
    reply = server.client.chat.completions.create(model="", messages=messages, seed=0, logprobs=True, extra_body=extra)
    return reply.choices[0], reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens


def user(text):
    return {"role": "user", "content": text}


def test_a_next_turn_and_a_second_conversation_skip_their_common_prefix(server):
    first, length, _ = ask(server, [SYSTEM, user(CORPUS[2] * 3)], "one")
    turn = [SYSTEM, user(CORPUS[2] * 3), {"role": "assistant", "content": first.message.content}, user("And?")]
    system = server.http.post("/tokenize", json={"messages": [SYSTEM], "add_generation_prompt": False}).json()["count"]
    for messages, common in (turn, length + 70), ([SYSTEM, user(CORPUS[3])], system):
        warm, _, cached = ask(server, messages, "one")
        cold, _, missed = ask(server, messages, f"another {common}")
        assert common - 2 * PAGE_SIZE < cached <= common
        assert missed == 0
        assert (warm.message, warm.logprobs) == (cold.message, cold.logprobs)


def test_the_metrics_count_pages_and_states(server):
    before = scrape(server)
    _, length, _ = ask(server, [user(CORPUS[3])], "counted")
    server.wait_until_idle()
    after, runner = scrape(server), server.engine.info.runner
    assert after["kv_cache_bytes"] - before["kv_cache_bytes"] == (length + 69) // PAGE_SIZE * runner.page_bytes
    assert after["state_cache_bytes"] - before["state_cache_bytes"] == 2 * runner.state_bytes  # the two ends


def test_the_summary_counts_pages_and_states(variants):
    with started(variants("qwen3_5"), "--kv-cache-tokens", "4096", "--max-num-seqs", "4") as process:
        assert re.fullmatch(r"4,096 tokens, up to 1,024 a request, in \d+ MB", process.summary["Cache"])
        assert re.fullmatch(r"4 live and \d+ saved, in \d+ MB", process.summary["States"])
