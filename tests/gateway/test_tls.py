"""HTTPS and secure WebSockets, with certificates that openssl makes on the spot."""

import json
import shutil
import socket
import ssl
import subprocess

import httpx2
import pytest
from websockets.sync.client import connect

from asyncspec.types.errors import StartupError
from gateway.http.tls import Tls
from gateway.settings import GatewayConfig
from tests.gateway.wire import CHAT, HELLO, events_of, last_event
from tests.server import PATIENCE, running_server


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """A folder with NAME.crt and NAME.key for each of three names. Each certificate is its own authority."""
    folder = tmp_path_factory.mktemp("keys")
    for name, password in ("server", "-nodes"), ("other", "-nodes"), ("locked", "-passout pass:words"):
        command = f"""openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 {password} -days 2 -subj /CN={name}
        -addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.crt"""
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


def files(folder, name="server"):
    return {"ssl_certfile": f"{folder}/{name}.crt", "ssl_keyfile": f"{folder}/{name}.key"}


def trusting(keys, name="server", own=None):
    context = ssl.create_default_context(cafile=keys / f"{name}.crt")
    if own:
        context.load_cert_chain(*files(keys, own).values())
    return context


def health(server, context):
    return httpx2.get(f"https://127.0.0.1:{server.port}/health", verify=context, timeout=PATIENCE).status_code


def test_streams_and_websockets_work_and_failed_handshakes_harm_nobody(tiny_model, keys, caplog):
    with running_server(tiny_model, **files(keys), max_connections=4) as server:
        silent = [socket.create_connection(("127.0.0.1", server.port), PATIENCE) for _ in range(5)]
        assert silent[0].recv(1) == b""  # the oldest makes room
        with pytest.raises(httpx2.TransportError):
            server.http.get("/health")
        with pytest.raises(httpx2.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
            health(server, trusting(keys, "other"))

        url, context = f"://127.0.0.1:{server.port}", trusting(keys)
        body = {"messages": HELLO, "max_tokens": 8, "stream": True, "user": "x" * 2**21}
        origin = {"origin": f"https{url}"}
        response = httpx2.post(f"https{url}{CHAT}", json=body, verify=context, headers=origin, timeout=PATIENCE)
        assert events_of(response)[-1] == "[DONE]"
        with connect(f"wss{url}/v1/responses", ssl=context) as websocket:
            websocket.send(json.dumps({"type": "response.create", "input": "Hi", "max_output_tokens": 4}))
            assert last_event(websocket)["response"]["usage"]["output_tokens"]
        for connection in silent:
            connection.close()
    assert not caplog.messages


def test_a_required_certificate_keeps_others_out(tiny_model, keys):
    with running_server(tiny_model, **files(keys), ssl_ca_certs=f"{keys}/other.crt", ssl_cert_reqs=2) as server:
        assert health(server, trusting(keys, own="other")) == 200
        for own in None, "server":
            with pytest.raises(httpx2.TransportError):
                health(server, trusting(keys, own=own))


def test_a_renewed_certificate_is_used_once_its_key_is_there_too(tiny_model, keys, tmp_path):
    folder = shutil.copytree(keys, tmp_path / "live")
    with running_server(tiny_model, **files(folder), enable_ssl_refresh=True) as server:
        shutil.copy(keys / "other.crt", folder / "server.crt")
        assert health(server, trusting(keys)) == 200
        shutil.copy(keys / "other.key", folder / "server.key")
        assert health(server, trusting(keys, "other")) == 200


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"ssl_certfile": "", "ssl_keyfile": None}, "is empty"),
        ({"ssl_certfile": None}, "give ssl_certfile"),
        ({"ssl_keyfile": "{}/none.key"}, r"up: ssl_keyfile \(No such file"),
        ({"ssl_keyfile": "{}/other.key"}, "a certificate and its key"),
        ({"ssl_keyfile": None}, "a certificate and its key"),
        ({"ssl_certfile": "{}/locked.crt", "ssl_keyfile": "{}/locked.key"}, "encrypted"),
        ({"ssl_ca_certs": "{}/other.key"}, "ssl_ca_certs"),
        ({"ssl_ciphers": "none such"}, "ssl_ciphers"),
        ({"ssl_cert_reqs": 2}, "needs ssl_ca_certs"),
    ],
)
def test_a_bad_setting_is_named(keys, changes, cause):
    changes = {name: value.format(keys) if isinstance(value, str) else value for name, value in changes.items()}
    with pytest.raises(StartupError, match=cause):
        Tls(GatewayConfig(**files(keys) | changes))
