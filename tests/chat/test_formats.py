"""Which format a model gets, and that its own template's calls survive in it."""

import json
import re

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from asyncspec.chat.formats.known import BY_NAME
from asyncspec.guides.compiler.cache import GuideCompiler
from loadtest.templates import SAMPLES, round_trip
from tests.chat.samples import HELLO, TAGGED_TEMPLATE, WEATHER, history, open_chat, prepare
from tests.chat.syntaxes import CHANNELS, SYNTAXES
from tests.models import CHAT_TEMPLATE

TEMPLATES = SYNTAXES | {"channels": CHANNELS}


@pytest.mark.parametrize("special", [False, True], ids=["markers as text", "markers as special tokens"])
@pytest.mark.parametrize("name", TEMPLATES)
async def test_a_templates_own_calls_survive_the_round_trip(tmp_path, name, special):
    markers = re.findall(r"</?[a-z|]+>|\[[A-Z]+\]", TEMPLATES[name]) if special else []
    chat = open_chat(tmp_path, TEMPLATES[name], markers=markers)
    assert chat.summary["Tools"].endswith(", from the template")
    assert not chat.warnings
    compiler = GuideCompiler(chat.tokenizer, "auto")
    try:
        for calls in SAMPLES.values():
            await round_trip(chat, compiler, calls)
    finally:
        compiler.close()


@pytest.mark.parametrize("name", sorted(SYNTAXES.keys() - {"short ids", "arguments as text"}))
def test_the_prompt_is_what_transformers_renders(tmp_path, name):
    messages = [{"role": "system", "content": "Be brief."}, *history("Oslo", "Rome", encode=dict)]
    [expected], _ = render_jinja_template(
        [messages], tools=[WEATHER], chat_template=SYNTAXES[name], add_generation_prompt=True
    )
    assert prepare(open_chat(tmp_path, SYNTAXES[name]), messages, tools=[WEATHER]).text == expected


def calls_in(chat, reply):
    parser = prepare(chat, tools=[WEATHER]).parser()
    parser.feed(reply, final=True)
    return [json.loads(call.function.arguments) for call in parser.calls]


OSLO = '{"name": "weather", "arguments": {"city": "Oslo"}}'
IN_TAGS = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
IN_SYSTEM_MESSAGE = "{% for m in messages %}{{ m.content }}{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}"


@pytest.mark.parametrize(
    ("template", "name", "reply"),
    [
        ("{{ xml_tools | default('') }} Use <tool_call>." + CHAT_TEMPLATE, "hermes", f"<tool_call>{OSLO}</tool_call>"),
        ("{{ tools }} Use <|tool_call|>." + CHAT_TEMPLATE, "granite", f"<|tool_call|>[{OSLO}]"),
        (IN_SYSTEM_MESSAGE + "{% endfor %}", "phi4_mini_json", f"functools[{OSLO}]"),
    ],
)
def test_a_template_that_shows_no_calls_is_known_by_its_prompt(tmp_path, template, name, reply):
    chat = open_chat(tmp_path, template)
    assert chat.summary["Tools"] == f"{name}, from the template's prompt"
    assert calls_in(chat, f"Let me see. {reply}") == [{"city": "Oslo"}]
    text = prepare(chat, history("Oslo"), tools=[WEATHER]).text
    assert all(part in text for part in ("Wind & <rain>.", OSLO, "Sunny in Oslo."))
    assert "To call a function" not in text


