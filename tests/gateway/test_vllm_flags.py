"""vLLM's command lines and config files, read into settings."""

import codecs
import re
import shlex
from pathlib import Path

import pytest

from asyncspec.engine.vllm_options import IGNORED, LIMITED, RENAMED
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import StartupError
from gateway.commands.arguments import read_settings
from gateway.commands.flags import SWITCHES, flag
from gateway.settings import GatewayConfig

MANUAL = (Path(__file__).parents[2] / "docs/vllm.md").read_text()
COMPOSE = """--model org/big --host 0.0.0.0 --served-model-name big --max-model-len auto --runner generate
--kv-cache-dtype auto --load-format auto --tokenizer-mode auto --pipeline-parallel-size 1 -dp 1 -O3 --swap-space 4
--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser deepseek_r1 --guided-decoding-backend xgrammar
--limit-mm-per-prompt.image 0 -cc.cudagraph_capture_sizes+ 1,2 --cudagraph-capture-sizes 1 2 4 --no-enable-lora
--hf-token --download-dir /models --seed 7 --api-key one two --disable-log-requests --uvicorn-log-level info
--no-enable-prefix-caching --shutdown-timeout 5 --device-memory-utilization 0.5 --allowed-methods '["GET"]'"""
CONFIG = """\
model: org/big
port: 9000  # a comment
max_model_len: 8k
served-model-name: [a, 2024]
api-key: 0123
speculation: off
trust-remote-code: true
enforce-eager: "False"
no-enable-prefix-caching: yes
revision:
hf-token: true
default-chat-template-kwargs:
  enable_thinking: false
  motto: café
speculative-config.num_speculative_tokens: 3
"""
SAME_FLAGS = """org/big --port 9000 --max-model-len 8000 --served-model-name a 2024 --api-key 0123 --speculation off
--trust-remote-code --no-enable-prefix-caching --num-speculative-tokens 3
--default-chat-template-kwargs '{"enable_thinking": false, "motto": "café"}'"""


def read(line):
    return read_settings(shlex.split(line), {})


def refusal(line):
    with pytest.raises(StartupError) as caught:
        read(line)
    return str(caught.value)


def test_a_compose_files_flags_are_honoured_or_named_in_one_line(caplog):
    engine, gateway = read(COMPOSE)
    assert engine == EngineConfig(
        model="org/big",
        guided_decoding_backend="llguidance",
        download_dir="/models",
        enable_prefix_caching=False,
        gpu_memory_utilization=0.5,
    )
    assert gateway == GatewayConfig(
        host="0.0.0.0",
        served_model_names=["big"],
        tool_call_parser="hermes",
        reasoning_parser="deepseek_r1",
        seed=7,
        api_key=["one", "two"],
        log_level="warning",
        drain_seconds=5,
        allowed_methods=["GET"],
    )
    [line] = caplog.messages
    ignored = """kv-cache-dtype load-format tokenizer-mode pipeline-parallel-size data-parallel-size optimization-level
    swap-space enable-auto-tool-choice limit-mm-per-prompt compilation-config cudagraph-capture-sizes enable-lora"""
    assert {*re.findall(r"--([\w-]+)", line)} == {*ignored.split()}


def test_all_that_cannot_be_honoured_is_in_one_message():
    message = refusal(
        """m --enable-lora --lora-modules a=b c=d --kv-cache-dtype fp8 -pp 2 --made-up 3 -z --quantization torchao
        --speculative-config.method eagle3 --kv-transfer-config '{"password": "secret"}' --swap-space 4 --port x
        --max-logprobs -1"""
    )
    first, *lines = message.splitlines()
    assert first == "11 options cannot be used:"
    assert {re.search(r"-[\w.-]*\w", line)[0] for line in lines} == {
        *("--enable-lora", "--lora-modules", "--kv-cache-dtype", "--pipeline-parallel-size", "--made-up", "-z"),
        *("--quantization", "--speculative-config.method", "--kv-transfer-config", "--port", "--max-logprobs"),
    }
    assert "secret" not in message


