"""What a request's fields and blocks become."""

import pytest
from msgspec.structs import replace

from tests.chat.samples import CITY, HELLO
from tests.gateway.messages.calling import (
    CLOCK,
    NO_THINKING,
    SEARCH,
    WEATHER,
    assistant,
    result,
    system,
    text,
    use,
    user,
)

CACHED = {"cache_control": {"type": "ephemeral"}}
FORMAT = {"type": "json_schema", "schema": CITY}
OPENING = "<|im_start|>assistant\n"


def turns(*pairs):
    return "".join(f"<|im_start|>{role}\n{words}<|im_end|>\n" for role, words in pairs)


def tools_in(prompt):
    return [line.split()[1].rstrip(":") for line in prompt.splitlines() if line.startswith("Tool ")]


DOCUMENTS = [
    {"type": "document", "title": "A", "context": "B", "source": {"type": "text", "data": "C"}},
    {"type": "document", "source": {"type": "content", "content": [text("D")]}, "citations": {"enabled": False}},
    {"type": "search_result", "title": "E", "source": "F", "content": [text("G")]},
]
THOUGHTS = [
    {"type": "redacted_thinking", "data": "opaque"},
    {"type": "thinking", "thinking": "", "signature": "from another server"},
    {"type": "thinking", "thinking": "Hm.", "signature": ""},
    {"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}},
]
PASSING = system(text("Now."), clear_at="next_user_message")
PROMPTS = {
    "neighbours are one turn": (
        [user(text("A"), text("B") | CACHED), *HELLO, assistant(text("C")), assistant(text("D")), *HELLO],
        turns(("user", "A\nB\nHello."), ("assistant", "C\nD"), ("user", "Hello.")) + OPENING,
    ),
    "documents are text": ([user(*DOCUMENTS)], turns(("user", "A\nB\nC\nD\nE\nF\nG")) + OPENING),
    "only readable thinking is shown": (
        [*HELLO, assistant(*THOUGHTS, text("Hi.")), *HELLO],
        turns(("user", "Hello."), ("assistant", "<think>Hm.</think>Hi."), ("user", "Hello.")) + OPENING,
    ),
    "results come before the user's text, and say that they failed": (
        [user(text("Well?"), result("a", [text("A"), DOCUMENTS[1]]), result("b", "B", is_error=True))],
        turns(("tool", "A\nD"), ("tool", "Error: B"), ("user", "Well?")) + OPENING,
    ),
    "a result may be empty, or have a status": (
        [user(result("a", None), result("b", "B", status="failed"))],
        turns(("tool", ""), ("tool", "Error: B")) + OPENING,
    ),
    "a system message keeps its place until it is cleared": (
        [*HELLO, PASSING, system(text("Ever.")), assistant(text("Hi.")), *HELLO, PASSING],
        turns(("user", "Hello."), ("system", "Ever."), ("assistant", "Hi."), ("user", "Hello."), ("system", "Now."))
        + OPENING,
    ),
    "the assistant's last message is continued": (
        [*HELLO, assistant(text("I am"))],
        turns(("user", "Hello.")) + f"{OPENING}I am",
    ),
    "unless it is empty": ([*HELLO, assistant()], turns(("user", "Hello.")) + OPENING),
}


@pytest.mark.parametrize("name", PROMPTS)
def test_blocks_become_the_prompt(prompt_for, name):
    messages, prompt = PROMPTS[name]
    assert prompt_for(messages) == prompt


HARMLESS = CACHED | {
    "metadata": {"user_id": "ada"},
    "service_tier": "auto",
    "speed": "fast",
    "inference_geo": "us",
    "diagnostics": {"previous_message_id": None},
    "billing_policy": {"type": "billing_policy", "bill_to": "self"},
    "fallbacks": "default",
    "fallback_credit_token": "token",
    "server_timeout_minutes": 15,
    "resumption": {"type": "disabled"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": {"type": "all"}}]},
}
EMPTY = {"system": [], "tools": [], "tool_choice": {}, "stop_sequences": [], "thinking": None, "container": None}
SAME = {
    "harmless fields": (HARMLESS, {}),
    "empty fields": (EMPTY, {}),
    "system as blocks": ({"system": [text("A") | CACHED, text("B")]}, {"system": "A\nB"}),
    "the older output_format": ({"output_format": FORMAT}, {"output_config": {"format": FORMAT}}),
    "thinking between tools": ({"thinking": {"type": "between_tools"}}, {"thinking": NO_THINKING}),
    "no thinking, at any effort": (
        {"thinking": NO_THINKING, "output_config": {"effort": "max"}},
        {"reasoning_effort": "none"},
    ),
    "thinking, over the template's variable": (
        {"thinking": {"type": "adaptive"}, "chat_template_kwargs": {"enable_thinking": False}},
        {},
    ),
    "a server's tool": ({"tools": [SEARCH, WEATHER]}, {"tools": [WEATHER]}),
    "a toolset": ({"tools": [{"type": "mcp_toolset", "mcp_server_name": "docs"}]}, {}),
    "a tool for code alone": ({"tools": [CLOCK | {"allowed_callers": ["code_execution_20260120"]}]}, {}),
    "examples": (
        {"tools": [CLOCK | {"input_examples": [{}], "type": "custom", "eager_input_streaming": True}]},
        {"tools": [CLOCK | {"description": "Example input: {}"}]},
    ),
}


@pytest.mark.parametrize("name", SAME)
def test_two_ways_to_ask_come_to_one_request(request_for, name):
    first, second = (replace(request_for(HELLO, **fields), group="") for fields in SAME[name])
    assert first == second


def test_the_latest_effort_reaches_the_template(server, client, monkeypatch):
    efforts, prepare = [], server.service.chat.prepare
    monkeypatch.setattr(
        server.service.chat, "prepare", lambda one: efforts.append(one.options.reasoning_effort) or prepare(one)
    )
    for messages in HELLO, [*HELLO, system(output_config={"effort": "low"}), system(text("Go."))]:
        client.beta.messages.count_tokens(model="tiny", messages=messages, output_config={"effort": "xhigh"})
    assert efforts == ["xhigh", "low"]


def test_a_deferred_tool_is_shown_last_once_it_is_found_or_demanded(prompt_for):
    tools = [CLOCK | {"defer_loading": True}, WEATHER]
    found = [user(result("search", [{"type": "tool_reference", "tool_name": "clock"}]))]
    servers_search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert tools_in(prompt_for(HELLO, tools=tools)) == ["weather"]
    assert tools_in(prompt_for(found, tools=tools)) == ["weather", "clock"]
    assert tools_in(prompt_for(HELLO, tools=tools, tool_choice={"type": "tool", "name": "clock"})) == ["clock"]
    assert tools_in(prompt_for(HELLO, tools=[*tools, servers_search])) == ["clock", "weather"]


def test_a_system_message_adds_and_removes_tools(prompt_for):
    by_name = {"tool": {"type": "tool_reference", "name": "weather"}}
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": CLOCK}},
        {"type": "tool_removal", **by_name},
        {"type": "tool_addition", **by_name},
    ]
    prompts = [prompt_for([*HELLO, system(*changes[:count])], tools=[WEATHER]) for count in (1, 2, 3)]
    assert [*map(tools_in, prompts)] == [["weather", "clock"], ["clock"], ["weather", "clock"]]


def test_claude_codes_requests_are_served_and_share_their_prefix(server, client):
    """The shape of version 2.1's. Its first system block differs from one conversation to the next."""

    def ask(mark, *later):
        billing = text(f"x-anthropic-billing-header: cc_version=2.1.358.{mark}; cc_entrypoint=sdk-cli;")
        with client.beta.messages.stream(
            model="tiny",
            max_tokens=32000,
            betas=["claude-code-20250219", "context-management-2025-06-27"],
            system=[billing, text("You help with code.") | CACHED],
            messages=[user(text("A reminder."), text("Is it raining?")), system(text("On Linux.") | CACHED), *later],
            tools=[WEATHER, CLOCK | {"defer_loading": True}],
            metadata={"user_id": f'{{"session_id": "{mark}"}}'},
            thinking={"type": "adaptive", "display": "omitted"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            output_config={"effort": "high"},
            extra_body={"guided_choice": ["No."], "thinking_token_budget": 0},  # only to keep the test short
        ) as stream:
            return stream.get_final_message().usage

    first = ask("7a3")
    second = ask("e6e", assistant(use("weather", city="Zürich")), user(result("weather", "No.") | CACHED))
    assert second.cache_read_input_tokens > first.input_tokens + first.cache_read_input_tokens - 16
