"""SmolLM2 has no token for the byte that starts U+50000, nor for U+0004."""

import pytest

from asyncspec.chat.messages import Function
from asyncspec.guides.compiler.cache import GuideCompiler
from asyncspec.types.constraint import Constraint
from asyncspec.types.errors import RequestError

LACKING = "x\U00050000"


@pytest.fixture(scope="module")
def compiler(smollm_tokenizer):
    compiler = GuideCompiler(smollm_tokenizer, "auto")
    yield compiler
    compiler.close()


@pytest.mark.parametrize(
    "fields",
    [
        {"choice": ["ok", LACKING]},
        {"choice": [LACKING], "backend": "outlines"},
        {"regex": r"ok|(?i:x\U00050000)+"},
        {"grammar": f'start: "ok" | WORD\nWORD: "{LACKING}"'},
        {"grammar": r'root ::= "x" [\U00050000]'},
    ],
)
async def test_text_that_the_model_cannot_write_is_refused(compiler, fields):
    with pytest.raises(RequestError, match=r"U\+50000") as refusal:
        await compiler.compile(Constraint(**fields))
    assert refusal.value.param == next(iter(fields))


@pytest.mark.parametrize(
    "fields",
    [{"regex": r"[^\x04]\x04?🦊"}, {"grammar": 'start: "a" | "\\x04"'}, {"json": {"const": LACKING + "\x04"}}],
)
async def test_a_character_that_a_reply_can_do_without_is_no_obstacle(compiler, fields):
    (await compiler.compile(Constraint(**fields))).start(10)


def test_a_tool_name_cannot_hold_a_character_that_json_would_escape():
    with pytest.raises(RequestError, match="control character"):
        Function("a\x7f").for_guide()
