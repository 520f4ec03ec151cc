import pytest

from tests.chat.samples import TAGGED_TEMPLATE, tokenizer_with
from tests.models import save_tiny_model
from tests.server import running_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its context is long, so that a long reply is still running when a test cancels it."""
    model = save_tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=8192)
    with running_server(model, served_model_names=["tiny"], speculation="fixed", max_lanes=3) as running:
        yield running


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """A reasoning model that knows tools, and whose markers are special tokens."""
    tokenizer = tokenizer_with("<think>", "</think>", "<tool_call>", "</tool_call>")
    model = save_tiny_model(tmp_path_factory.mktemp("thinker"), tokenizer=tokenizer)
    settings = {"chat_template": TAGGED_TEMPLATE, "reasoning_parser": "think", "speculation": "fixed"}
    with running_server(model, served_model_names=["tiny"], **settings) as running:
        yield running