def test_a_response_template_gives_the_format_where_the_chat_template_does_not(tmp_path):
    fields = {
        "thinking": {"open": "<hm>", "close": "</hm>"},
        "tool_calls": {
            "open": "<run>",
            "close": "</run>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {},
    }
    settings = {"response_template": {"start_anchor": "assistant\n", "fields": fields}}
    chat = open_chat(tmp_path, "{{ tools }}" + CHAT_TEMPLATE, settings=settings, reasoning_parser="auto")
    assert chat.summary == {
        "Tools": "JSON after <run>, from the response template",
        "Reasoning": "between <hm> and </hm>",
    }
    assert calls_in(chat, f"<hm>Or <run>?</hm><run>{OSLO}</run>") == [{"city": "Oslo"}]


@pytest.mark.parametrize("broken", ["text", {"fields": 1}, {"fields": {"tool_calls": {"open": []}}}])
def test_a_broken_response_template_is_passed_over(tmp_path, broken):
    assert open_chat(tmp_path, settings={"response_template": broken}).summary == {"Tools": "built-in JSON"}


def test_a_named_format_overrides_the_templates_and_the_model_is_told(tmp_path):
    chat = open_chat(tmp_path, TAGGED_TEMPLATE, tool_call_parser="qwen3_xml")
    assert chat.summary["Tools"] == "qwen3_xml, from --tool-call-parser"
    assert calls_in(chat, IN_TAGS) == [{"city": "Oslo"}]
    text = prepare(chat, history("Oslo"), tools=[WEATHER]).text
    assert IN_TAGS in text
    assert "<function=<function name>>" in text


@pytest.mark.parametrize("name", ["hermes", "no_such_parser"])
def test_a_name_that_the_template_agrees_with_or_that_is_unknown_changes_no_prompt(tmp_path, name):
    chat = open_chat(tmp_path, TAGGED_TEMPLATE, tool_call_parser=name)
    assert bool(chat.warnings) == (name not in BY_NAME)
    plain = open_chat(tmp_path, TAGGED_TEMPLATE)
    assert prepare(chat, history("Oslo"), tools=[WEATHER]) == prepare(plain, history("Oslo"), tools=[WEATHER])


def test_a_template_that_knows_no_tools_gets_the_built_in_prompt_and_a_warning(tmp_path):
    for name in None, "hermes":
        chat = open_chat(tmp_path, tool_call_parser=name)
        assert "built-in prompt" in chat.warnings[0]
        assert calls_in(chat, OSLO) == [{"city": "Oslo"}]
        assert "<tool_call>" not in prepare(chat, tools=[WEATHER]).text
    assert calls_in(chat, f"<tool_call>{OSLO}</tool_call>" * 2) == [{"city": "Oslo"}] * 2


def test_channels_are_parsed_unasked_and_each_call_goes_back_with_its_result(tmp_path):
    chat = open_chat(tmp_path, CHANNELS)
    parser = prepare(chat).parser()
    parser.feed("<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Hi.", final=True)
    assert (parser.reasoning, parser.content) == ("Hm.", "Hi.")
    assert "Reasoning" in open_chat(tmp_path, CHANNELS, reasoning_parser="none").summary

    _, calling, *results = history("Oslo", "Rome")
    text = prepare(chat, [*HELLO, calling | {"content": "On it.", "reasoning": "Hm."}, *results], tools=[WEATHER]).text
    places = [text.index(part) for part in ("Hm.", "On it.", '"Oslo"}', "Sunny in Oslo", '"Rome"}', "Sunny in Rome")]
    assert places == sorted(places)


STRICT = SYNTAXES["tags"].replace(
    "<|im_start|>{{ m.role }}",
    "{% if m.role == 'tool' and not (loop.index0 and m.tool_call_id) %}{{ raise_exception('Whose?') }}{% endif %}"
    "{% if m.role == 'user' and loop.index0 and loop.previtem.role == 'tool' %}{{ raise_exception('Turns.') }}"
    "{% endif %}<|im_start|>{{ m.role }}",
)


@pytest.mark.parametrize(
    ("messages", "shown"),
    [
        (history("Oslo", encode=lambda _: '{"city": "Os'), '{"city": "Os'),
        ([*history("Oslo"), {"role": "user", "content": "Stop."}], "<p=city>\nOslo"),
        (history("Oslo")[2:], "Result: "),
        (json.loads(json.dumps(history("Oslo")).replace('id": "Oslo"', 'id": null')), "tool:Sunny"),
    ],
    ids=["cut arguments", "interrupted", "trimmed call", "no ids"],
)
def test_a_history_that_a_strict_template_would_refuse_still_reaches_the_model(tmp_path, messages, shown):
    text = prepare(open_chat(tmp_path, STRICT), messages, tools=[WEATHER]).text
    assert shown in text
    assert "Sunny in Oslo." in text


def test_text_before_a_call_is_not_shown_as_the_answer_to_its_result(tmp_path):
    late = SYNTAXES["own quotes"].replace(":{{ m.content }}", ":{{ m.reasoning }}{{ m.content if not m.tool_calls }}")
    late += "{% for m in messages if m.tool_calls %}{{ m.content }}{% endfor %}"
    question, calling, result = history("Oslo")
    text = prepare(open_chat(tmp_path, late), [question, calling | {"content": "On it."}, result], tools=[WEATHER]).text
    assert text.index("On it.") < text.index("Sunny")


def test_plain_markers_stay_in_an_answer_unless_a_parser_is_asked_for(tmp_path):
    parser = prepare(open_chat(tmp_path, TAGGED_TEMPLATE + "{# <response> #}"), tools=[WEATHER]).parser()
    parser.feed("Use <response> here.", final=True)
    assert parser.content == "Use <response> here."
