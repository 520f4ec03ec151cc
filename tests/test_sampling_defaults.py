"""`generation_config` and its override. The oracle is a plain server that is sent the same values."""

import json
import shutil

import pytest

from asyncspec import LLM, SamplingParams, StartupError
from asyncspec.engine.defaults import load_defaults
from asyncspec.engine.options import engine_config
from asyncspec.models.checkpoint import Checkpoint
from tests.gateway.process import started
from tests.gateway.wire import CHAT, HELLO, chat
from tests.server import running_server

SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.3}
NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
ADVICE = SAMPLING | {"do_sample": True, "max_new_tokens": 24, "transformers_version": "4.54.0"}
FIXED = {"seed": 1, "ignore_eos": True}
ROUTES = {
    CHAT: ({"messages": HELLO}, "max_tokens"),
    "/v1/completions": ({"prompt": "The fox"}, "max_tokens"),
    "/v1/responses": ({"input": "Hello"}, "max_output_tokens"),
}


def advising(model, folder, advice):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    (folder / "generation_config.json").write_text(advice if isinstance(advice, str) else json.dumps(advice))
    return str(folder)


def ask(server, route, length=None, **fields):
    """The reply's text, and its length in tokens."""
    body, length_field = ROUTES[route]
    reply = server.http.post(route, json=body | FIXED | {length_field: length} | fields).raise_for_status().json()
    if "output" in reply:
        return reply["output"][0]["content"][0]["text"], reply["usage"]["output_tokens"]
    (choice,) = reply["choices"]
    return choice.get("text") or choice["message"]["content"], reply["usage"]["completion_tokens"]


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    return advising(tiny_model, tmp_path_factory.mktemp("advising"), ADVICE)


@pytest.fixture(scope="module")
def plain(model):
    with running_server(model) as server:
        yield server


@pytest.fixture(scope="module")
def auto(model):
    with running_server(model, generation_config="auto") as server:
        yield server


@pytest.mark.parametrize("route", ROUTES)
def test_the_models_values_fill_what_a_request_leaves_out_only_if_asked_for(plain, auto, route):
    assert ask(auto, route, 40) == ask(plain, route, 40, **SAMPLING) != ask(plain, route, 40)
    assert ask(auto, route, 40, **NEUTRAL) == ask(plain, route, 40)
    assert ask(auto, route, 40, temperature=2, top_k=None) == ask(plain, route, 40, **SAMPLING | {"temperature": 2})


def test_the_models_length_is_only_a_default(auto):
    assert [ask(auto, route)[1] for route in ROUTES] == [24, 16, 24]
    assert ask(auto, CHAT, 30)[1] == ask(auto, CHAT, min_tokens=30)[1] == 30


@pytest.mark.parametrize("way", ["folder", "override", "override of auto"])
def test_the_operators_length_is_a_limit(model, tmp_path, way):
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": 10}')
    override = {"override_generation_config": {"max_new_tokens": 10}}
    ways = {"folder": {"generation_config": str(tmp_path)}, "override": override}
    with running_server(model, **ways.get(way, override | {"generation_config": "auto"})) as server:
        for route in ROUTES:
            assert [ask(server, route, length)[1] for length in (None, 5, 50)] == [10, 5, 10]
        assert server.client.responses.create(model="", input="Hi", max_output_tokens=50).max_output_tokens == 10
        assert "limit of 10" in chat(server, max_tokens=50, min_tokens=11).json()["error"]["message"]
        assert chat(server, max_tokens=0).status_code == 400


def test_a_response_echoes_the_values_that_were_used(auto):
    whole = auto.client.responses.create(model="", input="Hello", top_p=0.5)
    with auto.client.responses.connect() as socket:
        socket.response.create(model="", input="Hello", top_p=0.5)
        created = socket.recv().response
    for response in whole, created:
        assert (response.temperature, response.top_p, response.max_output_tokens) == (0.6, 0.5, 24)


