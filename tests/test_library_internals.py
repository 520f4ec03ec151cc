"""What we rely on in libraries beyond their public interfaces. Run these before raising a cap in pyproject.toml.

Those of torch and transformers are in runners/torch/test_internals.py, and in test_weights.py there.
Those of fla-core are in test_hybrids.py there.
"""

import ast
import asyncio
import inspect
import re
import socket
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import Mock

import httptools
import pytest
import uvicorn
from gguf import GGUFReader
from jsonschema import Draft202012Validator
from llguidance import gbnf_to_lark as gbnf
from outlines.types.dsl import CFG, JsonSchema, python_types_to_terms, to_regex
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from uvicorn.server import ServerState
from websockets.frames import Frame, Opcode


def ray_source(module):
    """Read and not imported, so that nothing of Ray runs. gateway/replicas/test_ray.py checks a running cluster."""
    return (Path(find_spec("ray").origin).parent / module).read_text()


def callers(source, callee):
    return [
        function.name
        for function in ast.walk(ast.parse(source))
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef)
        for node in ast.walk(function)
        if isinstance(node, ast.Call) and ast.unparse(node.func) == callee
    ]


def test_ray_starts_its_dashboard_only_in_the_method_that_we_replace():
    node = ray_source("_private/node.py")
    assert callers(node, "ray._private.services.start_api_server") == ["start_api_server"]
    assert callers(node, "self.start_api_server") == ["start_head_processes"]


def test_ray_keeps_to_localhost_under_our_environment_variable():
    assert 'ENABLE_RAY_CLUSTERS_ENV_VAR = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"' in ray_source(
        "_private/ray_constants.py"
    )
    branches = [node for node in ast.walk(ast.parse(ray_source("_private/services.py"))) if isinstance(node, ast.If)]
    assert "if not ray_constants.ENABLE_RAY_CLUSTER:\n    return get_localhost_ip()" in map(ast.unparse, branches)


def test_ray_init_takes_our_hidden_options():
    for option in "_node_ip_address", "_system_config":
        assert f'kwargs.pop("{option}"' in ray_source("_private/worker.py")


def test_serve_opens_a_replicas_port_through_the_name_that_we_replace_after_the_constructor():
    assert callers(ray_source("serve/_private/replica.py"), "add_port_to_grpc_server") == ["_on_initialized"]


async def empty_reply(scope, receive, send):
    await send({"type": "http.response.start", "status": 204, "headers": []})
    await send({"type": "http.response.body"})


