"""A regex's guide against Python's `re`."""

import itertools
import random
import re
import warnings

import pytest

from asyncspec.guides.compiler.artifacts import BuildInput, build_artifacts
from asyncspec.guides.positions.matcher import new_matcher
from asyncspec.guides.positions.vocabulary import byte_vocabulary
from asyncspec.types.constraint import Constraint
from asyncspec.types.errors import RequestError

TEXTS = ["".join(text) for size in range(3) for text in itertools.product("abAé1{}[]&-~<,./ #\n\b\0", repeat=size)]
WITHOUT_SPACES = r"""
a{,2} a{,} a{ a{} {a } \Aa\Z ^a$|^b$ (^a)?b (?P<n>a)b a(?#c)b \0 \141 [\0-\10] \N{AMPERSAND} [[] []] [^]] [a&&b] [a~~b]
[+--] [a||b] \< \é \/ / (?a)\w (?a)[^\W1] (?a:\S)\w (?ai)[^a]é (?i)aÉ (?i:a)a (?i)(?-i:a)a (?s). . (?m)^a$ (?u)\w
a*? a+?b a??b a{1,2}? [\b] [^\D] \x61\u0062 \U00000061 [\ud800-\udfffa] (a|) ()a a{0}b (a*)*
"""
SPELLINGS = [*WITHOUT_SPACES.split(), "(?x) a [ #] # one", "(?x)a\\ \n", "a{1, 2}|b", ""]


def matches(regex, texts=TEXTS):
    grammar = build_artifacts(BuildInput(Constraint(regex=regex), False)).value_grammar.text
    start = new_matcher(grammar, byte_vocabulary())

    def accepts(text):
        matcher, data = start.deep_copy(), list(text.encode())
        return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()

    return list(filter(accepts, texts))


def python_matches(regex):
    with warnings.catch_warnings(action="ignore"):
        return list(filter(re.compile(regex).fullmatch, TEXTS))


@pytest.mark.parametrize("regex", SPELLINGS)
def test_a_spelling_is_read_as_python_reads_it(regex):
    assert matches(regex) == python_matches(regex)


def test_a_random_regex_is_read_as_python_reads_it(count=600):
    rng = random.Random(0)
    parts = [*"ab{}[[]]&-~,.*?|() #1", "[^", "(?i:", "(?x:", "(?a:", r"\w", r"\W", r"\d", r"\]", r"\-", "{,1}", "\\\\"]
    for _ in range(count):
        regex = "".join(rng.choices(parts, k=rng.randint(1, 7)))
        try:
            expected = python_matches(regex)
        except re.error:
            continue
        assert not expected or matches(regex) == expected, regex


@pytest.mark.parametrize(
    ("regex", "right", "wrong"),
    [
        (r"\p{Lu}\pL{,2}\z", ["É", "Aéb"], ["é", "Abcd"]),
        (r"[\P{L}a]|\x{1F98A}|\u{e9}", ["1", "a", "🦊", "é"], ["b"]),
        (r"[[:alpha:]_][^[:digit:]]{,1}", ["a", "_b"], ["a1", "[]"]),
        (r"[a-z&&[^aeiou]]{,2}|[\w--\pL]", ["bc", "1"], ["a", "é", "b]"]),
        (r"(?<name>a)\Z", ["a"], [""]),
        (r"a(?i)b\d", ["aB1"], ["AB1", "ab٣"]),
        (r"[\w-.]+[+-\d]", ["a-.-", "é1"], ["a,", "a/"]),
    ],
)
def test_spellings_from_other_dialects_are_read_too(regex, right, wrong):
    assert matches(regex, right + wrong) == right


@pytest.mark.parametrize(
    ("regex", "cause"),
    [("a*+a", "Possessive"), ("(?>a)", "atomic"), (r"(a){,2}\1", "backreferences"), ("(?<=a)b{,2}", "look-behind")],
)
def test_what_is_not_regular_is_refused_by_name(regex, cause):
    with pytest.raises(RequestError, match=cause):
        matches(regex)


async def test_outlines_gets_the_same_reading(writer):
    compiled = await writer.compile(regex=r"\A[a&&b]{,2}?\<\Z", backend="outlines")
    assert compiled.report.backend == "outlines"
    assert [text for text in ("<", "a&<", "abb<", "c<") if writer.accepts(compiled, text)] == ["<", "a&<"]
