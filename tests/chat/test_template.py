import json

import pytest
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from asyncspec.chat.prompt import Chat
from asyncspec.models.files import ModelFiles
from asyncspec.types.errors import RequestError, StartupError
from tests.chat.samples import (
    ALTERNATING_TEMPLATE,
    HELLO,
    LLAMA_TEMPLATE,
    TAGGED_TEMPLATE,
    WEATHER,
    history,
    open_chat,
    prepare,
)
from tests.models import CHAT_TEMPLATE, smollm

TALK = [*HELLO, {"role": "assistant", "content": " é🦊語 "}, {"role": "user", "content": "{{ 1 + 1 }}\n"}]
EVERY_TEMPLATE = [CHAT_TEMPLATE, TAGGED_TEMPLATE, LLAMA_TEMPLATE, ALTERNATING_TEMPLATE]


def oracle(folder, messages, **options):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
    return tokenizer.apply_chat_template(messages, return_dict=False, **options)


@pytest.mark.slow
def test_a_real_models_prompt_equals_transformers():
    expected = AutoTokenizer.from_pretrained(smollm()).apply_chat_template(TALK, add_generation_prompt=True)
    assert prepare(Chat(ModelFiles(smollm())), TALK).request.prompt == expected["input_ids"]


@pytest.mark.parametrize("template", EVERY_TEMPLATE, ids=["plain", "tagged", "llama", "alternating"])
def test_prompts_equal_transformers(tmp_path, template):
    chat = open_chat(tmp_path, template)
    assert prepare(chat, TALK).request.prompt == oracle(tmp_path, TALK)
    for options in {"add_generation_prompt": False}, {"continue_final_message": True}:
        assert prepare(chat, TALK[:2], **options).request.prompt == oracle(tmp_path, TALK[:2], **options)


@pytest.mark.parametrize("template", [TAGGED_TEMPLATE, LLAMA_TEMPLATE], ids=["tagged", "llama"])
def test_tools_and_their_history_equal_transformers(tmp_path, template):
    prompt = prepare(open_chat(tmp_path, template), history("Zürich"), tools=[WEATHER])
    assert prompt.request.prompt == oracle(tmp_path, history("Zürich", encode=dict), tools=[WEATHER])


def test_variables_reach_the_template_but_cannot_replace_the_messages(tmp_path):
    chat = open_chat(tmp_path, TAGGED_TEMPLATE)
    prompt = prepare(chat, chat_template_kwargs={"enable_thinking": False})
    assert prompt.request.prompt == oracle(tmp_path, HELLO, enable_thinking=False) != oracle(tmp_path, HELLO)
    with pytest.raises(RequestError, match="cannot set messages"):
        prepare(chat, chat_template_kwargs={"messages": []})


def test_template_files_outrank_the_config_and_tools_select_their_own(tmp_path):
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(TAGGED_TEMPLATE)
    (tmp_path / "chat_template.jinja").write_text(LLAMA_TEMPLATE)
    chat = open_chat(tmp_path)
    assert prepare(chat).request.prompt == oracle(tmp_path, HELLO)
    assert prepare(chat, tools=[WEATHER]).request.prompt == oracle(tmp_path, HELLO, tools=[WEATHER])


@pytest.mark.parametrize("own", [None, CHAT_TEMPLATE], ids=["alone", "outranked"])
def test_the_processors_template_serves_if_the_tokenizer_has_none(tmp_path, own):
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": LLAMA_TEMPLATE}))
    chat = open_chat(tmp_path, own)
    assert prepare(chat).request.prompt == oracle(tmp_path, HELLO, chat_template=own or LLAMA_TEMPLATE)


def test_an_override_is_text_a_file_or_a_name(tmp_path):
    named = [{"name": "default", "template": CHAT_TEMPLATE}, {"name": "other", "template": LLAMA_TEMPLATE}]
    from_windows = tmp_path / "my template.txt"
    from_windows.write_text(LLAMA_TEMPLATE, encoding="utf-8-sig", newline="\r\n")
    for override in LLAMA_TEMPLATE, str(from_windows), "other":
        chat = open_chat(tmp_path, named, chat_template=override)
        assert prepare(chat).request.prompt == oracle(tmp_path, HELLO, chat_template="other")


@pytest.mark.parametrize(("override", "cause"), [("missing.jinja", "cannot be read"), ("a\n{% if %}", "line 2")])
def test_a_bad_override_is_refused_at_start(tmp_path, override, cause):
    with pytest.raises(StartupError, match=cause):
        open_chat(tmp_path, chat_template=override)


def test_a_model_without_a_template_says_how_to_give_one(tmp_path):
    with pytest.raises(RequestError, match="--chat-template"):
        prepare(open_chat(tmp_path, None))


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (ALTERNATING_TEMPLATE, "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ 1 + messages }}", "unsupported operand"),
    ],
)
def test_a_template_that_fails_refuses_the_request(tmp_path, template, cause):
    with pytest.raises(RequestError, match=cause):
        prepare(open_chat(tmp_path, template), HELLO * 2)
