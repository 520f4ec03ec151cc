"""Reads the surface of a server that was started by its command."""

import base64
import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from functools import cache

import httpx2
from prometheus_client.parser import text_string_to_metric_families
from websockets.exceptions import InvalidHandshake
from websockets.sync.client import connect

from tests.released.commands import PATIENCE, ROOT, environment
from tests.released.surface import add_fields, new_surface

KEY = "key"
HELLO = [{"role": "user", "content": "Hello"}]

# The keys under these are data, not fields.
OPAQUE = ("accepted_by_source", "drafted_by_source", "parameters", "schema")
ENUMERATED = ("code", "finish_reason", "object", "reason", "role", "status", "type")
# Responses declares these only to refuse them.
REFUSED = ("background", "context_management", "conversation", "moderation", "prompt")

# With a reasoning parser, the tiny model reasons until it is cut, unless reasoning is off.
THINKING = {"seed": 0, "ignore_eos": True}
ANSWERING = {"seed": 0, "chat_template_kwargs": {"enable_thinking": False}, "guided_whitespace_pattern": ""}
STOPPING = ANSWERING | {"logit_bias": {"5": 100}, "stop": "#"}  # token 5 is "#"
# It fails once it has begun, on a condition that never holds.
FAILING = ANSWERING | {"guided_grammar": 'start: "a" "b" never::0\nnever::_: "c" %if bit_set(0)'}
CALLING = ANSWERING | {"tool_choice": "required", "parallel_tool_calls": False}
WITH_ALL = {"return_token_ids": True, "stream_options": {"include_usage": True}}

CHATS = [
    {"messages": HELLO, "logprobs": True, "top_logprobs": 1} | WITH_ALL | own
    for own in (
        THINKING | {"max_tokens": 8},
        STOPPING,
        FAILING,
        CALLING | {"tools": [{"type": "function", "function": {"name": "wait"}}]},
    )
]
COMPLETIONS = [
    {"prompt": "Hello", "logprobs": 1} | WITH_ALL | own for own in (STOPPING | {"guided_regex": "#"}, STOPPING, FAILING)
]
RESPONSES = [
    {"input": "Hello", "top_logprobs": 1, "trace": True} | own
    for own in (
        FAILING,
        THINKING | {"max_output_tokens": 8, "reasoning": {"effort": "low"}},
        ANSWERING | {"text": {"format": {"type": "json_schema", "name": "yes", "schema": {"const": "yes"}}}},
        CALLING | {"tools": [{"type": "function", "name": "wait"}]},
    )
]

# A default holds if sending it changes nothing in requests that would show another value.
DEFAULTS = {
    "echo": False,
    "frequency_penalty": 0,
    "ignore_eos": False,
    "include_stop_str_in_output": False,
    "max_tokens": 16,
    "min_p": 0,
    "min_tokens": 0,
    "n": 1,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "skip_special_tokens": True,
    "temperature": 1,
    "top_k": 0,
    "top_p": 1,
}
SENSITIVE = [
    {},
    {"guided_regex": "[ab]{40}"},
    {"logit_bias": {"0": 100}},  # a special token
    {"logit_bias": {"1": 100}},  # an end of sequence
    STOPPING,
]
ECHOED_DEFAULTS = ("parallel_tool_calls", "store", "temperature", "tool_choice", "top_p")


def routes(model):
    return _survey(model)["routes"]


def request_fields(model):
    return _survey(model)["requests"]


def request_defaults(model):
    return _survey(model)["defaults"]


def reply_fields(model):
    return _survey(model)["replies"]


def metrics(model):
    return {name: items for name, items in _survey(model)["metrics"].items() if not name.startswith("process_")}


def process_metrics(model):
    return {name: items for name, items in _survey(model)["metrics"].items() if name.startswith("process_")}


def variables(model):
    with _serving(model, VLLM_API_KEY=KEY, ASYNCSPEC_INSTRUCTION_SET="portable") as (http, summary):
        effects = {"VLLM_API_KEY": _requires_our_key(http), "ASYNCSPEC_INSTRUCTION_SET": "portable" in summary}
    effects["ASYNCSPEC_API_KEY"] = _survey(model)["prefers_own_key"]
    return {"asyncspec serve": {name for name, works in effects.items() if works}}


