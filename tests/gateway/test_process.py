"""`asyncspec serve` as a process: starting, answering, idling and stopping."""

import json
import platform
import re
import resource
import shutil
import signal
import sys
from pathlib import Path

import openai
import pytest
from websockets.sync.client import connect

from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import StartupError
from gateway.commands.serve import serve
from gateway.http.listener import bind
from gateway.settings import GatewayConfig
from tests.gateway.process import started
from tests.gateway.wire import CHAT, HELLO, chat, read_until, start_request
from tests.models import SMOLLM, SMOLLM_COMMIT
from tests.server import PATIENCE, wait_until

# With n-gram speculation of 5 tokens, another server answered this with `{"a": 1` and no closing brace.
THE_BUG = {
    "model": "",
    "messages": [{"role": "system", "content": ""}, {"role": "user", "content": "How are you?"}],
    "guided_decoding_backend": "outlines",
    "max_tokens": 200,
    "top_k": 1,
    "stream": False,
    "guided_json": {
        "title": "A",
        "type": "object",
        "required": ["a"],
        "properties": {"a": {"title": "A", "type": "integer"}},
    },
}


@pytest.fixture(scope="module")
def process():
    speculation = ["--speculative-model", "[ngram]", "--num-speculative-tokens", "5"]
    with started(SMOLLM, "--revision", SMOLLM_COMMIT, *speculation) as process:
        yield process


@pytest.mark.slow
def test_start_up_prints_a_summary(process):
    summary = process.summary
    assert (summary["Model"], summary["Precision"]) == (SMOLLM, "int8")
    assert re.fullmatch(r"native \(\w+, 1 thread.*\)", summary["Runner"])
    assert re.fullmatch(r"[\d,]+ tokens, up to 8,192 a request", summary["Cache"])
    assert "suffix" in summary["Drafters"]
    assert summary["Step"] == "up to 64 sequences and 512 tokens"


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["outlines", "llguidance"])
def test_the_request_that_lost_its_closing_brace_keeps_it(process, backend):
    body = THE_BUG | {"guided_decoding_backend": backend}
    plain, *speculative = (
        process.http.post(CHAT, json=body | fields).json() for fields in ({"speculation": "off"}, {}, {})
    )
    (choice,) = plain["choices"]
    assert choice["finish_reason"] == "stop"
    assert isinstance(json.loads(choice["message"]["content"])["a"], int)
    for reply in speculative:
        assert (reply["choices"], reply["guide"]["backend"]) == ([choice], backend)
    assert speculative[-1]["metrics"]["speculative_decoding"]["num_accepted_draft_tokens"] > 0


def test_another_name_for_loopback_still_refuses_foreign_hosts(tiny_model):
    with started(tiny_model, "--host", "127.1") as process:
        hosts = "127.1", "localhost", "other.example"
        assert [process.http.get("/health", headers={"host": host}).status_code for host in hosts] == [200, 200, 403]


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="reads system calls from /proc")
def test_an_idle_server_sleeps_without_a_timer(tiny_model):
    """Each thread waits in futex (202) or epoll (232, 281). The fourth argument is the timeout: null or -1 for none."""
    endless = {("202", 0), ("232", 0xFFFFFFFF), ("281", 0xFFFFFFFF)}

    def all_asleep():
        calls = [path.read_text().split() for path in Path(f"/proc/{process.popen.pid}/task").glob("*/syscall")]
        return calls and all(len(call) > 4 and (call[0], int(call[4], 16) & 0xFFFFFFFF) in endless for call in calls)

    body = {"messages": HELLO, "max_tokens": 3, "guided_regex": "[0-9]+"}
    with started(tiny_model, "--threads", "2") as process:
        assert process.http.post(CHAT, json=body, headers={"connection": "close"}).status_code == 200
        wait_until(all_asleep)


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_running_out_of_files_only_delays_new_connections(tiny_model, capfd):
    with started(tiny_model) as process:
        limits = resource.prlimit(process.popen.pid, resource.RLIMIT_NOFILE)
        assert chat(process).status_code == 200  # so that the server has opened all that it needs for itself
        resource.prlimit(process.popen.pid, resource.RLIMIT_NOFILE, (0, limits[1]))
        with start_request(process, "/tokenize", prompt="a") as connection:
            wait_until(lambda: "Too many open files" in capfd.readouterr().err)
            resource.prlimit(process.popen.pid, resource.RLIMIT_NOFILE, limits)
            assert b" 200 " in read_until(connection, b"\r\n")


def test_sigterm_lets_requests_finish_and_then_exits(tiny_model):
    request = {"max_output_tokens": 900, "ignore_eos": True, "speculation": "off"}
    with started(tiny_model) as process, connect(process.summary["WebSocket"], max_queue=None) as websocket:

        def body_sent_across_the_signal():
            yield b'{"prompt": "The fox", '
            websocket.send(json.dumps({"type": "response.create", "input": "Hi"} | request))
            websocket.recv()
            process.terminate()
            assert chat(process).status_code == 503
            yield b'"max_tokens": 5}'

        assert process.http.post("/v1/completions", content=body_sent_across_the_signal()).status_code == 200
        assert any(json.loads(message)["type"] == "response.incomplete" for message in websocket)
        assert process.popen.wait(PATIENCE) == 0


def test_a_second_signal_ends_the_requests_with_an_error(tiny_model):
    with started(tiny_model, "--drain-seconds", "600") as process:
        options = {"n": 128, "stream": True, "extra_body": {"ignore_eos": True}}
        stream = process.client.chat.completions.create(model="", messages=HELLO, **options)
        process.terminate()
        process.popen.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert process.popen.wait(PATIENCE) == 0


def test_a_busy_port_is_refused_before_the_model_is_looked_for(tmp_path):
    with (
        bind(GatewayConfig(port=0)) as taken,
        pytest.raises(StartupError, match=r"port \d+: Address already in use\.$"),
    ):
        serve(EngineConfig(model=str(tmp_path)), GatewayConfig(port=taken.getsockname()[1]))


@pytest.mark.parametrize("replicas", [None, 2])
def test_a_bad_template_is_refused_before_any_engine_starts(tiny_model, tmp_path, replicas):
    weightless = shutil.copytree(tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(StartupError, match="chat template has an error on line 1"):
        serve(EngineConfig(model=str(weightless)), GatewayConfig(port=0, chat_template="{% if %}", replicas=replicas))


def test_the_flags_for_formats_reach_the_summary_and_the_prompt(tiny_model):
    flags = ["--tool-call-parser", "pythonic", "--reasoning-parser", "mistral", "--chat-template", "{{ tone }}"]
    with started(tiny_model, *flags, "--default-chat-template-kwargs", '{"tone": "dry"}') as process:
        assert process.summary["Tools"] == "built-in JSON or pythonic, from --tool-call-parser"
        assert process.summary["Reasoning"] == "between [THINK] and [/THINK]"
        tokens = process.http.post("/tokenize", json={"messages": [{"role": "user", "content": "Hi."}]}).json()[
            "tokens"
        ]
        assert process.http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": "dry"}