def test_in_python_they_stand_in_for_absent_sampling_params(model, plain):
    options = {"generation_config": "auto", "override_generation_config": {"top_k": 3}}
    with LLM(model, threads=1, kv_cache_tokens=2048, **options) as llm:
        outputs = [*llm.chat([HELLO, HELLO], use_tqdm=False), *llm.chat(HELLO, SamplingParams(), use_tqdm=False)]
    advised = SAMPLING | {"top_k": 3, "max_tokens": 24}
    assert outputs[0].seed != outputs[1].seed
    for output, fields in zip(outputs, [advised, advised, {"max_tokens": 16}], strict=True):
        expected = chat(plain, seed=output.seed, return_token_ids=True, **fields).json()
        assert output.outputs[0].token_ids == expected["choices"][0]["token_ids"]


@pytest.mark.parametrize(
    ("advice", "override", "fields"),
    [
        ({"do_sample": True, "temperature": None, "top_k": None}, None, {}),
        ({"top_k": 40.0, "top_p": 0.9}, '{"top_p": null, "min_p": 0.1}', {"top_k": 40, "min_p": 0.1}),
        ({"top_p": 7}, {"top_p": 0.7}, {"top_p": 0.7}),
        ({"do_sample": False, "temperature": 0.7}, None, {"temperature": 0}),
        ({"do_sample": False, "temperature": 0.7}, {"do_sample": True}, {"temperature": 0.7}),
        ({"do_sample": False}, {"temperature": 0.3}, {"temperature": 0.3}),
        ({"temperature": 0.7}, {"do_sample": False}, {"temperature": 0}),
    ],
)
def test_the_override_wins_key_by_key(tiny_model, tmp_path, advice, override, fields):
    model = advising(tiny_model, tmp_path, advice)
    config = engine_config({"model": model, "generation_config": "auto", "override_generation_config": override})
    assert load_defaults(config, Checkpoint(model)).fields == fields


@pytest.mark.parametrize(
    ("advice", "override", "cause"),
    [
        ({"top_p": 7}, None, r"^In generation_config.json of \S+, top_p must be between 0 and 1, not 7.0.$"),
        ({"top_k": 0.5}, None, "top_k must be a whole number, not 0.5"),
        ({"do_sample": "perhaps"}, None, "do_sample must be true or false"),
        ('{"temperature": NaN}', None, "temperature must be between"),
        ("{", None, r"generation_config.json of \S+ is not a JSON object"),
        ({}, {"max_new_tokens": 0}, "^In override_generation_config, max_new_tokens must be at least 1, not 0.$"),
        ({}, {"max_tokens": 5}, "takes .*max_new_tokens.* and not max_tokens"),
        ({}, "{temperature: 1}", "override_generation_config is not JSON"),
        ({}, "[1]", "override_generation_config must be an object"),
    ],
)
def test_a_bad_value_is_refused_with_its_place(tiny_model, tmp_path, advice, override, cause):
    folder = advising(tiny_model, tmp_path, advice)
    for model, source in (folder, "auto"), (tiny_model, tmp_path):
        with pytest.raises(StartupError, match=cause):
            LLM(model, generation_config=source, override_generation_config=override)


@pytest.mark.parametrize("source", ["atuo", ""])
def test_a_folder_must_have_the_file(tiny_model, source):
    with pytest.raises(StartupError, match=f"must be auto, vllm or a folder .*, not '{source}'"):
        LLM(tiny_model, generation_config=source)


@pytest.mark.parametrize(
    ("advice", "flags", "sampling", "hint"),
    [
        ({"temperature": 0.6, "top_p": 0.95, "min_p": 0}, [], None, "temperature 0.6, top_p 0.95"),
        ({"temperature": 0.6, "top_p": 0.95}, ["--generation-config", "auto"], "temperature 0.6, top_p 0.95", None),
        ({"top_k": 5, "top_p": 0.9}, ["--override-generation-config", '{"top_k": 9}'], "top_k 9", "top_p 0.9"),
        ({"temperature": 1.0, "top_k": -1}, [], None, None),
        ({"temperature": "warm"}, [], None, None),
    ],
)
def test_the_summary_shows_the_defaults_and_suggests_the_models(tiny_model, tmp_path, advice, flags, sampling, hint):
    with started(advising(tiny_model, tmp_path, advice), *flags) as process:
        assert process.summary.get("Sampling") == sampling
        suggestion = hint and f"the model recommends {hint}; --generation-config auto uses that"
        assert process.summary.get("Hint") == suggestion
