import msgspec
import pytest
from tokenizers.processors import TemplateProcessing

from asyncspec.types.constraint import Constraint
from asyncspec.types.errors import RequestError, StartupError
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
from tests.models import CHAT_TEMPLATE, SPECIAL, byte_level_tokenizer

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
    ("template", "key", "warns"),
    [
        (TAGGED_TEMPLATE, "arguments", False),
        (LLAMA_TEMPLATE, "parameters", False),
        (CHAT_TEMPLATE, "arguments", True),
        (ALTERNATING_TEMPLATE, "arguments", True),
        (TAGGED_TEMPLATE.replace("arguments | tojson", "arguments | tojson | reverse"), "arguments", False),
        (TAGGED_TEMPLATE.replace("arguments | tojson", "arguments | tojson | replace(':', '')"), "arguments", True),
    ],
    ids=["tagged", "llama", "plain", "alternating", "format from the prompt", "unknown format"],
)
def test_every_template_shows_tools_and_history_in_the_format_that_is_guided(tmp_path, template, key, warns):
    chat = open_chat(tmp_path, template)
    prompt = prepare(chat, [*history("Oslo", "Rome"), *HELLO], tools=[WEATHER])
    assert f'"{key}"' in prompt.request.params.structured_outputs.calls.formats[0].head
    assert prompt.text.count("Wind & <rain>.") == 1
    assert bool(chat.warnings) == warns
    for city in "Oslo", "Rome":
        assert f'{{"name": "weather", "{key}": {{"city": "{city}"}}}}' in prompt.text
        assert f"Sunny in {city}." in prompt.text


@pytest.mark.parametrize("template", [TAGGED_TEMPLATE, CHAT_TEMPLATE], ids=["own prompt", "built-in prompt"])
def test_a_model_that_has_a_result_is_told_the_format_of_its_answer(tmp_path, template):
    chat, answer = open_chat(tmp_path, template), Constraint(json={"properties": {"celsius": {}}})
    text = prepare(chat, history("Oslo"), tools=[WEATHER], answer=answer).text
    assert text.count('{"celsius": ') == 1
    assert "plain words" not in text
    assert "celsius" not in prepare(chat, history("Oslo"), tools=[WEATHER], answer=answer, tool_choice="required").text
    assert "celsius" not in prepare(chat, answer=answer).text


def test_the_format_does_not_displace_a_templates_own_rules_for_calls(tmp_path):
    template = "{{ tools }}{% if messages[0].role != 'system' %}Use <|tool_call|>.{% endif %}" + CHAT_TEMPLATE
    text = prepare(open_chat(tmp_path, template), tools=[WEATHER], answer=Constraint(regex="[0-9]{7}")).text
    assert "Use <|tool_call|>." in text
    assert "[0-9]{7}" in text


RULES = [{"role": "system", "content": "Be brief."}, {"role": "developer", "content": "Use French."}]
LATE = [*HELLO, {"role": "assistant", "content": "Hi."}, {"role": "system", "content": "Now shout."}, *HELLO]
FIRST_ONLY = "{% for m in messages %}{% if loop.first or m.role != 'system' %}"
FIRST_ONLY += "[{{ m.role }}]{{ m.content | replace('/quiet', '') }}{% endif %}{% endfor %}"
REFUSING = FIRST_ONLY.replace("{% endif %}", "{% else %}{{ raise_exception('Only first.') }}{% endif %}")


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, FIRST_ONLY, REFUSING, ALTERNATING_TEMPLATE])
@pytest.mark.parametrize("messages", [[*RULES, *HELLO], LATE, [*RULES, *LATE]], ids=["two", "late", "both"])
def test_every_system_message_reaches_the_model(tmp_path, template, messages):
    text = prepare(open_chat(tmp_path, template), messages).text
    for message in messages:
        assert text.count(message["content"]) == messages.count(message)


