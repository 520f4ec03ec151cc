import pytest

from tests.chat.samples import TAGGED_TEMPLATE
from tests.models import save_tiny_model
from tests.server import running_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its context is long, so that a long reply is still running when a test cancels it."""
    model = save_tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=8192)
    with running_server(model, served_model_names=["tiny"], speculation="fixed", max_lanes=3) as running:
        yield running


@pytest.fixture(scope="module")
def thinker(marked_model):
    """A reasoning model that knows tools."""
    settings = {"chat_template": TAGGED_TEMPLATE, "reasoning_parser": "think", "speculation": "fixed"}
    with running_server(marked_model, served_model_names=["tiny"], **settings) as running:
        yield running
