import os
import pty
import select
import socket
import subprocess
import sys

import pytest

from asyncspec.chat.prompt import Chat
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import EngineError
from tests.gateway.doubles import ScriptedEngine, gate_steps
from tests.server import PATIENCE, running_server, wait_until
from tests.web.proxy import proxy_for

KEY = "a secret"
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}


@pytest.fixture(scope="module")
def server(tiny_model):
    with running_server(tiny_model, api_key=KEY, override_generation_config={"temperature": 0}) as server:
        yield server


@pytest.fixture(scope="module")
def scripted(tiny_model):
    engine = ScriptedEngine(EngineConfig(model=tiny_model, threads=1, kv_cache_tokens=1024))
    with running_server(engine, reasoning_parser="think") as server:
        yield server


@pytest.fixture
def conversations(monkeypatch):
    """The role and the text of each message, for each request that reaches a server."""
    seen, prepare = [], Chat.prepare

    def noting(chat, conversation):
        seen.append([(message.role, message.content) for message in conversation.messages])
        return prepare(chat, conversation)

    monkeypatch.setattr(Chat, "prepare", noting)
    return seen


def command(name, url, *flags):
    return ["-m", "gateway", name, "--url", url, *flags]


def run(name, url, *flags, piped="", key=KEY, python=()):
    words = [sys.executable, *python, *command(name, url, *flags)]
    environment = ENVIRONMENT | {"OPENAI_API_KEY": key}
    return subprocess.run(words, input=piped, capture_output=True, text=True, env=environment, timeout=PATIENCE)


def test_complete_prints_the_servers_text_alone_and_imports_nothing_heavy(scripted):
    scripted.engine.steps = ["Once", " upon"]
    result = run("complete", scripted.url, "-q", "Go", "--stats", python=["-X", "importtime"])
    assert (result.returncode, result.stdout) == (0, "Once upon\n") and "2 tokens at" in result.stderr
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "msgspec" in imported and not imported & {"torch", "numpy", "starlette", "tokenizers"}


def test_piped_lines_are_turns_of_one_conversation(server, conversations):
    result = run("chat", f"{server.url}/v1/", "--system_prompt", "Be brief.", "--max-tokens", "5", piped="Hi\r\n\nWhy?")
    opening = [("system", "Be brief."), ("user", "Hi")]
    messages = [{"role": role, "content": text} for role, text in opening]
    reply = server.client.chat.completions.create(model="", messages=messages, max_tokens=5).choices[0].message
    assert conversations[:2] == [opening, [*opening, ("assistant", reply.content), ("user", "Why?")]]
    assert result.returncode == 0 and result.stderr.count("cut at its limit") == 2


def test_a_reply_shows_its_reasoning_and_cannot_command_the_terminal(scripted, conversations):
    scripted.engine.steps = ["<think>Hm\x07", "</think>", "a\x1b", "]0;b\x9b2J\r\n\tc"]
    result = run("chat", scripted.url, "-q", "-", piped="Two\nlines")
    assert result.stdout == "<think>\nHm\\x07\n</think>\na\\x1b]0;b\\x9b2J\n\tc\n"
    assert conversations == [[("user", "Two\nlines")]]


def test_a_failure_is_one_sentence(server, monkeypatch, tmp_path):
    def failure(url, *flags, **options):
        result = run("complete", url, "-q", "Hi", *flags, **options)
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
        return result.stderr

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "No server answers at" in failure(f"http://127.0.0.1:{deaf.getsockname()[1]}")
    assert "--url must look like" in failure(server.url.removeprefix("http://"))
    assert "401: The API key is missing or wrong. Give it with --api-key." in failure(server.url, key="")
    assert "'other' is not served" in failure(server.url, "--model", "other", "--api-key", KEY, key="wrong")
    assert "--url usually ends in /v1" in failure(f"{server.url}/llm")
    with proxy_for(server, tmp_path) as proxy:
        assert "set SSL_CERT_FILE" in failure(f"{proxy.url}v1")
        monkeypatch.setitem(ENVIRONMENT, "SSL_CERT_FILE", proxy.certificate)
        assert "'other' is not served" in failure(f"{proxy.url}v1", "--model_name", "other")
    with gate_steps(monkeypatch, server) as gate:
        gate.failure = EngineError("Broken.")
        gate.open()
        assert "The server failed: The request failed" in failure(server.url)


def test_on_a_terminal_ctrl_c_stops_a_reply_and_ctrl_d_leaves(server, conversations, monkeypatch):
    ours, theirs = pty.openpty()
    # The child makes the terminal its own, so that the key for Ctrl-C signals it.
    launch = "import os, sys; os.login_tty(0); os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
    words = [sys.executable, "-c", launch, *command("chat", server.url, "--api-key", KEY, "--max-tokens", "3")]

    def press(keys, until):
        os.write(ours, keys)
        shown = b""
        while not shown.endswith(until):
            assert select.select([ours], [], [], PATIENCE)[0], shown
            shown += os.read(ours, 1)
        return shown

    with subprocess.Popen(words, stdin=theirs, env=ENVIRONMENT | {"TERM": "dumb"}) as process:
        try:
            press(b"", b"\n> ")
            with gate_steps(monkeypatch, server) as gate:
                press(b"Stopped\n", b"\n")
                wait_until(lambda: gate.arrivals)
                press(b"\x03", b"> ")
            assert b"maximum context length" in press(b"x" * 2000 + b"\n", b"\n> ")
            press(b"Hi\n", b"--max-tokens.\r\n> ")
            press(b"\x04", b"\n")
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
    assert conversations[-1] == [("user", "Hi")]
