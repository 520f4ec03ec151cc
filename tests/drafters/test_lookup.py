"""The suffix and layout drafters, on text in a real vocabulary."""

import json

import pytest

from asyncspec.drafters.sources.layout import LayoutDrafter
from asyncspec.drafters.sources.ngrams import NgramTable
from asyncspec.drafters.sources.reference import TokenBytes
from asyncspec.drafters.sources.suffix import SuffixDrafter
from asyncspec.scheduling.sequence import Sequence
from asyncspec.types.request import Request, SamplingParams


class GuidedRules:
    guide = True

    def __init__(self, request):
        self.request = request


@pytest.fixture
def write(smollm_tokenizer):
    def write(drafter, prompt, reply, salt=""):
        """Returns the cursor after the reply, and the reply's pieces that no guess named."""
        choice = Sequence(smollm_tokenizer.encode(prompt), salt)
        choice.prompt_length = len(choice.tokens)
        choice.rules = GuidedRules(Request(choice.tokens, SamplingParams(), cache_salt=salt))
        cursor, missed = drafter.start(choice), []
        for token in smollm_tokenizer.encode(reply):
            if token not in [guess.token for guess in cursor.guess(lambda token: token >= 0)]:
                missed.append(smollm_tokenizer.decode([token]))
            cursor.learn(token)
            cursor = cursor.after(token)
        return cursor, missed

    return write


@pytest.fixture
def suffixes(smollm_tokenizer):
    return SuffixDrafter(smollm_tokenizer.pieces, 1, 4)


@pytest.fixture
def layouts(smollm_tokenizer):
    return LayoutDrafter(TokenBytes(smollm_tokenizer.pieces))


def test_a_quotation_from_the_prompt_is_guessed_after_its_first_word(write, suffixes):
    assert write(suffixes, "She saw that the old mill had burnt down.", "The old mill had burnt down.")[1] == ["The"]


def test_the_likeliest_follower_that_the_guide_allows_is_taken(write, suffixes, smollm_tokenizer):
    cursor, _ = write(suffixes, "a cat, a dog, a cat, a hen; and", " a")
    [cat], [hen] = smollm_tokenizer.encode(" cat"), smollm_tokenizer.encode(" hen")
    assert [guess.token for guess in cursor.guess(lambda token: True)] == [cat]
    assert [guess.token for guess in cursor.guess(lambda token: token != cat)] == [hen]


@pytest.mark.parametrize("kind", ["suffixes", "layouts"])
def test_earlier_replies_help_only_within_their_salt(write, kind, request):
    drafter = request.getfixturevalue(kind)
    reply = "{\n\t[-]\n\t(+)\n}"
    _, first = write(drafter, "Go", reply, "a")
    assert write(drafter, "Go", reply, "b")[1] == first
    assert len(write(drafter, "Go", reply, "a")[1]) < 2 < len(first)


def test_prompts_never_enter_the_shared_index(write, suffixes):
    write(suffixes, "The password is swordfish", ".")
    assert "".join(write(suffixes, "Hello", "The password is swordfish")[1]) == "The password is swordfish"


def test_a_layout_is_learnt_from_replies_with_other_words(write, layouts):
    records = [
        {"city": "Lyon", "river": "Rhone"},
        {"dog": "Rex", "toy": "ball"},
        {"author": "Woolf", "book": "Orlando"},
    ]
    for record in records:
        prompt = "; ".join(f"{key} = {value}" for key, value in record.items()) + ";"
        _, missed = write(layouts, f"Facts: {prompt}", json.dumps(record, indent=2))
    assert missed == ["author", '",', '"']  # a guide would force the key, and say whether a comma follows a value


def test_the_shared_table_is_bounded_and_keeps_what_recurs():
    table = NgramTable(generation=100)
    for context in range(1, 10_000):
        table.add([0, context], 7)
    assert len(table) <= 202
    assert table.likeliest([0], bool) == (0, 7, 4)
    assert table.likeliest([1], bool) is None
