"""A token's cost does not grow with the reply, and only committed tokens decide whether a reply fails."""

import json
import random
from collections import Counter

import numpy as np
import pytest
from llguidance import LLMatcher

from asyncspec.guides.positions import matcher, track
from asyncspec.types.constraint import Tool, ToolCalls
from asyncspec.types.errors import GuideError
from asyncspec.types.format import json_calls
from tests.guides.marks import slow_with_sentencepiece

CALLS = ToolCalls([Tool("f", {"type": "object"})], [json_calls("<call>", "</call>")], required=True)


@pytest.fixture
def work(monkeypatch):
    """Counts the calls that copy a matcher or move it forward."""
    counts = Counter()

    def count(name, method):
        monkeypatch.setattr(LLMatcher, name, lambda *arguments: counts.update([name]) or method(*arguments))

    count("consume_tokens", LLMatcher.consume_tokens)
    branch = track.Track.branch
    monkeypatch.setattr(track.Track, "branch", lambda self: counts.update(["branch"]) or branch(self))
    return counts


@pytest.mark.parametrize("finish_within_budget", [False, True])
async def test_long_choices_with_rejected_guesses_neither_copy_nor_replay(writer, work, finish_within_budget):
    first = (await writer.compile(json={}, finish_within_budget=finish_within_budget)).start(10**6)
    guides, costs = [first.after(writer.token("["))] * 2, []
    for _ in range(4):
        work.clear()
        for char in '{"a":[1,"b"]},' * 20:
            for index, guide in enumerate(guides):
                guide.mask()
                if guide.allows(writer.token('"')):
                    guide.after(writer.token('"')).mask()
                guides[index] = guide.after(writer.token(char))
        costs.append(dict(work))
    assert costs[3] == costs[2]
    assert "branch" not in costs[3]


@pytest.mark.parametrize(
    "fields",
    [
        {"json": {"type": "array"}},
        {"calls": CALLS},
        {"grammar": 'start: item+\nitem: "(" W ")" | "[" W "]" | "{" W "} and so on"\nW: /[a-c]+/'},
    ],
)
@slow_with_sentencepiece
async def test_a_matcher_that_moves_answers_as_copies_do(writer, monkeypatch, fields):
    compiled = await writer.compile(**fields)
    favoured = {*(writer.token(char) for char in '[]{}()",:a1.'), *writer.tokenizer.special_ids}

    def wander(short_tokens):
        monkeypatch.setattr(track, "_SHORT_TOKENS", short_tokens)
        choose, guides, answers = random.Random(0), [compiled.start(1000)], []
        for _ in range(1500):
            guide = choose.choice(guides[-choose.choice([1, 1, 3, 8]) :])
            allowed = [token for token in writer.allowed(guide).tolist() if token not in writer.tokenizer.eos_ids]
            answers.append((allowed, guide.forced(), guide.can_end_after(b"")))
            if allowed:
                moved = guide.after(choose.choice([t for t in allowed if t in favoured] or allowed))
                guides.append(moved.retry or moved)
            else:
                guides.pop()
        return answers

    assert wander(0) == wander(10**6)


async def test_a_mask_is_not_that_of_a_rejected_guess_with_as_many_lexemes(writer, monkeypatch):
    monkeypatch.setattr(track, "_SHORT_TOKENS", 0)
    guide = writer.follow(await writer.compile(grammar='start: "x"* ("(" W ")" | "[" W "]")\nW: /a+/'), "x", "x", "x")
    guide.mask()
    for opening, closing in "()", "[]":
        inside = guide.position.moved([writer.token(opening), writer.token("a")])
        assert writer.token(closing) in writer.allowed(inside)


@pytest.mark.parametrize("short_tokens", [0, 512])
@slow_with_sentencepiece
async def test_an_ambiguous_grammar_fails_at_the_same_token_under_any_draft(writer, monkeypatch, short_tokens):
    monkeypatch.setattr(track, "_SHORT_TOKENS", short_tokens)
    monkeypatch.setattr(matcher, "_USER_ROW_ITEMS", 100)
    compiled = await writer.compile(grammar="start: tree\ntree: tree tree | /[a-z]/")

    def written(guesses):
        guide, letter = compiled.start(1000), writer.token("a")
        for count in range(1000):
            ahead = guide
            for slot in range(guesses + 1):
                try:
                    ahead.mask()
                except GuideError as error:
                    if slot == 0:
                        return count, str(error)
                    break
                ahead = ahead.after(letter)
            guide = guide.after(letter)
        pytest.fail("It never failed.")

    assert written(0) == written(5)
    assert "too ambiguous" in written(0)[1]


async def test_guesses_that_fill_the_lexer_do_not_fail_the_reply(writer, monkeypatch):
    compiled = await writer.compile(regex="[a-h]*[a-d][a-h]{12}!")
    options = {"budget": 150, "bias": {writer.token("!"): -100}}
    expected = writer.write(compiled, **options)
    monkeypatch.setitem(matcher._LIMITS, "max_lexer_states", 400)
    assert writer.write(compiled, **options) == expected
    assert writer.write(compiled, **options, junk=np.random.default_rng(0)) == expected
    monkeypatch.setitem(matcher._LIMITS, "max_lexer_states", 50)
    with pytest.raises(GuideError, match="too complex"):
        writer.write(compiled, **options)


@slow_with_sentencepiece
async def test_a_wide_schema_is_not_taken_for_an_ambiguous_one(writer):
    schema = {"properties": {f"k{n}": {"type": "null"} for n in range(2500)}, "additionalProperties": False}
    assert writer.accepts(await writer.compile(json=schema), '{"k1":null}')


async def test_tokens_can_be_tested_and_taken_together(writer):
    first = (await writer.compile(regex="ab[0-9]")).start(10).position
    a, b, one, eos = *map(writer.token, "ab1"), writer.tokenizer.eos_ids[0]
    assert first.admits([a, b, one, eos])
    assert not first.admits([a, b, eos])
    assert first.moved([a, b, one]).admits([eos])
    assert first.admits([])
    assert not first.can_end


@slow_with_sentencepiece
async def test_nesting_past_the_longest_ending_is_refused_and_the_reply_closed(writer, monkeypatch):
    monkeypatch.setattr("asyncspec.guides.budget.position._MAX_ENDING_BYTES", 20)
    monkeypatch.setattr("asyncspec.guides.budget.position._LATER_STEPS", 100)
    compiled = await writer.compile(json={"type": "array", "items": {"$ref": "#"}}, finish_within_budget=True)
    reply = writer.write(compiled, budget=100, bias={writer.token("["): 100, writer.token(","): 50})
    assert reply.ended and reply.steered
    assert "[" * 19 in reply.text
    assert "[" * 22 not in reply.text
    assert json.loads(reply.text)
