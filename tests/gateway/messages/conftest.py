import pytest

from asyncspec.engine.driver import Engine
from tests.chat.samples import TAGGED_TEMPLATE
from tests.gateway.messages.calling import KEY, client_of
from tests.server import running_server


@pytest.fixture(scope="session")
def server(marked_model):
    """Its model reasons unless it is told not to."""
    chat = {"chat_template": TAGGED_TEMPLATE, "reasoning_parser": "think", "served_model_names": ["tiny"]}
    limits = {"api_key": KEY, "max_body_bytes": 100_000, "keep_alive_seconds": 0.05}
    with running_server(marked_model, **chat, **limits, speculation="fixed") as server:
        yield server


@pytest.fixture(scope="session")
def client(server):
    with client_of(server) as client:
        yield client


@pytest.fixture
def request_for(server, client, monkeypatch):
    """What the engine is asked, for a body's fields."""
    requests, submit = [], Engine.submit
    monkeypatch.setattr(Engine, "submit", lambda engine, request: requests.append(request) or submit(engine, request))

    def send(messages, **fields):
        client.beta.messages.create(model="tiny", max_tokens=1, messages=messages, extra_body=fields)
        return requests.pop()

    return send


@pytest.fixture
def prompt_for(server, request_for):
    return lambda messages, **fields: server.engine.tokenizer.decode(request_for(messages, **fields).prompt)