@pytest.mark.parametrize(
    ("line", "ours"),
    [
        ("--data-parallel-size 2", "--replicas 2"),
        ("--spec-method draft_model --spec-model small --spec-tokens 3", "--speculative-model small --spec-tokens 3"),
        ("-sc.model=small --speculative_config.num_speculative_tokens 3", "--spec-model small --spec-tokens 3"),
        ("""--rope-scaling '{"factor": 4}'""", "--hf-overrides.rope_scaling.factor 4"),
        (
            """--structured-outputs-config '{"backend": "outlines", "disable_any_whitespace": true}'""",
            "--guided-decoding-backend outlines --guided-decoding-disable-any-whitespace",
        ),
        ("--structured-outputs-config.reasoning_parser qwen3", "--reasoning-parser qwen3"),
        ("--uvicorn-log-level ERROR --disable-log-requests", "--log-level error"),
        ("--enable-prefix-caching=False --enforce-eager True", "--no-enable-prefix-caching --enforce-eager"),
        ("--kv-cache-memory 1G --max-model-len 8_192", "--kv-cache-memory-bytes 1073741824 --max-model-len 8K"),
        ("--seed None --max-model-len '' --revision None --hf-overrides '' --root-path None", ""),
        ("-q bitsandbytes --load-format bitsandbytes", ""),
        ("--quantization '' --sse-keep-alive-interval 0 --no-disable-log-requests", ""),
    ],
)
def test_vllms_way_to_say_it_equals_ours(line, ours):
    assert read(f"m {line}") == read(f"m {ours}")


def test_a_value_is_never_taken_for_a_flag():
    engine, gateway = read("m --allowed-hosts [fe80::1] --chat-template '-a_b. {{ x }}' --seed -1 --revision=v1.0_b")
    assert (gateway.allowed_hosts, gateway.chat_template, gateway.seed) == (["[fe80::1]"], "-a_b. {{ x }}", -1)
    assert engine.revision == "v1.0_b"


def test_the_manual_gives_the_outcome_of_every_flag():
    rows = [line.split("|")[1:3] for line in MANUAL.splitlines() if line.startswith("| ")]
    outcomes = {name: outcome.strip() for outcome, names in rows for name in re.findall(r"`(--[\w-]+)", names)}
    assert {name for name, outcome in outcomes.items() if outcome.startswith("Ignored")} == {*map(flag, IGNORED)}
    refused = {name for name, outcome in outcomes.items() if outcome.startswith("Refused")}
    assert refused == {*map(flag, LIMITED)}
    assert {*map(flag, RENAMED)} <= outcomes.keys()
    for name in outcomes.keys() - {"--config"}:
        words = [name] if name[2:].replace("-", "_") in SWITCHES else [name, "7"]
        try:
            read_settings(words, {})
        except StartupError as error:
            assert not outcomes[name].startswith("Ignored")
            assert "no option --" not in str(error)
        else:
            assert name not in refused


@pytest.mark.parametrize(
    "data",
    [
        CONFIG.encode(),
        codecs.BOM_UTF8 + CONFIG.replace("\n", "\r\n").encode(),
        CONFIG.encode("utf-16"),
        f"---\n\n{CONFIG.strip()}".encode(),
    ],
)
def test_a_config_file_as_people_save_it_equals_its_flags(tmp_path, data):
    (file := tmp_path / "config.yaml").write_bytes(data)
    assert read(f"--config {file}") == read(SAME_FLAGS)


def test_the_command_line_wins_over_the_file(tmp_path):
    (file := tmp_path / "config.yaml").write_text(CONFIG)
    engine, gateway = read(
        f"other --port 1 --config {file} --served-model-name c --no-trust-remote-code -sc.method suffix"
    )
    assert (engine.model, engine.trust_remote_code, engine.max_model_len) == ("other", False, 8000)
    assert (gateway.port, gateway.served_model_names, engine.num_speculative_tokens) == (1, ["c"], 16)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "cannot be read: No such file"),
        (b"port: 1\n\thost: x", "in line 2"),
        (b"\n", "it is empty"),
        (b"api-key:", "--api-key is empty"),
        (b"--port 8000", "a name and a value"),
        (b"port:8000", "a name and a value"),
        (b"model: caf\xe9\n", "not YAML"),
        (b"model: !!python/object/apply:os.getcwd []", "not YAML"),
        (b"enforce-eager: maybe", "enforce_eager must be true or false"),
        (b"port: [1, 2]", "port takes one value"),
        (b"config: other.yaml", "cannot name another"),
        (b"max-model-lne: 1\nenable-lora: true", "2 options cannot be used"),
    ],
)
def test_a_bad_config_file_gets_its_cause(tmp_path, data, cause):
    if data:
        (tmp_path / "config.yaml").write_bytes(data)
    assert cause in refusal(f"--config {tmp_path}/config.yaml")


@pytest.mark.parametrize(
    "text", ["api-key: *SECRET", "api-key: !SECRET", "api-key: [a, -SECRET]\nport: x", "api-key: a"]
)
def test_no_refusal_shows_a_key(tmp_path, text):
    (file := tmp_path / "config.yaml").write_text(text)
    assert "SECRET" not in refusal(f"m --config {file} {'--api-key=b SECRET' * (text == 'api-key: a')}")


def test_a_list_does_not_swallow_the_model_unnoticed():
    assert "give MODEL before it" in refusal("--cuda-graph-sizes 2048 org/model")
