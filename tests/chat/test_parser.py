import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from asyncspec.chat.formats.known import BUILT_IN, BY_NAME, KNOWN
from asyncspec.chat.formats.reasoning import THINK, markers_named
from asyncspec.chat.formats.writing import written
from asyncspec.chat.messages import Message
from asyncspec.chat.parser import ReplyParser
from asyncspec.types.constraint import Constraint, Tool, ToolCalls
from asyncspec.types.format import Framing

TAGGED = BY_NAME["hermes"].formats[0]
BEGUN = Framing(THINK, "begun")
NAMES = ["get", "get_all", "météo.{now}"]
PARAMETERS = {"properties": {"text": {"type": "string"}, "value": {"type": ["array", "object"]}}}


def calling(call_format, required=False, **answer):
    return Constraint(calls=ToolCalls([Tool(name, PARAMETERS) for name in NAMES], [call_format], required), **answer)


def parse(chunks, constraint=None, framing=None):
    """What a client builds from the deltas, which must also be what the parser holds."""
    parser = ReplyParser(constraint, framing)
    texts, calls = {"reasoning": "", "content": ""}, []
    for delta in [*(delta for chunk in chunks for delta in parser.feed(chunk)), *parser.feed("", final=True)]:
        assert delta.text
        if delta.kind == "call":
            assert delta.index == len(calls)
            calls.append([delta.text, ""])
        elif delta.kind == "arguments":
            calls[delta.index][1] += delta.text
        else:
            texts[delta.kind] += delta.text
    assert texts == {"reasoning": parser.reasoning, "content": parser.content}
    assert calls == [[call.function.name, call.function.arguments] for call in parser.calls]
    assert len({call.id for call in parser.calls}) == len(calls)
    return texts["reasoning"], texts["content"], calls


def chunkings(text):
    return [list(text), *([text[:cut], text[cut:]] for cut in range(len(text)))]


GET = '{"name": "get", "arguments": {}}'
TAGGED_GET = f"<tool_call>\n{GET}\n</tool_call>"


@pytest.mark.parametrize(
    ("constraint", "text", "content", "calls"),
    [
        (None, f" {TAGGED_GET}</think> ", f" {TAGGED_GET}</think> ", []),
        (calling(TAGGED), f"a < b.\n{TAGGED_GET}\n{TAGGED_GET}", "a < b.", [["get", "{}"]] * 2),
        (calling(TAGGED), "so \n<tool_ca", "so \n<tool_ca", []),
        (calling(TAGGED), 'So. <tool_call>{"name": "ge', "So.", []),
        (calling(TAGGED), '<tool_call>{"name": "get", "arguments": {"a": "b', "", [["get", '{"a": "b']]),
        (calling(TAGGED, required=True), "<tool_c", "", []),
        (calling(TAGGED, json=True), json.dumps([TAGGED_GET]), json.dumps([TAGGED_GET]), []),
        (calling(TAGGED, json=True), f"\n{TAGGED_GET}", "", [["get", "{}"]]),
        (calling(BUILT_IN), f"Try {GET}", "Try", [["get", "{}"]]),
        (calling(BUILT_IN), 'Try {"name": "got", "arguments": {}}', 'Try {"name": "got", "arguments": {}}', []),
        (calling(BUILT_IN, json=True), '{"name": "get", "age": 3}', '{"name": "get", "age": 3}', []),
        (calling(BUILT_IN), " {", " {", []),
        (calling(BUILT_IN), f"\N{NO-BREAK SPACE}{GET}", "\N{NO-BREAK SPACE}", [["get", "{}"]]),
    ],
)
def test_content_and_calls_are_the_same_wherever_the_text_is_cut(constraint, text, content, calls):
    for chunks in chunkings(text):
        assert parse(chunks, constraint) == ("", content, calls)


@pytest.mark.parametrize(
    ("constraint", "text", "reasoning", "content"),
    [
        (None, "<think>\nSo < 2.\n</think>\n\nYes. </think>", "So < 2.", "Yes. </think>"),
        (None, "The template opened it.</think>Yes.", "The template opened it.", "Yes."),
        (None, "<think>\n\n</think>\n\n", "", ""),
        (None, "<think>Cut at </thi", "Cut at </thi", ""),
        (None, "<thin", "<thin", ""),
        (Constraint(regex=" a"), "So.</think> a", "So.", " a"),
        (calling(TAGGED), f"{TAGGED_GET}?</think>No.", f"{TAGGED_GET}?", "No."),
    ],
)
def test_reasoning_is_the_same_wherever_the_text_is_cut(constraint, text, reasoning, content):
    for chunks in chunkings(text):
        assert parse(chunks, constraint, BEGUN) == (reasoning, content, [])


