"""Two Ray clusters in all: one that the server starts, and one that it joins beside `serve run`."""

import json
import re
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path

import httpx2
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from websockets.sync.client import connect

from tests.gateway.process import started
from tests.hub import NAME
from tests.server import PATIENCE, wait_until

pytestmark = pytest.mark.slow

PATTERN = "([a-z][0-9],){250}"
GUIDED = {"prompt": "The fox", "max_tokens": 900, "n": 3, "extra_body": {"guided_regex": PATTERN}}
CLUSTER = """
import sys
from gateway.replicas.cluster import connected
with connected(None, cpus=2) as address:
    print(address, flush=True)
    sys.stdin.read()
"""


def metric(http, name):
    families = text_string_to_metric_families(http.get("/metrics").text)
    (value,) = [sample.value for family in families for sample in family.samples if sample.name == f"asyncspec:{name}"]
    return value


def survey(pid, look):
    """Of every process under `pid`; some of Ray's are short-lived."""
    root, found = psutil.Process(pid), {}
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            found[process] = look(process)
    return found


def titles(pid):
    return survey(pid, lambda process: " ".join(process.cmdline()))


def assert_private(pid):
    assert not [title for title in titles(pid).values() if "dashboard/dashboard.py" in title]  # it asks cloud services
    hosts = {ip_address(c.laddr.ip) for found in survey(pid, psutil.Process.net_connections).values() for c in found}
    assert hosts
    assert all((getattr(host, "ipv4_mapped", None) or host).is_loopback for host in hosts), hosts


def assert_websocket_answers(port):
    with connect(f"ws://127.0.0.1:{port}/v1/responses", subprotocols=["asyncspec"]) as websocket:
        websocket.send(json.dumps({"type": "response.create", "input": "Hi", "structured_outputs": {"regex": "yes"}}))
        while (event := json.loads(websocket.recv(PATIENCE)))["type"] != "response.completed":
            pass
    assert event["response"]["output"][0]["content"][0]["text"] == "yes"


@pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions
def test_a_guided_stream_survives_the_killing_of_its_replica(tiny_model, hub, tmp_path, capfd):
    hub.push(tiny_model)
    with started(NAME, "--replicas", "2", "--max-num-seqs", "1") as server:
        hub.push(tmp_path)  # main is now empty, so the victim's successor starts only if it keeps to the commit
        pid, create = server.popen.pid, server.client.completions.create
        wait_until(lambda: metric(server.http, "replicas_up") == 2)
        assert_private(pid)
        assert_websocket_answers(server.port)

        victim = next(process for process, title in titles(pid).items() if title.startswith("ray::ServeReplica"))
        streams = [create(model="", seed=seed, stream=True, **GUIDED) for seed in (0, 1)]  # one on each replica
        chunks = [[next(stream)] for stream in streams]
        victim.kill()
        wait_until(lambda: metric(server.http, "replicas_up") == 1)
        assert server.http.get("/health").status_code == 200

        for seed, stream in enumerate(streams):
            choices = [choice for chunk in [*chunks[seed], *stream] for choice in chunk.choices]
            texts = ["".join(choice.text for choice in choices if choice.index == n) for n in range(GUIDED["n"])]
            assert all(re.fullmatch(PATTERN, text) for text in texts)
            assert texts == [choice.text for choice in create(model="", seed=seed, **GUIDED).choices]
        assert capfd.readouterr().err.count("moves to another") == 1

        wait_until(lambda: metric(server.http, "replicas_up") == 2)
        children = psutil.Process(pid).children(recursive=True)
        server.popen.terminate()
        assert server.popen.wait(PATIENCE) == 0
        wait_until(lambda: not any(map(alive, children)))


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


@contextmanager
def running(*command):
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=Path(__file__).parents[3]) as popen:
        try:
            yield popen
        finally:
            popen.terminate()


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", "shared-by-this-test")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps `serve run` on loopback too
    with running(sys.executable, "-c", CLUSTER) as popen:
        yield popen.pid, popen.stdout.readline().strip()


def unclaimed_port():
    """A port that stays free until Serve binds it. Ray's workers take lower ones, and the system hands out higher."""
    for port in range(20_000, 32_768):
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
    pytest.fail("Every port is taken.")


def test_serve_run_and_the_command_line_deploy_to_a_cluster(tiny_model, cluster, tmp_path):
    pid, address = cluster
    port = unclaimed_port()
    arguments = {"model": tiny_model, "threads": 1, "served-model-names": ["tiny"]}
    arguments["override-generation-config"] = override = {"temperature": 0}
    application = {"name": "asyncspec", "import_path": "gateway.replicas.app:build", "args": arguments}
    config = tmp_path / "serve.yaml"
    config.write_text(json.dumps({"http_options": {"host": "127.0.0.1", "port": port}, "applications": [application]}))
    body = {"prompt": "The fox", "seed": 7}

    def healthy():
        with suppress(httpx2.TransportError):
            return http.get("/health").status_code == 200

    with ExitStack() as cleanup:
        http = cleanup.enter_context(httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE))
        command = [Path(sys.executable).with_name("serve"), "run", "--address", address, "--non-blocking", config]
        subprocess.run(command, check=True, timeout=PATIENCE)
        flags = "--replicas", "1", "--ray-address", address, "--override-generation-config", json.dumps(override)
        joined = cleanup.enter_context(started(tiny_model, *flags))
        wait_until(healthy)

        reply = http.post("/v1/completions", json=body).json()
        assert reply["model"] == "tiny"
        assert reply["choices"] == joined.http.post("/v1/completions", json=body).json()["choices"]
        assert reply["choices"] == http.post("/v1/completions", json=body | override).json()["choices"]
        assert reply["choices"] != http.post("/v1/completions", json=body | {"temperature": 1}).json()["choices"]
        assert "<html" in http.get("/").text
        assert_websocket_answers(port)
        assert_private(pid)

        endless = body | {"n": 128, "max_tokens": 1000, "ignore_eos": True, "stream": True}
        with http.stream("POST", "/v1/completions", json=endless) as response:
            lines = response.iter_lines()
            assert next(lines).startswith("data:")
            wait_until(lambda: metric(http, "num_requests_running") > 0)
        wait_until(lambda: metric(http, "num_requests_running") == 0)
        assert 'route="/v1/completions",status="499"' in http.get("/metrics").text

        joined.popen.terminate()
        assert joined.popen.wait(PATIENCE) == 0
        assert not [title for title in titles(pid).values() if title.startswith("ray::ServeReplica:asyncspec-")]
        assert healthy()
