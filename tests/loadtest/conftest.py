import pytest

from tests.models import save_tiny_model


@pytest.fixture(scope="session")
def long_context_model(tmp_path_factory):
    """A tiny vocabulary needs many tokens to spell out a tool."""
    return save_tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=2048)
