import subprocess
import sys

import pytest

from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import StartupError
from gateway.commands.arguments import read_settings
from gateway.settings import DEFAULT_MODEL, GatewayConfig, settings_from

VLLM_FLAGS = """--max-model-len 2048 --use-v2-block-manager my_org/my_model --served-model-name a_b c --port=9000
--speculative-model=my_org/my_draft --num-speculative-tokens 5 --gpu-memory-utilization 0.8 --trust-remote-code
--tensor-parallel-size 1 --allowed-origins ["https://example.com"]"""


def run(*arguments, python=()):
    command = [sys.executable, *python, "-m", "gateway", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_no_flags_means_the_default_model_on_loopback():
    assert read_settings([], {}) == (EngineConfig(model=DEFAULT_MODEL), GatewayConfig(host="127.0.0.1"))


@pytest.mark.parametrize("separator", "-_")
def test_vllm_flags_work_in_both_spellings(separator):
    arguments = [word[:2] + word[2:].replace("-", separator) for word in VLLM_FLAGS.split()]
    engine, gateway = read_settings(arguments, {})
    assert engine == EngineConfig(
        model="my_org/my_model",
        max_model_len=2048,
        speculative_model="my_org/my_draft",
        num_speculative_tokens=5,
        gpu_memory_utilization=0.8,
        trust_remote_code=True,
    )
    assert gateway == GatewayConfig(port=9000, served_model_names=["a_b", "c"], allowed_origins=["https://example.com"])


def test_speculative_config_is_json():
    config = '{"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 4}'
    engine, _ = read_settings(["--model", "m", "--speculative_config", config], {})
    assert engine == EngineConfig(model="m", num_speculative_tokens=5, ngram_prompt_lookup_max=4)


@pytest.mark.parametrize(
    ("flags", "environment", "key"),
    [
        ([], {"ASYNCSPEC_API_KEY": ""}, None),
        ([], {"ASYNCSPEC_API_KEY": "\r"}, None),
        ([], {"VLLM_API_KEY": "theirs"}, "theirs"),
        ([], {"VLLM_API_KEY": "theirs", "ASYNCSPEC_API_KEY": "ours"}, "ours"),
        (["--api-key", "12345"], {"ASYNCSPEC_API_KEY": "ours"}, "12345"),
    ],
)
def test_the_key_comes_from_the_flag_or_else_the_environment(flags, environment, key):
    assert read_settings(flags, environment)[1].api_key == key


def test_a_serve_config_may_leave_values_blank_and_give_one_value_for_a_list():
    args = {"api_key": None, "allowed_hosts": None, "served-model-name": "x", "allowed_origins": "*"}
    _, gateway = settings_from(args, {"ASYNCSPEC_API_KEY": "ours"})
    assert gateway == GatewayConfig(api_key="ours", served_model_names=["x"], allowed_origins=["*"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--max_model_lne", "3"], "no option --max-model-lne; did you mean --max-model-len"),
        (["one", "--model", "two"], "Give one model"),
        (["one", "two"], "two follows no flag"),
        (["--port"], "--port: expected one argument"),
        (["--port", "70000"], "port must be between"),
        (["--api-key", ""], "--api-key is empty"),
        (["--api-key", " "], "--api-key is empty"),
        (["--api-key", "one", "secret"], "^--api-key takes every word after it, so give MODEL before it.$"),
        (["--served-model-name", "prod", "org/big"], "give MODEL before it"),
        (["--allowed-origins", "[*]"], "allowed_origins is not JSON"),
    ],
)
def test_a_refusal_names_the_flag(arguments, message):
    with pytest.raises(StartupError, match=message):
        read_settings(arguments, {})


def test_help_lists_every_setting_and_imports_nothing_heavy():
    result = run("serve", "--help", python=["-X", "importtime"])
    assert result.returncode == 0
    for name in (*EngineConfig.__struct_fields__, *GatewayConfig.__struct_fields__):
        assert f"--{name.replace('_', '-')}" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "asyncspec.types.config" in imported
    assert not imported & {"numpy", "tokenizers", "torch", "starlette", "outlines"}


def test_a_failed_start_is_one_sentence_and_a_nonzero_exit(tmp_path):
    result = run("serve", str(tmp_path), "--port", "0")
    assert result.returncode == 1
    assert result.stderr == f"asyncspec: {tmp_path} has no config.json, so it is not a transformers checkpoint.\n"


@pytest.mark.parametrize(
    ("flags", "threads"),
    [(["--replicas", "3"], 2), (["--replicas", "9"], 1), (["--replicas", "2", "--threads", "8"], 8), ([], None)],
)
def test_replicas_share_the_cores(monkeypatch, flags, threads):
    monkeypatch.setattr("gateway.settings.available_cores", lambda: 8)
    assert read_settings(flags, {})[0].threads == threads
