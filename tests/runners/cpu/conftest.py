import functools

import pytest

from tests.models import save_tiny_model
from tests.runners.cpu.variants import MODELS


@pytest.fixture(scope="session")
def variants(tmp_path_factory):
    """A function from a name in MODELS to a checkpoint."""

    @functools.cache
    def saved(name):
        family, options = MODELS[name]
        return save_tiny_model(tmp_path_factory.mktemp(family), family, **{"initializer_range": 0.12} | options)

    return saved
