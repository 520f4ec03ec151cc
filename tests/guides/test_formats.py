import json
import re

import pytest

from asyncspec.guides.compiler.cache import GuideCompiler
from asyncspec.types.constraint import Constraint
from asyncspec.types.errors import GuideError, RequestError
from tests.guides.marks import slow_with_sentencepiece
from tests.guides.writer import passes_check
from tests.models import EOS_IDS, RECORD

both_backends = pytest.mark.parametrize("backend", ["llguidance", "outlines"])

ONE_INTEGER = {
    "title": "A",
    "type": "object",
    "required": ["a"],
    "properties": {"a": {"title": "A", "type": "integer"}},
}
TREE = {"type": "object", "properties": {"child": {"$ref": "#"}}, "additionalProperties": False}


@both_backends
async def test_a_reply_is_a_whole_object(writer, backend):
    compiled = await writer.compile(json=ONE_INTEGER, backend=backend)
    assert (compiled.report.backend, compiled.report.notes) == (backend, [])
    for seed in range(10):
        assert type(json.loads(writer.write(compiled, seed=seed, budget=1000).text)["a"]) is int


@both_backends
async def test_a_model_that_loves_newlines_still_ends(writer, backend):
    compiled = await writer.compile(json=ONE_INTEGER, backend=backend)
    reply = writer.write(compiled, bias={writer.token("\n"): 100}, budget=1000)
    assert reply.ended
    assert "\n" in reply.text


@pytest.mark.parametrize("layout", [{}, {"indent": 2}, {"indent": "\t"}, {"separators": (",", ":")}])
async def test_the_usual_layouts_are_all_allowed(writer, layout):
    assert writer.accepts(await writer.compile(json_object=True), json.dumps(RECORD | {"é": "🦊"}, **layout))


@both_backends
async def test_whitespace_pattern_sets_the_layout(writer, backend):
    compact = await writer.compile(json=ONE_INTEGER, whitespace_pattern="", backend=backend)
    assert writer.accepts(compact, '{"a":1}')
    assert not writer.accepts(compact, '{"a": 1}')
    loose = await writer.compile(json=ONE_INTEGER, whitespace_pattern=r"\s{0,2}", backend=backend)
    assert writer.accepts(loose, '{"a":\t 1}')
    assert not writer.accepts(loose, '{"a":   1}')


async def test_only_sentencepiece_may_start_json_with_a_space(writer):
    starts_with_space = writer.tokenizer.decode(writer.tokenizer.encode("a")) == " a"
    assert writer.accepts(await writer.compile(json=ONE_INTEGER), ' {"a": 1}') == starts_with_space
    assert not writer.accepts(await writer.compile(choice=["yes"]), " yes")


@both_backends
async def test_every_eos_id_waits_for_the_end(writer, backend):
    compiled = await writer.compile(regex="[0-9]{12}", backend=backend)
    assert re.fullmatch("[0-9]{12}", writer.write(compiled, bias={EOS_IDS[1]: 100}).text)
    assert writer.follow(compiled, "1" * 12).forced() in EOS_IDS
    assert writer.accepts(await writer.compile(regex="[0-9]+", backend=backend), "12")


@both_backends
async def test_special_tokens_stay_out_of_constrained_text(writer, backend):
    compiled = await writer.compile(regex="(?s:.{20})", backend=backend)
    special = writer.tokenizer.special_ids
    assert not special & set(writer.write(compiled, bias=dict.fromkeys(special, 100)).tokens)
    spelled = writer.write(await writer.compile(choice=["<|im_end|>"], backend=backend))
    assert spelled.text == "<|im_end|>"


@both_backends
async def test_each_choice_can_be_written_and_nothing_else(writer, backend):
    choices = ["a", "ab", "é🦊語", 'q"\\/\n', " the fox", "1.5|x"]
    compiled = await writer.compile(choice=choices, backend=backend)
    assert compiled.report.backend == backend
    assert all(writer.accepts(compiled, choice) for choice in choices)
    assert {writer.write(compiled, seed=seed).text for seed in range(40)} <= set(choices)
    assert not passes_check(compiled, "abc")


async def test_fixed_text_is_forced_as_the_tokenizer_would_write_it(smollm_tokenizer):
    text = "The quick brown fox jumps over thirteen lazy dogs."
    compiler = GuideCompiler(smollm_tokenizer, "auto")
    guide = (await compiler.compile(Constraint(choice=[text]))).start(100)
    compiler.close()
    for token in smollm_tokenizer.encode(text):
        assert guide.forced() == token
        guide = guide.after(token)
    assert guide.forced() == smollm_tokenizer.eos_ids[0]


async def test_forced_text_in_mid_reply_keeps_whole_words(writer):
    reply = writer.write(await writer.compile(regex="[0-9]The fox the dog"))
    assert reply.tokens[-3:] == writer.tokenizer.encode("The fox the dog")[-3:]


async def test_recursion_reaches_depth_five(writer):
    assert writer.accepts(await writer.compile(json=TREE), '{"child": ' * 5 + "{}" + "}" * 5)


