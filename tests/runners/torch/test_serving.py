"""The torch runner under the real engine."""

import math

import pytest
from transformers import pipeline

from asyncspec.llm import LLM
from asyncspec.runners.torch.attention import Pages
from asyncspec.types.errors import RequestError
from asyncspec.types.request import SamplingParams
from tests.cores import Oracle, open_rig
from tests.models import save_tiny_model
from tests.runners.torch.driving import (
    GEMMA,
    assert_launching_ahead_changes_nothing,
    assert_speculation_changes_nothing,
)


def test_speculation_gives_the_tokens_of_plain_decoding(tmp_path):
    with open_rig(save_tiny_model(tmp_path, "gemma2", **GEMMA), runner="torch", device="cpu") as rig:
        assert_speculation_changes_nothing(rig, lambda requests: [Oracle(rig, requests, accuracy=0.7)])


def test_launching_ahead_gives_the_tokens_of_plain_decoding(tiny_model, monkeypatch):
    with open_rig(tiny_model, runner="torch", device="cpu") as rig:
        assert_launching_ahead_changes_nothing(rig, monkeypatch)


@pytest.mark.parametrize("max_rows", [8, 512])
def test_starting_reads_no_page_that_was_never_written(tiny_model, monkeypatch, max_rows):
    empty = Pages.empty

    def stale(*arguments):
        pages = empty(*arguments)
        return Pages(pages.keys.fill_(math.nan), pages.values.fill_(math.nan))

    monkeypatch.setattr(Pages, "empty", stale)
    with open_rig(tiny_model, runner="torch", device="cpu", max_num_batched_tokens=max_rows) as rig:
        assert rig.loaded.scheduler.costs.curve(1) > 0


@pytest.mark.slow
def test_a_draft_model_runs_on_torch_too(tiny_model, tmp_path):
    draft = save_tiny_model(tmp_path, "phi", vocab_size=416)
    with open_rig(tiny_model, runner="torch", device="cpu", speculative_model=draft) as rig:
        assert assert_speculation_changes_nothing(rig).drafted["draft_model"]


@pytest.mark.slow
def test_distilgpt2_completes_text_and_asks_for_a_chat_template():
    name, prompt = "distilbert/distilgpt2", "One, two, three. One, two,"
    expected = pipeline("text-generation", name, device="cpu")(prompt, do_sample=False, max_new_tokens=10)
    with LLM(name, device="cpu", threads=1, max_num_batched_tokens=8) as llm:
        (output,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=10), use_tqdm=False)
        assert prompt + output.outputs[0].text == expected[0]["generated_text"]
        with pytest.raises(RequestError, match="--chat-template"):
            llm.chat([{"role": "user", "content": "Hello"}], use_tqdm=False)
