"""The real server on a GPU. On the CPU the same test runs with a runner that claims to queue its work as a GPU does."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
import torch
from msgspec.structs import replace

from asyncspec.engine.driver import Engine
from asyncspec.types.config import EngineConfig
from tests.models import save_tiny_model
from tests.server import running_server

SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green"]}, "ripe": {"type": "boolean"}},
    "required": ["colour", "ripe"],
    "additionalProperties": False,
}
GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


def ask(server, seed, speculation):
    """Of each three requests, one is guided, one is free, and one is given up in mid-stream."""
    fields = {
        "seed": seed,
        "max_tokens": 48 if seed % 3 else 150,
        "messages": [{"role": "user", "content": f"Fruit {seed}?"}],
    }
    extra = {"speculation": speculation} | ({"ignore_eos": True} if seed % 3 else {"guided_json": SCHEMA})
    text = ""
    with server.client.chat.completions.create(model="", stream=True, extra_body=extra, **fields) as stream:
        for chunk in stream:
            text += chunk.choices[0].delta.content or ""
            if seed % 3 == 2 and len(text) >= 20:
                return text[:20]
    return text


@pytest.mark.slow
@pytest.mark.parametrize("speculation", ["auto", "off"])
@pytest.mark.parametrize(
    ("device", "dtype"),
    [("cpu", "float32"), pytest.param("cuda", "float32", marks=GPU), pytest.param("cuda", "bfloat16", marks=GPU)],
)
def test_requests_that_come_and_go_get_valid_replies_and_in_float32_the_same(tmp_path, device, dtype, speculation):
    model = save_tiny_model(tmp_path, head_dim=128)
    settings = {"threads": 1, "kv_cache_tokens": 8192, "speculation": speculation}
    engine = Engine(EngineConfig(model=model, runner="torch", device=device, dtype=dtype, **settings))
    info = engine._core.runner.info = replace(engine.info.runner, on_gpu=True, queues=True, chains=True)
    engine.info = replace(engine.info, runner=info)
    assert ("FlashInfer" in info.hardware) == (dtype == "bfloat16")

    with running_server(engine) as server, ThreadPoolExecutor(5) as clients:
        together = list(clients.map(lambda seed: ask(server, seed, "auto"), range(9)))
        if dtype == "float32":
            assert together == [ask(server, seed, "off") for seed in range(9)]
        assert bool(engine.stats().speculation.accepted) == (speculation == "auto")
    for text in together[::3]:
        jsonschema.validate(json.loads(text), SCHEMA)