HARMONY = Framing(markers_named("openai_gptoss", None), "optional")
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
ON_CHANNELS = Constraint(calls=ToolCalls([Tool("get", {})], BY_NAME["openai"].formats))


@pytest.mark.parametrize(
    ("constraint", "framing", "text", "parts"),
    [
        (None, Framing(THINK, "optional"), "\n<think>Hm.</think>Yes.", ("Hm.", "Yes.", [])),
        (None, Framing(THINK, "optional"), " No <think>.</think>", ("", " No <think>.</think>", [])),
        (None, Framing(THINK, "optional"), "<thin", ("", "<thin", [])),
        (None, HARMONY, f"{ANALYSIS}<|channel|>final<|message|>a <| b", ("Hm.", "a <| b", [])),
        (None, HARMONY, f"{ANALYSIS * 2}<|channel|>final <|constrain|>json<|message|>{{}}", ("Hm.Hm.", "{}", [])),
        (None, HARMONY, "<|channel|>final<|message|>Yes.", ("", "Yes.", [])),
        (Constraint(regex=".*"), HARMONY, f"{ANALYSIS}<|channel|>final<|message|> <|end|>", ("Hm.", " <|end|>", [])),
        (
            ON_CHANNELS,
            HARMONY,
            f"{ANALYSIS}<|channel|>commentary<|message|>On it.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.get <|constrain|>json<|message|>{"a": 1}',
            ("Hm.", "On it.", [["get", '{"a": 1}']]),
        ),
        (
            replace(ON_CHANNELS, json=True),
            HARMONY,
            f"{ANALYSIS} to=functions.get<|channel|>commentary json<|message|>{{}}",
            ("Hm.", "", [["get", "{}"]]),
        ),
    ],
)
def test_a_familys_own_markers_divide_the_reply(constraint, framing, text, parts):
    for chunks in chunkings(text):
        assert parse(chunks, constraint, framing) == parts


AWKWARD = st.lists(st.sampled_from([*"{}[<)\"'\\ \né🦊1", "</tool_call>", "<tool_call>", "</think>", GET])).map("".join)
VALUES = st.recursive(
    AWKWARD | st.integers() | st.booleans() | st.none(),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["a", "b c", "é"]), inner),
    max_leaves=4,
)
ARGUMENTS = st.fixed_dictionaries({}, optional={"text": AWKWARD, "value": st.lists(VALUES), "free": st.floats(0, 9)})
CALLS = st.lists(st.tuples(st.sampled_from(NAMES), ARGUMENTS), min_size=1, max_size=3)
FORMATS = [BUILT_IN, *(form for known in KNOWN for form in known.formats)]


@given(CALLS, st.sampled_from(FORMATS), st.booleans(), st.data())
def test_any_calls_come_back_whole_from_any_chunks(calls, call_format, reasoning, data):
    calls = calls[:1] if call_format.separator is None else calls
    text = "So.</think>\n" * reasoning + written(call_format, calls)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    chunks = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]

    thought, content, parsed = parse(chunks, calling(call_format), BEGUN if reasoning else None)
    assert (thought, content) == ("So." * reasoning, "")
    assert [(name, json.loads(arguments)) for name, arguments in parsed] == calls


def test_text_and_arguments_are_not_held_back():
    assert ReplyParser(calling(TAGGED)).feed("Hello")[-1].text == "Hello"
    assert ReplyParser(calling(BUILT_IN)).feed('{"name": "get", "arguments": {"a')[-1].text == '{"a'
    tags = ReplyParser(calling(BY_NAME["qwen3_coder"].formats[0]))
    assert tags.feed('<tool_call><function=get><parameter=text>\nSay "h')[-1].text == '{"text": "Say \\"h'


@pytest.mark.parametrize(
    ("begun", "text", "reasoning", "content"),
    [
        ("<think>Let me", " see.</think>Blue.", "Let me see.", "Blue."),
        ("<think>\nLet me", "\n</think>\n\nBlue.", "Let me", "Blue."),
        ("<think>", "\nHm.</think>Blue.", "Hm.", "Blue."),
        ("It is", " blue.", None, "It is blue."),
    ],
)
def test_a_reply_joins_the_message_that_it_continues(begun, text, reasoning, content):
    parser = ReplyParser(None, None if reasoning is None else BEGUN)
    for character in text:
        parser.feed(character)
    message = parser.appended_to(Message("assistant", begun))
    assert (message.reasoning_content, message.content) == (reasoning, content)