def test_system_messages_stay_where_they_are_if_the_template_takes_them(tmp_path):
    assert "Hi.<|im_end|>\n<|im_start|>system\nNow shout." in prepare(open_chat(tmp_path), LATE).text
    rewritten = [{"role": "system", "content": "Be brief./quiet"}, *HELLO]
    assert prepare(open_chat(tmp_path, FIRST_ONLY), rewritten).text == "[system]Be brief.[user]Hello."


def test_a_requests_template_variables_win_over_the_servers(tmp_path):
    chat = open_chat(
        tmp_path, "{{ tone }} {{ enable_thinking }}", template_variables={"tone": "dry", "enable_thinking": False}
    )
    assert prepare(chat).text == "dry False"
    assert prepare(chat, chat_template_kwargs={"tone": "warm"}, reasoning_effort="low").text == "warm True"
    with pytest.raises(StartupError, match="cannot set messages"):
        open_chat(tmp_path, template_variables={"messages": []})


def test_the_built_in_prompt_keeps_the_users_own_system_message(tmp_path):
    text = prepare(open_chat(tmp_path), [{"role": "system", "content": "Be brief."}, *HELLO], tools=[CLOCK]).text
    assert text.startswith("<|im_start|>system\nBe brief.")
    assert text.count("<|im_start|>system") == 1


def test_llamas_python_tag_cannot_hide_a_call(tmp_path):
    parser = prepare(open_chat(tmp_path, LLAMA_TEMPLATE, markers=["<|python_tag|>"]), tools=[CLOCK]).parser()
    parser.feed('<|python_tag|>{"name": "clock", "parameters": {}}', final=True)
    assert (parser.content, [call.function.name for call in parser.calls]) == ("", ["clock"])


def begun(text):
    return {"messages": [*HELLO, {"role": "assistant", "content": text}], "continue_final_message": True}


@pytest.mark.parametrize(
    ("template", "options", "reasons"),
    [
        (TAGGED_TEMPLATE, {}, True),
        (TAGGED_TEMPLATE, {"chat_template_kwargs": {"enable_thinking": False}}, False),
        (TAGGED_TEMPLATE, {"reasoning_effort": "none"}, False),
        (CHAT_TEMPLATE + "{{ '<hm>' if enable_thinking }}", {"reasoning_effort": "none"}, False),
        (CHAT_TEMPLATE + "<think>\n", {"reasoning_effort": "none"}, True),
        (CHAT_TEMPLATE + "<think>\n\n</think>\n\n", {}, False),
        (CHAT_TEMPLATE, begun("<think>So"), True),
        (CHAT_TEMPLATE, begun("<think>So.</think>It"), False),
        (CHAT_TEMPLATE, begun("It"), False),
    ],
)
def test_the_guide_waits_only_where_the_model_will_reason(tmp_path, template, options, reasons):
    prompt = prepare(open_chat(tmp_path, template, reasoning_parser="think"), answer=DIGITS, **options)
    assert prompt.request.params.structured_outputs.frame.reasoning == ("begun" if reasons else "none")
    assert prompt.parser().feed("1")[0].kind == ("reasoning" if reasons else "content")


@pytest.mark.parametrize("markers", [[], ["</think>"]])
def test_a_marker_that_is_a_special_token_is_kept_for_the_parser(tmp_path, markers):
    params = prepare(open_chat(tmp_path, markers=markers, reasoning_parser="think")).request.params
    assert params.skip_special_tokens == (not markers)


# The system message overrules the variable, and the model opens its reasoning itself.
BY_COMMAND = CHAT_TEMPLATE + (
    "{% set first = messages[0].content %}"
    "{% if '/no_think' in first or (enable_thinking is false and '/think' not in first) %}<think></think>{% endif %}"
)


