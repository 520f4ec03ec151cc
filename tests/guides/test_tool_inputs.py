"""The input of a tool that takes text satisfies its grammar, however a format spells strings."""

import json
import re

import numpy as np
import pytest

from asyncspec.chat.formats.known import BY_NAME
from asyncspec.chat.formats.writing import written
from asyncspec.types.constraint import TEXT_PARAMETERS, InputGrammar, Tool, ToolCalls
from asyncspec.types.errors import RequestError
from tests.chat.samples import EDITS, EDITS_REGEX
from tests.guides.test_call_syntaxes import NAMES, parsed
from tests.guides.writer import passes_check
from tests.models import byte_level_tokenizer

pytestmark = pytest.mark.parametrize("writer", [byte_level_tokenizer], ids=["bpe"], indirect=True)
each_syntax = pytest.mark.parametrize("name", ["hermes", *NAMES])
LISTS = r"""
start: "[" [start ("," start)*] "]" | TEXT | NAME "<" NAME
TEXT: /"(\\.|[^"\\])*"/
NAME: /[a-z]+/
%import common (WS, SH_COMMENT)
%ignore WS
%ignore SH_COMMENT
"""
# A grammar, texts that it admits, and texts that it does not.
CASES = {
    "edits": (
        InputGrammar("lark", EDITS),
        ['== edits\nnew a "b".py\n> print("\\n")\t# é🦊 <a/>\n>\ngone c\n== done', "== edits\ngone == done\n== done\n"],
        ["", "== edits\n== done", "== edits\nnew a\nx\n== done", "== edits\\ngone c\\n== done", "== edits\ngone c\n"],
    ),
    "regex": (InputGrammar("regex", r'(?i)^\w+\s"[^a"]?\\$'), ['É\n"\x01\\', 'b "\\'], ['b "A\\', 'b\\n"\\', 'b ""\\']),
    "any text": (InputGrammar("regex", r"[\s\S]+"), ["\n", 'null"}\n', "</"], [""]),
    "negation": (InputGrammar("lark", "start: A\nA: /(?s:.*)/ & ~/(?s:.*)[é\\n](?s:.*)/"), ["", "\\n"], ["a\n", "é"]),
    "recursion": (
        InputGrammar("lark", LISTS),
        ['[ "a\\"\n</" ,\n\t[[], a < b]]', '""'],
        ["[[]", '["a]', "[]]", '["a\\"]', "[\\n]"],
    ),
    "blanks": (
        InputGrammar("lark", 'start: "(" start ")" | "a"\n%import common.WS\n%ignore WS'),
        ["(\n(a )\t)\n"],
        ["(a a)"],
    ),
    "lines in brackets": (
        InputGrammar("lark", 'start: "(" (start | line)* ")"\nline: ":" /.*/ "\\n"'),
        ['(:a"\\n)\n(:\n))'],
        ["(:a)", "((:a\n)"],
    ),
}


def offering(name, grammar, **options):
    tools = [
        Tool("f", TEXT_PARAMETERS, grammar=grammar),
        Tool("g", TEXT_PARAMETERS, grammar=InputGrammar("regex", "g")),
    ]
    return ToolCalls(tools[: options.pop("tools", 2)], BY_NAME[name].formats, required=True, **options)


def call(calls, text):
    return written(calls.formats[0], [("f", {"input": text})])


@each_syntax
@pytest.mark.parametrize("case", CASES)
async def test_valid_inputs_come_back_as_they_were_and_others_are_kept_out(writer, name, case):
    grammar, valid, invalid = CASES[case]
    calls = offering(name, grammar)
    compiled = await writer.compile(calls=calls)
    for text in valid:
        made = [("f", {"input": text}), ("g", {"input": "g"})]
        assert writer.accepts(compiled, written(calls.formats[0], made)), text
        assert parsed(calls, written(calls.formats[0], made)) == made
    for text in invalid:
        assert not writer.accepts(compiled, call(calls, text)), text
        assert not passes_check(compiled, call(calls, text)), text


@each_syntax
async def test_random_inputs_finish_within_their_budget_and_are_valid_whatever_is_guessed(writer, name):
    calls = offering(name, CASES["edits"][0], tools=1, parallel=False)
    compiled = await writer.compile(calls=calls, finish_within_budget=True)
    budget = len(call(calls, "").encode()) + 50
    reply = writer.write(compiled, budget=budget)
    [(_, arguments)] = parsed(calls, reply.text)
    assert reply.ended and re.fullmatch(EDITS_REGEX, arguments["input"])
    assert reply == writer.write(compiled, budget=budget, junk=np.random.default_rng(0))


@each_syntax
async def test_open_text_that_one_character_ends_finishes_within_its_budget(writer, name):
    calls = offering(name, InputGrammar("lark", 'start: "n" /./* ";"'), tools=1, parallel=False)
    compiled = await writer.compile(calls=calls, finish_within_budget=True)
    reply = writer.write(compiled, budget=len(call(calls, "").encode()) + 20, bias={writer.token("a"): 100})
    [(_, arguments)] = parsed(calls, reply.text)
    assert reply.ended and re.fullmatch("n.*a;", arguments["input"])


async def test_the_search_for_an_ending_does_not_hang_in_an_ambiguous_grammar(writer):
    """A run of letters can be split in every way, so the cost of reading one grows with its cube."""
    calls = offering("hermes", InputGrammar("lark", 'start: /a[^0\\n]*/ start "\\\\/" | ""'), tools=1, parallel=False)
    compiled = await writer.compile(calls=calls, finish_within_budget=True)
    assert writer.write(compiled, budget=100, bias={writer.token("a"): 100}).ended


async def test_open_text_may_escape_what_is_not_ascii_but_not_to_slip_past_a_negation(writer):
    for case, is_valid in ("any text", True), ("negation", False):
        calls = offering("hermes", CASES[case][0])
        text = call(calls, "é🦊").replace('"é🦊"', json.dumps("é🦊"))
        assert writer.accepts(await writer.compile(calls=calls), text) == is_valid


@pytest.mark.parametrize(("case", "start"), [("any text", "a"), ("lines in brackets", "(:a")])
@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4"])
async def test_a_raw_input_cannot_hold_the_tag_that_ends_it(writer, name, case, start):
    calls = offering(name, CASES[case][0])
    compiled, tag = await writer.compile(calls=calls), calls.formats[0].raw_ending
    before = call(calls, "HERE").partition("HERE")[0] + start
    assert writer.follow(compiled, before, tag.strip()[:-1], " and")
    assert not writer.follow(compiled, before, tag, " and")
    assert not writer.follow(compiled, before, tag.strip(), " and")


@pytest.mark.parametrize(
    ("name", "syntax", "definition", "cause"),
    [
        ("hermes", "lark", "start: missing", "The grammar cannot be compiled"),
        ("hermes", "regex", "(?=a)a", "The regex cannot be compiled"),
        ("hermes", "lark", 'start: %json {"type": "object"}', "%json is not supported"),
        ("hermes", "lark", 'start: A\nA: %regex {"substring_chars": "a\\nb"}', "within a JSON string"),
        ("glm47", "regex", "a</arg_value>b", "needs </arg_value>"),
        ("glm47", "lark", 'start: "(" start ")" | "<" start | "/arg_value>"', "could spell </arg_value>"),
    ],
)
async def test_what_cannot_be_enforced_is_refused_by_name(writer, name, syntax, definition, cause):
    with pytest.raises(RequestError, match=f"Tool f: .*{cause}"):
        await writer.compile(calls=offering(name, InputGrammar(syntax, definition)))
