import pytest

from tests.chat.samples import tokenizer_with
from tests.models import save_tiny_model
from tests.server import running_server


@pytest.fixture(scope="session")
def tiny_server(tiny_model):
    """Drafts on every step, so that chunks hold several tokens whatever the machine's load."""
    with running_server(tiny_model, served_model_names=["tiny", "org/alias"], speculation="fixed") as server:
        yield server


@pytest.fixture(scope="session")
def marked_model(tmp_path_factory):
    """Its markers of reasoning and of calls are special tokens."""
    tokenizer = tokenizer_with("<think>", "</think>", "<tool_call>", "</tool_call>")
    return save_tiny_model(tmp_path_factory.mktemp("marked"), tokenizer=tokenizer)
