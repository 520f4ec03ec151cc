"""A grammar's guide against the grammar's language, which is found by brute force."""

import itertools
import random
import re

import pytest

from asyncspec.guides.compiler.artifacts import BuildInput, build_artifacts
from asyncspec.guides.grammars.nodes import Atom, Both, Choice, Not
from asyncspec.guides.grammars.user_lark import COMMON, respelled
from asyncspec.guides.positions.matcher import new_matcher
from asyncspec.guides.positions.vocabulary import byte_vocabulary
from asyncspec.types.constraint import Constraint
from asyncspec.types.errors import RequestError

ALPHABET = "abéè "  # é and è start with the same byte
LONGEST = 5
TEXTS = ["".join(text) for size in range(LONGEST + 1) for text in itertools.product(ALPHABET, repeat=size)]
# Each terminal in Lark, in GBNF, and for Python.
TERMINALS = [(f'"{text}"', f'"{text}"', text) for text in ("a", "b", "ab", "aba", "ba", "é", "è", "aé", " ", "")] + [
    ("/a+/", '"a"+', "a+"),
    ("/[ab]*/", "[ab]*", "[ab]*"),
    ("/[abé ]+/", "[abé ]+", "[abé ]+"),
    ("/é*/", '"é"*', "é*"),
    ("/(ab)+/", '("ab")+', "(ab)+"),
    ("/b{2,}/", '"b"{2,}', "b{2,}"),
    ("/[aè]{,2}/", "[aè]{0,2}", "[aè]{,2}"),
    ("/(a|b?é)+/", '("a" | "b"? "é")+', "(a|b?é)+"),
    ("/a(bb)?/", '"a" "bb"?', "a(bb)?"),
]
COUNTS = {"": (1, 1), "?": (0, 1), "*": (0, LONGEST), "+": (1, LONGEST), "{2,3}": (2, 3)}
MATCHES = {regex: set(filter(re.compile(regex).fullmatch, TEXTS)) for _, _, regex in TERMINALS}


def compiled(grammar):
    return build_artifacts(BuildInput(Constraint(grammar=grammar), False)).value_grammar


def after(matcher, text):
    matcher, data = matcher.deep_copy(), list(text.encode())
    return matcher if matcher.try_consume_tokens(data) == len(data) else None


def accepted(grammar, texts):
    start = new_matcher(compiled(grammar), byte_vocabulary())
    return [text for text in texts if (end := after(start, text)) and end.is_accepting()]


def random_rules(rng):
    """Three rules, as options of parts. A part is a terminal or a rule's number, and a count."""

    def part():
        return rng.randrange(3) if rng.random() < 0.3 else rng.choice(TERMINALS), rng.choice(["", "", "", "", *COUNTS])

    return [[[part() for _ in range(rng.randint(1, 3))] for _ in range(rng.randint(1, 3))] for _ in range(3)]


def spelled(rules, dialect):
    names, sign = (["start", "x", "y"], ":") if dialect == 0 else (["root", "x", "y"], " ::=")

    def option(parts):
        return " ".join(f"({names[one] if type(one) is int else one[dialect]}){count}" for one, count in parts)

    return "".join(f"{name}{sign} {' | '.join(map(option, rule))}\n" for name, rule in zip(names, rules, strict=True))


def joined(heads, tails):
    by_room = [[tail for tail in tails if len(tail) <= room] for room in range(LONGEST + 1)]
    return {head + tail for head in heads for tail in by_room[LONGEST - len(head)]}


def language(rules, gaps=("",)):
    """The sentences up to the longest length. `gaps` may follow each terminal."""
    found, before = [set() for _ in rules], None
    while found != before:
        before = list(found)
        for number, rule in enumerate(rules):
            for parts in rule:
                texts = {""}
                for one, count in parts:
                    once = found[one] if type(one) is int else joined(MATCHES[one[2]] - {""}, gaps) | MATCHES[one[2]] & {""}
                    least, most = COUNTS[count]
                    repeated, texts = texts, texts if least == 0 else set()
                    for times in range(1, most + 1):
                        repeated = joined(repeated, once)
                        texts = texts | repeated if times >= least else texts
                found[number] = found[number] | texts
    return found[0]


def explore(grammar):
    """The sentences that the guide accepts. No prefix that it allows may be left with no way on."""
    found, work = set(), [("", new_matcher(grammar, byte_vocabulary()))]
    for text, matcher in work:
        if matcher.is_accepting():
            found.add(text)
        longer = [(text + char, moved) for char in ALPHABET if (moved := after(matcher, char))]
        assert longer or text in found, f"{text!r} is a dead end"
        work += longer if len(text) < LONGEST else []
    return found


@pytest.mark.parametrize("dialect", [0, 1], ids=["lark", "gbnf"])
def test_a_random_grammar_is_matched_exactly(dialect, seeds=range(40)):
    for seed in seeds:
        rules = random_rules(random.Random(f"{dialect} {seed}"))
        text = spelled(rules, dialect)
        try:
            grammar = compiled(text)
        except RequestError as refusal:
            assert re.search(r"rule \w+ never ends", str(refusal)), text
            continue
        assert explore(grammar) == language(rules), text


def test_with_ignored_blanks_every_sentence_can_be_written(seeds=range(30)):
    for seed in seeds:
        rules = random_rules(random.Random(seed))
        text = spelled(rules, 0) + '%ignore " "\n'
        try:
            found = explore(compiled(text))
        except RequestError as refusal:
            assert re.search(r"rule \w+ never ends", str(refusal)), text
            continue
        blanks = [" " * size for size in range(LONGEST + 1)]
        assert found <= joined(blanks, language(rules, blanks)), text
        assert {sentence for sentence in language(rules, blanks[1:]) if sentence[-1:] != " "} <= found, text
        assert {sentence[:-1] for sentence in language(rules, [" "]) if sentence[-1:] == " "} <= found or '" "' in text or "é ]" in text, text
