"""A stop ends a guided reply at the first place where the reply is valid, and costs one final check."""

import random
import re

import pytest

from asyncspec.types.constraint import Constraint

PATTERN = "(ab|é|🦊| the|,)*(, th|🦊é|,a)"


def write(rig, tokens, constraint, **params):
    """The choice after these tokens, its text, and the texts that were checked."""
    [choice] = rig.choices(rig.request(structured_outputs=constraint, max_tokens=200, **params))
    compiled, checked, text = choice.rules.guide, [], ""
    with pytest.MonkeyPatch.context() as patch:
        check = compiled.check
        patch.setattr(compiled, "check", lambda text: checked.append(text) or check(text))
        for token in tokens:
            if not choice.finish_reason:
                choice.commit([token], [])
                text += choice.event(["sampled"], 0, []).text
    return choice, text, checked


@pytest.mark.parametrize("finish_within_budget", [False, True])
@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("stop", ["e", "e,ab", "é", "b🦊", ", th", "🦊é"])
def test_a_stop_string_cuts_at_the_first_valid_place(rig, stop, keep, finish_within_budget):
    constraint, choose = Constraint(regex=PATTERN, finish_within_budget=finish_within_budget), random.Random(0)
    for _ in range(10):
        text = "".join(choose.choices(["ab", "é", "🦊", " the", ","], k=30))
        cuts = [text[: at + len(stop) * keep] for at in range(len(text)) if text.startswith(stop, at)]
        expected = [cut for cut in cuts if re.fullmatch(PATTERN, cut)][:1]
        tokens = rig.tokenizer.encode(text)
        choice, written, checked = write(rig, tokens, constraint, stop=stop, include_stop_str_in_output=keep)
        assert checked == expected
        assert [written] * (choice.finish_reason == "stop") == expected


@pytest.mark.parametrize(("keep", "text"), [(False, "a,a,a"), (True, "a,a,a,")])
def test_a_stop_token_waits_for_a_valid_reply(rig, keep, text):
    a, comma = map(rig.tokenizer.pieces.index, (b"a", b","))
    params = {"stop_token_ids": [comma], "include_stop_str_in_output": keep}
    choice, written, checked = write(rig, [a, comma] * 5, Constraint(regex="[a,]{5,}"), **params)
    assert (written, checked, choice.stop_reason) == (text, [text], comma)
