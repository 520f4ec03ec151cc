"""A chat server that answers from a script and records what it was sent."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def chunk(content=None, finish_reason=None, tokens=None, **delta):
    choice = {"index": 0, "delta": {"content": content, **delta}, "finish_reason": finish_reason}
    return {"choices": [choice], "usage": None if tokens is None else {"prompt_tokens": 9, "completion_tokens": tokens}}


def frame(event):
    return f"data: {json.dumps(event)}\n\n".encode()


def say(text, finish_reason="stop"):
    return [chunk(text[:1], tokens=1), chunk(text[1:], finish_reason, tokens=3)]


@contextmanager
def scripted_server(script):
    """`script(body)` returns an HTTP status, or the events to stream. Yields the URL and the bodies received."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(200, "application/json", b'{"data": [{"id": "scripted"}]}')

        def do_POST(self):
            received.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            outcome = script(body)
            if isinstance(outcome, int):
                self.answer(outcome, "text/plain", b"scripted refusal")
            else:
                self.answer(200, "text/event-stream", b"".join(map(frame, outcome)) + b"data: [DONE]\n\n")

        def answer(self, status, content_type, data):
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", received
        finally:
            server.shutdown()
