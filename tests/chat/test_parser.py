import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncspec.chat.formats import BUILT_IN, LLAMA_JSON, TAGGED
from asyncspec.chat.messages import Message
from asyncspec.chat.parser import ReplyParser
from asyncspec.types.constraint import Constraint, Tool, ToolCalls

NAMES = ["get", "get_all", "météo.{now}"]


def calling(call_format, required=False, **answer):
    return Constraint(calls=ToolCalls([Tool(name, {}) for name in NAMES], call_format, required), **answer)


def parse(chunks, constraint=None, reasoning=False):
    """What a client builds from the deltas, which must also be what the parser holds."""
    parser = ReplyParser(constraint, reasoning=reasoning)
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
        (calling(BUILT_IN), f"Try {GET}", f"Try {GET}", []),
        (calling(BUILT_IN, json=True), '{"name": "get", "age": 3}', '{"name": "get", "age": 3}', []),
        (calling(BUILT_IN), " {", " {", []),
        (calling(BUILT_IN), f"\N{NO-BREAK SPACE}{GET}", f"\N{NO-BREAK SPACE}{GET}", []),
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
        assert parse(chunks, constraint, reasoning=True) == (reasoning, content, [])


AWKWARD = st.lists(st.sampled_from([*'{}"\\ \né🦊', "</tool_call>", "<tool_call>", "</think>", GET])).map("".join)
VALUES = st.recursive(
    AWKWARD | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(AWKWARD, inner), max_leaves=4
)
CALLS = st.lists(
    st.tuples(st.sampled_from(NAMES), st.dictionaries(AWKWARD, VALUES, max_size=2)), min_size=1, max_size=3
)


@given(CALLS, st.sampled_from([TAGGED, LLAMA_JSON, BUILT_IN]), st.sampled_from([None, 2]), st.booleans(), st.data())
def test_any_calls_come_back_whole_from_any_chunks(calls, call_format, indent, reasoning, data):
    objects = [{"name": name, call_format.arguments_key: arguments} for name, arguments in calls]
    written = [
        call_format.opening + json.dumps(call, indent=indent, ensure_ascii=False) + call_format.closing
        for call in objects
    ]
    text = "So.</think>\n" * reasoning + data.draw(st.sampled_from(["", "\n"])).join(written)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    chunks = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]

    thought, content, parsed = parse(chunks, calling(call_format), reasoning)
    assert (thought, content) == ("So." * reasoning, "")
    assert [(name, json.loads(arguments)) for name, arguments in parsed] == calls


def test_text_and_arguments_are_not_held_back():
    assert ReplyParser(calling(TAGGED)).feed("Hello")[-1].text == "Hello"
    assert ReplyParser(calling(BUILT_IN)).feed('{"name": "get", "arguments": {"a')[-1].text == '{"a'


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
    parser = ReplyParser(reasoning=reasoning is not None)
    for character in text:
        parser.feed(character)
    message = parser.appended_to(Message("assistant", begun))
    assert (message.reasoning_content, message.content) == (reasoning, content)
