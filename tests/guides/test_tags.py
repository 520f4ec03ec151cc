import json

import pytest

from asyncspec.types.errors import RequestError
from asyncspec.types.guide import Steering
from tests.guides.marks import slow_with_sentencepiece
from tests.guides.writer import passes_check

pytestmark = slow_with_sentencepiece

TAGS = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
LEGACY = {
    "type": "structural_tag",
    "structures": [{"begin": "<f=a>", "schema": NUMBER, "end": "</f>"}, {"begin": "<f=b>", "schema": TAGS, "end": ""}],
    "triggers": ["<f="],
}
A = '<f=a>{"n": 1}</f>'


def tag(begin, content, end):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def form(kind, **fields):
    return {"type": kind, **fields}


CALL = tag("<f=a>", form("json_schema", json_schema=NUMBER), "</f>")
THOUGHT = tag("<t>", form("any_text"), ["</t>", "."])
FORMS = {
    "triggered": (form("triggered_tags", triggers=["<f="], tags=[CALL], excludes=["no"]), ["", f"x{A}{A}<f"], ["no"]),
    "at least one": (
        form("triggered_tags", triggers=["<"], tags=[CALL], at_least_one=True),
        [f"{A}x{A}y"],
        ["", f"x{A}"],
    ),
    "first only": (
        form("triggered_tags", triggers=["<"], tags=[CALL], stop_after_first=True),
        ["x", f"x{A}"],
        [f"{A}x"],
    ),
    "separated": (form("tags_with_separator", tags=[CALL], separator=","), ["", A, f"{A},{A}"], [A + A, f"{A},"]),
    "sequence": (form("sequence", elements=[THOUGHT, CALL]), [f"<t>a<b</t>{A}", f"<t>.{A}"], [f"<t>a.b</t>{A}"]),
    "or": (
        form("or", elements=[form("const_string", value="no"), form("regex", pattern="n{,2}")]),
        ["no", "nn"],
        ["o"],
    ),
    "repeat": (form("repeat", min=1, max=2, content=CALL), [A, A + A], ["", A * 3]),
    "star": (form("star", content=form("optional", content=CALL)), ["", A * 3], ["x"]),
    "grammar": (
        tag("(", form("grammar", grammar='root ::= "(" root ")" | [a-z]+'), "s)"),
        ["((a)s)", "(cats)"],
        ["(a)"],
    ),
    "short text": (tag("[", form("any_text", max_chars=2), "]"), ["[é🦊]"], ["[abc]"]),
}


@pytest.mark.parametrize(("given", "valid", "invalid"), FORMS.values(), ids=FORMS)
async def test_each_form_admits_its_texts_and_can_always_end(writer, given, valid, invalid):
    fields = {"structural_tag": {"type": "structural_tag", "format": given}}
    compiled = await writer.compile(**fields)
    assert [text for text in valid + invalid if writer.accepts(compiled, text)] == valid
    assert not any(passes_check(compiled, text) for text in invalid)
    budgeted = await writer.compile(**fields, finish_within_budget=True)
    assert all(writer.write(budgeted, budget=50, seed=seed).ended for seed in range(3))


@pytest.mark.parametrize("given", [LEGACY, json.dumps(LEGACY)], ids=["object", "string"])
async def test_the_older_form_guides_what_follows_a_trigger(writer, given):
    compiled = await writer.compile(structural_tag=given)
    for text in "Hi {", f'<<f {A} and ["x", "x"] <f=b>["x", "y"] then':
        assert writer.accepts(compiled, text)
    for text in "<f=c>", '<f=a>{"n": ""}</f>', '<f=a>{"n": 1}', '<f=b>["x", "x"]':
        assert not writer.accepts(compiled, text) and not passes_check(compiled, text)


async def test_a_steered_value_names_its_tag(writer):
    guide = writer.follow(await writer.compile(structural_tag=LEGACY), A, '<f=a>{"n": ', *"1" * 40)
    assert guide.steered == (Steering("digits", "/n", call=1),)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("{", "not valid"),
        ({"type": "structural_tag"}, "either format"),
        (LEGACY | {"triggers": ["<g"]}, "exactly one trigger"),
        ({"format": form("token", token=5)}, "'token'"),
        ({"format": form("json_schema", json_schema={}, style="qwen_xml")}, "qwen_xml"),
        ({"format": form("json_schema", json_schema={"type": "text"})}, 'Schema 1 .* "type"'),
        ({"format": form("or", elements=[form("json_schema", json_schema=NUMBER), form("any_text")])}, "swallow"),
        ({"format": form("regex", pattern="(")}, "unclosed"),
        ({"format": form("sequence", elements=[form("any_text"), form("json_schema", json_schema=NUMBER)])}, "swallow"),
    ],
)
async def test_a_bad_tag_is_refused_with_its_cause(writer, given, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        await writer.compile(structural_tag=given)
    assert refusal.value.param == "structural_tag"