async def test_uvicorn_calls_the_methods_that_we_override():
    calls = []

    class Http(HttpToolsProtocol):
        def on_message_begin(self):
            calls.append("on_message_begin")
            super().on_message_begin()

        def on_headers_complete(self):
            calls.append("on_headers_complete")
            self.transport.write(STATUS_LINE[400])

    class Server(uvicorn.Server):
        @contextmanager
        def capture_signals(self):
            calls.append("capture_signals")
            yield

        async def main_loop(self):
            ours, theirs = socket.socketpair()
            protocol = Http(config=self.config, server_state=self.server_state, app_state={})
            await protocol.loop.connect_accepted_socket(lambda: protocol, theirs)
            reader, writer = await asyncio.open_connection(sock=ours)
            writer.write(b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n")
            calls.append((await reader.readline()).split()[1])
            writer.close()

    config = uvicorn.Config(empty_reply, http=Http, ws=WebSocketsSansIOProtocol, lifespan="off", log_config=None)
    await asyncio.wait_for(Server(config).serve(sockets=[]), 60)
    assert calls == ["capture_signals", "on_message_begin", "on_headers_complete", b"400"]


def connected(protocol_class, app):
    config = uvicorn.Config(app, ws=WebSocketsSansIOProtocol, proxy_headers=False, log_config=None)
    protocol = protocol_class(config=config, server_state=ServerState(), app_state={})
    protocol.connection_made(Mock(**{"get_extra_info.return_value": None, "is_closing.return_value": False}))
    return protocol


def test_uvicorn_reads_http_with_the_steps_that_we_repeat():
    source = inspect.getsource(HttpToolsProtocol)
    for method in "_unset_keepalive_if_required", "parser.feed_data", "_should_upgrade", "handle_websocket_upgrade":
        assert "data_received" in callers(source, f"self.{method}")
    assert callers(source, "self._start_asgi_task") == ["on_headers_complete", "on_response_complete"]
    assert re.findall(r"set_dangerous_leniencies\((.*)\)", source) == ["lenient_data_after_close=True"]


async def test_uvicorn_queues_pipelined_requests_as_cycles_that_we_can_change():
    http = connected(HttpToolsProtocol, empty_reply)
    http.data_received(b"GET / HTTP/1.1\r\n\r\nPOST /last HTTP/1.1\r\nContent-Length: 9\r\n\r\nabc")
    [(cycle, _)] = http.pipeline
    assert cycle is http.cycle and http in http.connections and http.flow.read_paused
    assert (http.url, http.headers, cycle.body) == (b"/last", [(b"content-length", b"9")], b"abc")
    assert cycle.scope["state"] == {} and cycle.scope["state"] is not http.app_state
    assert cycle.message_event.is_set() and not (cycle.response_started or cycle.disconnected)
    cycle.keep_alive = False
    while http.tasks:
        await asyncio.wait(http.tasks)
    assert cycle.response_complete and http.transport.close.called


def test_httptools_stops_at_the_body_of_a_request_that_offers_an_upgrade():
    head = b"POST / HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: h2c\r\nContent-Length: 3\r\n\r\n"
    callbacks = Mock(["on_body", "on_message_complete"])
    with pytest.raises(httptools.HttpParserUpgrade) as upgrade:
        httptools.HttpRequestParser(callbacks).feed_data(head + b"abc")
    assert upgrade.value.args == (len(head),)
    assert callbacks.on_message_complete.called and not callbacks.on_body.called


async def test_uvicorn_and_websockets_hold_a_message_where_we_count_it():
    async def accept(scope, receive, send):
        await receive()
        await send({"type": "websocket.accept"})

    websocket = connected(WebSocketsSansIOProtocol, accept)
    websocket.data_received(
        b"GET / HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
        b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n\r\n"
    )
    await asyncio.wait(websocket.tasks)
    first, last = (Frame(kind, b"abc", kind is Opcode.CONT).serialize(mask=True) for kind in (Opcode.TEXT, Opcode.CONT))
    websocket.data_received(first + last[:-1])
    assert (websocket.frames, len(websocket.conn.reader.buffer), websocket.read_paused) == ([b"abc"], 2, False)
    websocket.data_received(last[-1:] + first[:-1])
    assert (websocket.frames, websocket.queue.qsize(), websocket.read_paused) == ([], 1, True)
    assert (await websocket.receive())["text"] == "abcabc"
    websocket.pause_writing()
    websocket.conn.reader.discard()
    assert not (websocket.conn.reader.buffer or websocket.writable.is_set() or websocket.close_sent)
    websocket.connection_lost(None)


def test_python_parses_a_regex_into_the_items_that_we_match():
    [(repeat, (least, most, [(kind, [(part, ends)])]))] = re._parser.parse("[a-c]{2,}").data
    assert (repeat.name, least, most) == ("MAX_REPEAT", 2, re._parser.MAXREPEAT)
    assert (kind.name, part.name, ends) == ("IN", "RANGE", (97, 99))


def test_llguidance_parses_gbnf_into_the_nodes_that_we_match():
    assert {"_parse_repetition", "_skip_space"} <= vars(gbnf.GrammarParser).keys()
    match gbnf.GrammarParser().parse('root ::= "a" [0-9]{2,3} | other')["root"].alternatives.simplify():
        case gbnf.AlternativeNode(
            [
                gbnf.SequenceNode([gbnf.LiteralNode("a"), gbnf.RepetitionNode(gbnf.RegexNode("[0-9]"), 2, 3)]),
                gbnf.RuleRefNode("other"),
            ]
        ):
            pass
        case tree:
            raise AssertionError(tree)


def test_outlines_turns_python_types_into_the_terms_that_we_read():
    assert re.fullmatch(to_regex(python_types_to_terms(bool)), "True")
    assert python_types_to_terms(CFG('start: "a"')).definition == 'start: "a"'
    term = python_types_to_terms(JsonSchema({"type": "integer"}, whitespace_pattern=" ?"))
    assert (term.schema, term.whitespace_pattern) == ('{"type": "integer"}', " ?")


def test_a_jsonschema_validator_follows_references_with_a_resolver_that_we_can_pass_on():
    validator = Draft202012Validator({"$defs": {"a": {"$ref": "#/$defs/b"}, "b": {"type": "integer"}}})
    found = validator._resolver.lookup("#/$defs/a")
    inner = validator.evolve(schema=found.contents, _resolver=found.resolver)
    assert inner.is_valid(1) and not inner.is_valid("1")


def test_the_gguf_reader_goes_through_the_methods_that_we_override():
    source = inspect.getsource(GGUFReader)
    for method in "_get", "_build_fields", "_build_tensor_info", "_build_tensors":
        assert "__init__" in callers(source, f"self.{method}")
    assert "_build_fields" in callers(source, "self._get_field_parts")