@pytest.mark.parametrize("fields", [{"json": TREE}, {"json": {}}, {"json_object": True}, {"grammar": 'start: "{}"'}])
async def test_what_outlines_cannot_express_is_served_with_a_note(writer, fields):
    compiled = await writer.compile(**fields, backend="outlines")
    assert compiled.report.backend == "llguidance"
    assert "Outlines cannot express" in compiled.report.notes[-1]
    assert writer.accepts(compiled, "{}")


async def test_outlines_index_narrows_the_mask(writer):
    deep = '{"a":\n' + " " * 20 + "1}"
    assert writer.accepts(await writer.compile(json=ONE_INTEGER), deep)
    assert not writer.accepts(await writer.compile(json=ONE_INTEGER, backend="outlines"), deep)


async def test_keywords_that_outlines_ignores_still_hold(writer):
    schema = {"type": "integer", "minimum": 10, "maximum": 40, "multipleOf": 7}
    compiled = await writer.compile(json=schema, backend="outlines")
    assert compiled.report.backend == "outlines"
    assert {json.loads(writer.write(compiled, seed=seed).text) for seed in range(30)} == {14, 21, 28, 35}
    compiled = await writer.compile(json={"type": "string", "minLength": 40, "maxLength": 40}, backend="outlines")
    assert compiled.report.backend == "outlines"
    assert len(json.loads(writer.write(compiled).text)) == 40


LARK = 'start: sum\nsum: term ("+" term)*\nterm: NUMBER | "(" sum ")"\nNUMBER: /[0-9]+/\n'
GBNF = '# sums\nroot ::= term ("+" term)*\nterm ::= number | "(" root ")"\nnumber ::= [0-9]+\n'


@pytest.mark.parametrize("grammar", [LARK, GBNF, "\ufeff" + LARK.replace("\n", "\r\n"), GBNF.replace("\n", "\r\n  ")])
async def test_lark_and_gbnf_describe_the_same_language(writer, grammar):
    compiled = await writer.compile(grammar=grammar)
    assert writer.accepts(compiled, "1+((23+4))")
    for wrong in "1+", "(1", "1 + 2":
        assert not writer.accepts(compiled, wrong)
        assert not passes_check(compiled, wrong)


async def test_gbnf_rules_may_overlap_and_use_escapes(writer):
    compiled = await writer.compile(grammar='root ::= word "s\\u00e9" [\\u0041-\\u0043] .\nword ::= [a-z]+')
    assert writer.accepts(compiled, "catsséB\n")


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"grammar": 'start: b\nb: ("c" ]\n'}, "grammar", "line 2, column 9"),
        ({"grammar": 'root ::= b\nb ::= "c" )\n'}, "grammar", "line 2"),
        ({"grammar": "root ::= missing"}, "grammar", "missing"),
        ({"grammar": "start: start"}, "grammar", "no text"),
        ({"grammar": "start: <[0]>"}, "grammar", "cannot name tokens"),
        ({"regex": "(?=a)b"}, "regex", "look-ahead"),
        ({"regex": "a("}, "regex", "unclosed group"),
        ({"regex": "a{60000}"}, "regex", "fixed text"),
        ({"choice": []}, "choice", "at least one"),
        ({"choice": ["\ud800"]}, None, "not plain JSON"),
        ({"json": {"$ref": "other.json"}}, "json", r"\$ref"),
        ({"json_object": True, "whitespace_pattern": " x?"}, "whitespace_pattern", "only spaces"),
        ({"json_object": True, "whitespace_pattern": "("}, "whitespace_pattern", "unclosed group"),
    ],
)
async def test_a_bad_constraint_is_refused_with_its_cause(writer, fields, param, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        await writer.compile(**fields)
    assert refusal.value.param == param


@pytest.mark.parametrize("text", ['{"a": 1', '{"a": "1"}', '{"a": 1} x', '{"a": NaN}', "", "[" * 100_000])
async def test_the_final_check_rejects_what_is_not_a_valid_value(writer, text):
    assert not passes_check(await writer.compile(json=ONE_INTEGER), text)


@slow_with_sentencepiece
async def test_a_guide_that_fails_leaves_other_replies_alone(writer):
    compiled = await writer.compile(grammar='start: "ok" | "x" tree\ntree: tree tree tree | tree tree | /[a-z]/')
    other = compiled.start(10)
    with pytest.raises(GuideError, match="cannot continue"):
        writer.follow(compiled, "x" + "a" * 2000)
    assert other.allows(writer.token("o"))
    assert writer.accepts(compiled, "ok")


@both_backends
async def test_a_required_key_is_expected_while_an_optional_one_may_come_first(writer, backend):
    schema = ONE_INTEGER | {"properties": {"z": {"type": "null"}} | ONE_INTEGER["properties"]}
    compiled = await writer.compile(json=schema, backend=backend)
    guide = writer.follow(compiled, '{"')
    assert guide.forced() is None
    assert writer.tokenizer.pieces[guide.expected()] == b"a"
    assert writer.follow(compiled, '{"z": null, "').forced() == guide.expected()
