import pytest

from tests.server import running_server


@pytest.fixture(scope="session")
def tiny_server(tiny_model):
    """Drafts on every step, so that chunks hold several tokens whatever the machine's load."""
    with running_server(tiny_model, served_model_names=["tiny", "org/alias"], speculation="fixed") as server:
        yield server
