"""A small Hugging Face hub on loopback, for the real client to talk to."""

import hashlib
import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

NAME = "owner/model"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}  # by repository and revision: the commit, and its files
        self.downloads = []  # the names of the files sent
        self.tokens = set()  # the Authorization headers received
        self.listing_refusal = self.file_refusal = None  # a status and headers
        self.pause = 0  # seconds before each answer

    def push(self, folder, name=NAME):
        """Moves main to a commit with the folder's files, and returns the commit."""
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        commit = _digest(b"%d" % len(self.revisions))
        self.revisions[name, "main"] = self.revisions[name, commit] = commit, files
        return commit

    def stop(self):
        self.shutdown()
        self.server_close()

    def answer(self, path):
        """The status, the headers and the body."""
        time.sleep(self.pause)
        listing = path.startswith("/api/models/")
        owner, model, *rest = path.removeprefix("/api/models").split("/")[1:]
        name, (route, revision, *parts) = f"{owner}/{model}", rest or ["revision", "main"]
        if refusal := self.listing_refusal if listing else self.file_refusal:
            return *refusal, b""
        if (name, "main") not in self.revisions:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""  # as for a private one
        if (name, revision) not in self.revisions:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit, files = self.revisions[name, revision]
        if route == "revision":
            info = {"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            return 200, {}, json.dumps(info).encode()
        if route == "tree":
            tree = [
                {"type": "file", "path": file, "size": len(data), "oid": _digest(data)} for file, data in files.items()
            ]
            return 200, {}, json.dumps([] if parts else tree).encode()
        if (data := files.get("/".join(parts))) is None:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{_digest(data)}"'}, data


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.tokens.add(self.headers["authorization"])
        status, headers, body = self.server.answer(path)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            if "ETag" in headers:
                self.server.downloads.append(path.rpartition("/")[2])
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


def _digest(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def mock_hub(home, monkeypatch):
    """This process and its children use it, with an empty cache under `home` and no token."""
    import huggingface_hub.hf_api

    hub = Hub()
    hub.handle_error = lambda *_: None  # a client that has timed out
    threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
    variables = {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": home,
        "HF_HUB_CACHE": home / "hub",
        "HF_HUB_OFFLINE": 0,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": 1,
        "HF_HUB_DISABLE_TELEMETRY": 1,
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    constants = {  # what the client has already read from the environment
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in constants.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)
    try:
        yield hub
    finally:
        hub.stop()
