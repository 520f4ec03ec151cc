import msgspec
import pytest

from asyncspec.types.constraint import CallFormat, Constraint
from asyncspec.types.errors import RequestError
from tests.chat.samples import (
    ALTERNATING_TEMPLATE,
    CLOCK,
    HELLO,
    LLAMA_TEMPLATE,
    TAGGED_TEMPLATE,
    WEATHER,
    history,
    open_chat,
    prepare,
)
from tests.models import CHAT_TEMPLATE

NAMED = {"type": "function", "function": {"name": "clock"}}
DIGITS = Constraint(regex="[0-9]+")


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return open_chat(tmp_path_factory.mktemp("tagged"), TAGGED_TEMPLATE)


def test_ordinary_variations_give_the_same_prompt(chat):
    clean = [{"role": "system", "content": "Be\nbrief."}, *history("Oslo")]
    varied = [
        {"role": "developer", "content": [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief."}]},
        {"role": "user", "content": "Hello.", "name": None, "tool_calls": [], "cache_control": {}},
        {"role": "assistant", "refusal": None, "tool_calls": history("Oslo", encode=dict)[1]["tool_calls"]},
        clean[-1],
    ]
    assert prepare(chat, varied, tools=[], tool_choice="auto") == prepare(chat, clean)


def test_arguments_that_were_cut_still_go_back_as_history(chat):
    assert "Osl" in prepare(chat, history("Oslo", encode=lambda _: '{"city": "Osl')[:2]).text


def test_a_part_that_is_not_text_is_refused_by_name(chat):
    with pytest.raises(msgspec.ValidationError, match="image_url"):
        prepare(chat, [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}])


@pytest.mark.parametrize(
    ("options", "names", "required", "parallel"),
    [
        ({}, ["weather", "clock"], False, True),
        ({"tool_choice": "required", "parallel_tool_calls": False}, ["weather", "clock"], True, False),
        ({"tool_choice": NAMED}, ["clock"], True, False),
        ({"tool_choice": {"type": "allowed_tools", "allowed_tools": {"tools": [NAMED]}}}, ["clock"], False, True),
    ],
)
def test_the_choice_decides_which_calls_the_guide_allows(chat, options, names, required, parallel):
    calls = prepare(chat, tools=[WEATHER, CLOCK], **options).request.params.structured_outputs.calls
    assert ([tool.name for tool in calls.tools], calls.required, calls.parallel) == (names, required, parallel)


def test_tool_choice_none_is_a_request_without_tools(chat):
    assert prepare(chat, tools=[WEATHER], tool_choice="none") == prepare(chat)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"messages": []}, "at least one message"),
        ({"tool_choice": "required"}, "no tool to call"),
        ({"tools": [WEATHER], "tool_choice": NAMED}, "'clock', which is not among"),
        ({"tools": [CLOCK, {"function": {"name": "clock", "description": "Other."}}]}, "Two different tools"),
        ({"tools": [{"function": {"name": 'a "b'}}]}, "name takes"),
        ({"tools": [{"function": {"name": "f", "parameters": {"type": "array"}}}]}, "type object"),
        ({"tools": [CLOCK] * 129}, "up to 128"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "not both"),
    ],
)
def test_a_request_that_contradicts_itself_is_refused(chat, options, cause):
    with pytest.raises(RequestError, match=cause):
        prepare(chat, **options)


@pytest.mark.parametrize(
    ("template", "call_format"),
    [
        (TAGGED_TEMPLATE, CallFormat("<tool_call>", "</tool_call>", "arguments")),
        (LLAMA_TEMPLATE, CallFormat("", "", "parameters")),
        (CHAT_TEMPLATE, CallFormat("", "", "arguments")),
        (ALTERNATING_TEMPLATE, CallFormat("", "", "arguments")),
        (TAGGED_TEMPLATE.replace('{"name": ', "<function="), CallFormat("", "", "arguments")),
    ],
    ids=["tagged", "llama", "plain", "alternating", "unknown format"],
)
def test_every_template_shows_tools_and_history_in_the_format_that_is_guided(tmp_path, template, call_format):
    prompt = prepare(open_chat(tmp_path, template), [*history("Oslo", "Rome"), *HELLO], tools=[WEATHER])
    assert prompt.request.params.structured_outputs.calls.call_format == call_format
    assert "Wind & <rain>." in prompt.text
    for city in "Oslo", "Rome":
        assert f'{{"name": "weather", "{call_format.arguments_key}": {{"city": "{city}"}}}}' in prompt.text
        assert f"Sunny in {city}." in prompt.text


def test_the_built_in_prompt_keeps_the_users_own_system_message(tmp_path):
    text = prepare(open_chat(tmp_path), [{"role": "system", "content": "Be brief."}, *HELLO], tools=[CLOCK]).text
    assert text.startswith("<|im_start|>system\nBe brief.")
    assert text.count("<|im_start|>system") == 1


def test_llamas_python_tag_cannot_hide_a_call(tmp_path):
    params = prepare(open_chat(tmp_path, LLAMA_TEMPLATE, markers=["<|python_tag|>"]), tools=[CLOCK]).request.params
    assert list(params.logit_bias.values()) == [-100]


def begun(text):
    return {"messages": [*HELLO, {"role": "assistant", "content": text}], "continue_final_message": True}


@pytest.mark.parametrize(
    ("template", "options", "reasons"),
    [
        (TAGGED_TEMPLATE, {}, True),
        (TAGGED_TEMPLATE, {"chat_template_kwargs": {"enable_thinking": False}}, False),
        (TAGGED_TEMPLATE, {"reasoning_effort": "none"}, False),
        (CHAT_TEMPLATE + "<think>\n", {"reasoning_effort": "none"}, True),
        (CHAT_TEMPLATE + "<think>\n\n</think>\n\n", {}, False),
        (CHAT_TEMPLATE, begun("<think>So"), True),
        (CHAT_TEMPLATE, begun("<think>So.</think>It"), False),
        (CHAT_TEMPLATE, begun("It"), False),
    ],
)
def test_the_guide_waits_only_where_the_model_will_reason(tmp_path, template, options, reasons):
    prompt = prepare(open_chat(tmp_path, template, parse_reasoning=True), answer=DIGITS, **options)
    assert prompt.request.params.structured_outputs.after == ("</think>" if reasons else None)
    assert prompt.parser().feed("1")[0].kind == ("reasoning" if reasons else "content")


@pytest.mark.parametrize("markers", [[], ["</think>"]])
def test_a_marker_that_is_a_special_token_is_kept_for_the_parser(tmp_path, markers):
    params = prepare(open_chat(tmp_path, markers=markers, parse_reasoning=True)).request.params
    assert params.skip_special_tokens == (not markers)