@pytest.mark.parametrize("parser", ["think", "auto", "qwen3"])
@pytest.mark.parametrize(("command", "variable", "reasons"), [("/think", False, True), ("/no_think", True, False)])
def test_whether_a_reply_reasons_is_read_from_the_prompt(tmp_path, parser, command, variable, reasons):
    chat, messages = (
        open_chat(tmp_path, BY_COMMAND, reasoning_parser=parser),
        [{"role": "system", "content": command}, *HELLO],
    )
    reply = prepare(chat, messages, chat_template_kwargs={"enable_thinking": variable}).parser()
    reply.feed("<think>Hm.</think>Hi.", final=True)
    assert reply.reasoning == "Hm." * reasons


@pytest.mark.parametrize(
    ("hint", "name", "reply"),
    [
        ("[THINK]", "mistral", "[THINK]Hm.[/THINK]Hi."),
        ("<seed:think>", "seed_oss", "<seed:think>Hm.</seed:think>Hi."),
        ("<|channel>thought", "gemma4", "<|channel>thought\nHm.\n<channel|>Hi."),
        ("<think> <response>", "granite", "<think>Hm.</think><response>Hi.</response>"),
        ("<think:own>", "hy_v3", "<think:own>Hm.</think:own>Hi."),
    ],
)
def test_each_familys_reasoning_is_parsed_when_asked_for_and_suggested_otherwise(tmp_path, hint, name, reply):
    template = f"{{# {hint} #}}{CHAT_TEMPLATE}"
    for asked, parts in (name, ("Hm.", "Hi.")), ("auto", ("Hm.", "Hi.")), (None, ("", reply)):
        chat = open_chat(tmp_path, template, reasoning_parser=asked)
        parser = prepare(chat).parser()
        parser.feed(reply, final=True)
        assert (parser.reasoning, parser.content) == parts
        assert ("--reasoning-parser auto" in chat.summary["Reasoning"]) == (asked is None)


def test_bad_options_for_reasoning_name_their_cause(tmp_path):
    with pytest.raises(StartupError, match=r"one of .*qwen3.*not 'qwen'"):
        open_chat(tmp_path, reasoning_parser="qwen")
    with pytest.raises(RequestError, match="needs --reasoning-parser"):
        prepare(open_chat(tmp_path), thinking_token_budget=10)
    with pytest.raises(RequestError, match="at least 0"):
        prepare(open_chat(tmp_path, reasoning_parser="auto"), thinking_token_budget=-2)


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, ALTERNATING_TEMPLATE])
def test_verbosity_is_asked_for_unless_it_is_medium(tmp_path, template):
    chat, messages = open_chat(tmp_path, template), [{"role": "system", "content": "Be kind."}, *HELLO]
    low, medium, high = (prepare(chat, messages, verbosity=level).text for level in ("low", "medium", "high"))
    assert medium == prepare(chat, messages).text
    assert "Be kind.\n\nKeep your answers short" in low
    assert "Be kind.\n\nGive long and thorough answers" in high


def test_documents_go_to_a_template_that_reads_them_and_are_refused_by_any_other(tmp_path):
    documents = [{"title": "Moon", "text": "It is round."}]
    reading = open_chat(tmp_path, "{% for one in documents or [] %}{{ one.text }}{% endfor %}" + CHAT_TEMPLATE)
    assert prepare(reading, documents=documents).text == "It is round." + prepare(reading).text
    other = open_chat(tmp_path, "You have no documents." + CHAT_TEMPLATE)
    assert prepare(other, documents=[]) == prepare(other)
    with pytest.raises(RequestError, match="does not read documents"):
        prepare(other, documents=documents)


def test_the_tokenizers_special_tokens_are_added_only_on_request(tmp_path):
    tokenizer = byte_level_tokenizer()
    tokenizer.post_processor = TemplateProcessing(f"{SPECIAL[2]} $A", special_tokens=[(SPECIAL[2], 2)])
    chat = open_chat(tmp_path, tokenizer=tokenizer)
    assert prepare(chat, add_special_tokens=True).request.prompt == [2, *prepare(chat).request.prompt]