def replicas(model):
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        _serving(model, "--replicas=1", RAY_TMPDIR=folder) as (http, _),
    ):
        http.post("/v1/completions", json={"prompt": "Hello"})
        surface = {name: items for name, items in _metrics(http).items() if not name.startswith("process_")}
        return surface | {"asyncspec serve --replicas": {"RAY_TMPDIR"} if os.listdir(folder) else set()}


@contextmanager
def _serving(model, *flags, **given):
    """Yields a client that sends KEY, and what the server printed up to its address."""
    command = [sys.executable, "-m", "gateway", "serve", model, "--port=0", "--threads=1", "--kv-cache-tokens=4K"]
    with subprocess.Popen(
        [*command, *flags], cwd=ROOT, env=environment(**given), stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            summary = ""
            while not (url := re.search(r"(http://\S+)/v1$", summary)):
                line = process.stdout.readline()
                assert line, "The server did not start; its standard error says why."
                summary += line
            headers = {"authorization": f"Bearer {KEY}"}
            with httpx2.Client(base_url=url[1], headers=headers, timeout=PATIENCE, trust_env=False) as http:
                yield http, summary
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(PATIENCE)
            process.kill()


@cache
def _survey(model):
    """One server answers for several sections."""
    flags = "--reasoning-parser=think", "--served-model-name=tiny"
    with _serving(model, *flags, ASYNCSPEC_API_KEY=KEY, VLLM_API_KEY="other") as (http, _):
        found = {name: new_surface() for name in ("routes", "replies")}
        _call_routes(http, **found)
        with suppress(InvalidHandshake):
            _call_websocket(http, **found)
        return found | {
            "requests": _declared_requests(http.get("/openapi.json").json()),
            "defaults": _defaults(http),
            "metrics": _metrics(http),
            "prefers_own_key": _requires_our_key(http),
        }


def _requires_our_key(http):
    wrong = http.get("/v1/models", headers={"authorization": "Bearer other"})
    return wrong.status_code == 401 and http.get("/v1/models").status_code != 401


def _call_routes(http, routes, replies):
    def add_error(response):
        with suppress(json.JSONDecodeError):
            _add_reply(replies, f"status {response.status_code} reply", response.json())

    def call(route, body=None, **parts):
        method, path = route.format(**parts).split()
        keyless = http.request(method, path, json=body, headers={"authorization": ""})
        response = http.request(method, path, json=body)
        if response.status_code != 200:
            add_error(response)
            return {}
        media_type = response.headers["content-type"].partition(";")[0]
        routes[route] |= {media_type, "key:needed" if keyless.status_code == 401 else "key:none"}
        routes[route] |= {"x-request-id"} & {*response.headers}
        if media_type == "text/event-stream":
            _add_stream(replies, route, response.text)
        elif media_type == "application/json" and path != "/openapi.json":
            _add_reply(replies, f"{route} reply", response.json())
            return response.json()
        return {}

    for path in "/", "/health", "/metrics", "/openapi.json", "/version", "/v1/models":
        call(f"GET {path}")
    call("GET /v1/models/{id}", id="tiny")
    call("POST /tokenize", {"prompt": "Hello", "return_token_strs": True})
    call("POST /detokenize", {"tokens": [5]})
    for path, bodies in {"chat/completions": CHATS, "completions": COMPLETIONS, "responses": RESPONSES}.items():
        for body in bodies:
            call(f"POST /v1/{path}", body | {"stream": True})
            last = call(f"POST /v1/{path}", body)
    call("GET /v1/responses/{id}", id=last.get("id"))
    call("DELETE /v1/responses/{id}", id=last.get("id"))

    refusals = [
        http.post("/v1/completions", json={"prompt": "Hello", "top_p": 2}),
        http.post("/v1/responses", json={"previous_response_id": "gone"}),
        http.get("/v1/responses/gone"),
        http.get("/v1/models/gone"),
        http.get("/v1/models", headers={"authorization": ""}),
        http.get("/v1/models", headers={"origin": "http://localhost:1"}),
    ]
    for refusal in refusals:
        add_error(refusal)


def _add_reply(replies, owner, value):
    by_token = ("top_logprobs",) if "/v1/completions" in owner else ()
    add_fields(replies, owner, value, opaque=OPAQUE + by_token, enumerated=ENUMERATED)


def _add_stream(replies, route, text):
    for data in re.findall(r"^data: (.*)", text, re.MULTILINE):
        if data == "[DONE]":
            replies[f"{route} stream"].add(data)
        elif route == "POST /v1/responses":
            _add_event(replies, "SSE", json.loads(data))
        else:
            _add_reply(replies, f"{route} chunk", json.loads(data))


def _add_event(replies, transport, event):
    """An event's own fields go under its type. The objects inside it are the same in every type that has them."""
    replies[f"{transport} {event.get('type')}"] |= {*event}
    for name, value in event.items():
        _add_reply(replies, f"{transport} event.{name}", value)


def _call_websocket(http, routes, replies):
    """It sends the key as a browser does."""
    offers = ["asyncspec", "bearer." + base64.urlsafe_b64encode(KEY.encode()).decode().rstrip("=")]
    with connect(f"ws://127.0.0.1:{http.base_url.port}/v1/responses", subprotocols=offers, proxy=None) as socket:

        def last_event(message):
            socket.send(json.dumps(message | {"stream_id": "lane"}))
            while True:
                event = json.loads(socket.recv(PATIENCE))
                _add_event(replies, "WebSocket", event)
                if "error" in event or event.get("response", {}).get("status", "in_progress") != "in_progress":
                    return event

        created = [last_event({"type": "response.create"} | body) for body in RESPONSES]
        effects = {
            f"subprotocol:{socket.subprotocol}": True,
            "type:response.create": all("response" in event for event in created),
            "type:response.cancel": "response_not_running" in str(last_event({"type": "response.cancel"})),
            "response_id": "response_id" in str(last_event({"type": "response.cancel", "response_id": 5})),
            "stream_id": created[0].get("stream_id") == "lane",
        }
    routes["WebSocket /v1/responses"] = {item for item, works in effects.items() if works}


def _declared_requests(document):
    """From OpenAPI, by path. Defaults are read by their effect, since null here stands for one decided later."""
    surface = new_surface()

    def forms(schema):
        if "$ref" in schema:
            return forms(document["components"]["schemas"][schema["$ref"].rpartition("/")[2]])
        return [
            schema,
            *(form for key in ("anyOf", "oneOf", "allOf") for s in schema.get(key, ()) for form in forms(s)),
        ]

    def add(owner, schema):
        for form in forms(schema):
            if isinstance(form.get("items"), dict):
                add(f"{owner}[]", form["items"])
            for name, inner in form.get("properties", {}).items():
                values = [value for each in forms(inner) for value in each.get("enum", [each.get("const")])]
                surface[owner] |= {name, *(f"{name}:{value}" for value in values if isinstance(value, str))}
                if name == "add_special_tokens":  # it has no effect to read: the tiny tokenizer adds none
                    surface[owner].add(f"{name}={json.dumps(inner.get('default'))}")
                add(f"{owner}.{name}", inner)

    for path, operations in document.get("paths", {}).items():
        if body := operations.get("post", {}).get("requestBody"):
            add(f"POST {path} body", body["content"]["application/json"]["schema"])
    surface["POST /v1/responses body"] -= {*REFUSED}
    return surface


def _defaults(http):
    def choices(given):
        bodies = ({"prompt": "Hello", "seed": 0} | own | given for own in SENSITIVE)
        return [http.post("/v1/completions", json=body).json().get("choices") for body in bodies]

    usual = choices({})
    holding = {name: value for name, value in DEFAULTS.items() if all(usual) and choices({name: value}) == usual}
    response = http.post("/v1/responses", json={"input": "Hello", "max_output_tokens": 1}).json()
    return {
        "POST /v1/completions": {f"{name}={json.dumps(value)}" for name, value in holding.items()},
        "POST /v1/responses": {f"{name}={json.dumps(response.get(name))}" for name in ECHOED_DEFAULTS},
    }


def _metrics(http):
    surface = new_surface()
    response = http.get("/metrics")
    for family in text_string_to_metric_families(response.text if response.status_code == 200 else ""):
        for sample in family.samples:
            if not sample.name.endswith("_created"):  # prometheus_client's own
                surface[sample.name] |= {f"type:{family.type}", *sample.labels}
                surface[sample.name] |= {f"source:{sample.labels['source']}"} if "source" in sample.labels else set()
    return surface
