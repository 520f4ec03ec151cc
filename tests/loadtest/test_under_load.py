"""The load tests themselves, briefly, against a real server."""

import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from websockets.sync.server import serve

from loadtest.benchmark.__main__ import main as benchmark
from loadtest.client import Server
from loadtest.users.rudeness import acts
from tests.loadtest.scripted import say, scripted_server
from tests.server import running_server, wait_until

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def server(long_context_model):
    with running_server(long_context_model, kv_cache_tokens=2048) as running:
        yield running


def run_locust(folder, url, *arguments, until):
    """Runs until its statistics hold every text in `until`, however slow the machine. Returns status and log."""
    statistics, log = folder / "run_stats.csv", folder / "log"
    command = [sys.executable, "-m", "locust", "-f", "loadtest/locustfile.py", "--headless", "-H", url]
    command += ["--csv", folder / "run", *arguments]
    statistics.touch()
    with log.open("w") as output, subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output) as locust:
        try:
            wait_until(lambda: locust.poll() is not None or all(text in statistics.read_text() for text in until))
        finally:
            locust.terminate()
    assert all(text in statistics.read_text() for text in until), log.read_text()
    return locust.returncode, log.read_text()


@pytest.mark.slow
def test_polite_users_are_served_among_rude_ones(server, tmp_path):
    rows = [f"TPOT,{transport} {kind}" for transport in ("SSE", "WS") for kind in ("text", "json", "regex", "tools")]
    arguments = ["--users", "7", "--spawn-rate", "7", "--pause", "0.5"]
    status, log = run_locust(tmp_path, server.url, *arguments, until=[*rows, "TTFT,", "Rude,"])
    assert status == 0, log
    server.wait_until_idle()


@pytest.mark.parametrize("name", acts(pause=0))
def test_each_rude_act_gets_its_answer_and_leaves_nothing_behind(server, name):
    acts(pause=0.2)[name](Server("tiny", server.url))
    server.wait_until_idle()
    assert server.http.get("/health").status_code == 200


@pytest.mark.slow
def test_an_invalid_guided_reply_fails_a_headless_run(tmp_path):
    with scripted_server(lambda _: say("not what was asked for")) as (url, _):
        status, log = run_locust(tmp_path, url, "SseUser", until=["SSE,json"])
    assert status == 1
    assert "The reply is invalid: it is not JSON" in log


@pytest.mark.slow
def test_a_server_that_only_shakes_hands_fails_a_headless_run(tmp_path):
    with serve(lambda socket: socket.recv() and socket.recv(), "127.0.0.1", 0) as mute:
        threading.Thread(target=mute.serve_forever).start()
        url = f"http://127.0.0.1:{mute.socket.getsockname()[1]}"
        status, log = run_locust(tmp_path, url, "WebSocketUser", until=["WS,connect"])
    assert status == 1
    assert "No request ended" in log


def test_rising_load_doubles_up_to_its_peak_and_ends(monkeypatch):
    monkeypatch.setenv("LOCUST_SKIP_MONKEY_PATCH", "1")  # or importing locust would patch this process for gevent
    from loadtest.rising import RisingLoad

    shape = RisingLoad()
    options = SimpleNamespace(num_users=6, run_time=400)
    shape.runner = SimpleNamespace(environment=SimpleNamespace(parsed_options=options))
    ticks = []
    for _ in range(5):
        ticks.append(shape.tick())
        shape.start_time -= 100
    assert [tick and tick[0] for tick in ticks] == [1, 2, 4, 6, None]


def test_the_benchmark_finds_the_same_replies_with_and_without_speculation(server, capsys):
    sides = ["--server", "off", server.url, '{"speculation": "off"}', "--server", "auto", server.url]
    benchmark([*sides, "--clients", "3", "--rounds", "1", "--requests", "6", "--temperature", "1"])
    same = next(line for line in capsys.readouterr().out.splitlines() if "Same reply" in line)
    assert same.count("6/6") == 2
