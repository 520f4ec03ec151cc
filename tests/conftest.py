import functools
import logging
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from asyncspec.models.checkpoint import Checkpoint
from asyncspec.models.tokenizer import Tokenizer
from tests.cores import open_rig
from tests.hub import mock_hub
from tests.models import save_tiny_model, sentencepiece_tokenizer, smollm
from tests.runners.cpu.variants import MODELS

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")

# A shell starts its background jobs with SIGINT ignored, which the tests of Ctrl-C and their children would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def default_log_level():
    """`serve` lowers it for the whole process, which would change what later tests find in the log."""
    logging.getLogger("asyncspec").setLevel(logging.NOTSET)


def pytest_itemcollected(item):
    """`make test-fast` downloads no model and starts no browser."""
    if {"smollm_tokenizer", "browser"} & {*item.fixturenames}:
        item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["ASYNCSPEC_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_sentencepiece_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("sentencepiece"), tokenizer=sentencepiece_tokenizer())


@pytest.fixture(scope="session")
def variants(tmp_path_factory):
    """A function from a name in MODELS to a checkpoint."""

    @functools.cache
    def saved(name):
        family, options = MODELS[name]
        return save_tiny_model(tmp_path_factory.mktemp(family), family, **{"initializer_range": 0.12} | options)

    return saved


@pytest.fixture(scope="session")
def smollm_tokenizer():
    return Tokenizer(Checkpoint(smollm()))


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    with mock_hub(tmp_path_factory.mktemp("hub"), monkeypatch) as hub:
        yield hub


@pytest.fixture(scope="module")
def rig(tiny_model):
    with open_rig(tiny_model) as rig:
        yield rig
