"""How a reply finishes, inside accepted runs and against guides."""

import pytest

from asyncspec.types.constraint import Constraint
from tests.cores import Oracle


def commit(rig, text, *more, **params):
    """Commits the text's bytes, a token each, as one accepted run."""
    [choice] = rig.choices(rig.request(**params))
    tokens = [rig.tokenizer.pieces.index(bytes([byte])) for byte in text.encode()] + list(more)
    choice.commit(tokens, [choice.guide] * len(tokens))
    return choice.event(["suffix"] * choice.written, 0, [])


@pytest.mark.parametrize(
    ("params", "text", "reason", "stop_reason", "tokens"),
    [
        ({"stop": "de", "max_tokens": 7}, "abc", "stop", "de", 5),
        ({"stop": "de", "max_tokens": 4}, "abcd", "length", None, 4),
        ({"stop": "de", "max_tokens": 5}, "abc", "stop", "de", 5),
        ({"stop": ["bcdef", "cd"]}, "ab", "stop", "cd", 4),
        ({"stop": "de", "include_stop_str_in_output": True}, "abcde", "stop", "de", 5),
        ({"stop": ["b", "g"], "min_tokens": 3}, "abcdef", "stop", "g", 7),
    ],
)
def test_the_earliest_finish_in_a_run_wins(rig, params, text, reason, stop_reason, tokens):
    event = commit(rig, "abcdefgh", **params)
    assert (event.text, event.finish.reason, event.finish.stop_reason) == (text, reason, stop_reason)
    assert len(event.tokens) == event.finish.completion_tokens == tokens


def test_nothing_after_eos_is_committed(rig):
    event = commit(rig, "ab", 2, 70, 71)
    assert (event.text, event.tokens[-1], event.finish.completion_tokens) == ("ab", 2, 3)


def test_a_stop_token_writes_no_text(rig):
    event = commit(rig, "ab", 70, 71, stop_token_ids=[70])
    assert (event.text, event.finish.stop_reason) == ("ab", 70)


def test_special_tokens_write_text_only_if_asked(rig):
    assert commit(rig, "a", 0).text == "a"
    assert commit(rig, "a", 0, skip_special_tokens=False).text == "a<|im_start|>"


def test_text_that_may_begin_a_stop_string_is_held(rig):
    assert commit(rig, "one\n\nUs", stop="\nUser:").text == "one\n"


def test_characters_arrive_whole(rig):
    [choice] = rig.choices(rig.request())
    texts = []
    for byte in "é🦊語".encode():
        choice.commit([rig.tokenizer.pieces.index(bytes([byte]))], [])
        texts.append(choice.event(["sampled"], 0, []).text)
    assert texts == ["", "é", "", "", "", "🦊", "", "", "語"]


def test_a_guide_outranks_a_biased_second_eos(rig):
    request = rig.request(structured_outputs=Constraint(regex="[0-9]{12}"), logit_bias={2: 100})
    [reply] = rig.run(rig.core(), [request])
    assert (len(reply.text), reply.text.isdigit(), reply.finish.reason) == (12, True, "stop")


def test_a_stop_string_ends_a_guided_reply_only_where_it_is_valid(rig):
    [reply] = rig.baseline(rig.request(structured_outputs=Constraint(regex="a,b(,cd){9}|a,b"), stop=",", min_tokens=2))
    assert (reply.text, reply.finish.reason) == ("a,b", "stop")


def test_min_tokens_yields_to_a_guide_that_has_ended(rig):
    [reply] = rig.baseline(rig.request(structured_outputs=Constraint(choice=["yes"]), min_tokens=20))
    assert (reply.text, reply.finish.reason) == ("yes", "stop")


def test_min_tokens_holds_eos_back(rig):
    request = rig.request(logit_bias={1: 100}, min_tokens=7)
    [reply] = rig.run(rig.core([Oracle(rig, [request])]), [request])
    assert (len(reply.tokens), reply.tokens[-1]) == (8, 1)


def test_a_reply_ends_with_the_context(rig):
    request = rig.request([70] * (rig.info.max_model_len - 3), max_tokens=None, ignore_eos=True)
    [reply] = rig.run(rig.core(), [request])
    assert reply.outcome == ("length", None, 3)


def test_prompt_logprobs_are_those_that_the_tokens_had_as_output(rig):
    first = rig.request(logprobs=2, ignore_eos=True)
    [reply] = rig.baseline(first)
    [scored] = rig.run(rig.core(rows=16), [rig.request(first.prompt + reply.tokens, prompt_logprobs=2)])
    assert scored.prompt_logprobs[len(first.prompt) - 1 :] == reply.logprobs
