"""However a reply is cut into steps, the client puts together the same message."""

import json

import pytest

from asyncspec.types.config import EngineConfig
from tests.gateway.doubles import ScriptedEngine
from tests.gateway.wire import HELLO
from tests.server import running_server

TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{% endfor %}"
)
NOTES = [{"text": "a </tool_call> inside"}, {"text": 'é🦊 "}'}]
CALLS = "\n".join(f"<tool_call>\n{json.dumps({'name': 'note', 'arguments': note})}\n</tool_call>" for note in NOTES)
REPLY = f"<think>\nTwo notes.\n</think>\n\nHere they are.\n{CALLS}"
REQUEST = {
    "model": "",
    "messages": HELLO,
    "tools": [{"type": "function", "function": {"name": "note", "parameters": {"type": "object"}}}],
}


@pytest.fixture(scope="module")
def server(tiny_model):
    engine = ScriptedEngine(EngineConfig(model=tiny_model, threads=1, kv_cache_tokens=1024))
    with running_server(engine, chat_template=TEMPLATE, reasoning_parser="think") as server:
        yield server


@pytest.mark.parametrize("size", [1, 7, 60, len(REPLY)])
def test_reasoning_text_and_two_calls_all_arrive(server, size):
    server.engine.steps = [REPLY[start : start + size] for start in range(0, len(REPLY), size)]
    with server.client.chat.completions.stream(**REQUEST) as stream:
        streamed = stream.get_final_completion()

    for (choice,) in streamed.choices, server.client.chat.completions.create(**REQUEST).choices:
        message = choice.message
        assert (message.reasoning_content, message.content) == ("Two notes.", "Here they are.")
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == NOTES
        assert [call.function.name for call in message.tool_calls] == ["note", "note"]
        assert len({call.id for call in message.tool_calls}) == 2
        assert choice.finish_reason == "tool_calls"
