"""A grammar's guide against the grammar's language, which is found by brute force."""

import itertools
import random
import re

import pytest

from asyncspec.guides.compiler.artifacts import BuildInput, build_artifacts
from asyncspec.guides.grammars.regexes import regex_atom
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
    return build_artifacts(BuildInput(Constraint(grammar=grammar), False)).value_grammar.text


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
                    once = (
                        found[one]
                        if type(one) is int
                        else joined(MATCHES[one[2]] - {""}, gaps) | MATCHES[one[2]] & {""}
                    )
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


def served(text):
    """The grammar that llguidance gets, or None if the text is refused for having no sentence."""
    try:
        return compiled(text)
    except RequestError as refusal:
        assert re.search(r"rule \w+ never ends", str(refusal)), text
        return None


@pytest.mark.parametrize("dialect", [0, 1], ids=["lark", "gbnf"])
def test_a_random_grammar_is_matched_exactly(dialect, seeds=range(25)):
    for seed in seeds:
        rules = random_rules(random.Random(f"{dialect} {seed}"))
        text = spelled(rules, dialect)
        grammar = served(text)
        assert (explore(grammar) if grammar else set()) == language(rules), text


def test_with_ignored_blanks_every_sentence_can_be_written(seeds=range(20)):
    blanks = [" " * size for size in range(LONGEST + 1)]
    for seed in seeds:
        rules = random_rules(random.Random(seed))
        text = spelled(rules, 0) + '%ignore " "\n'
        if grammar := served(text):
            found = explore(grammar)
            assert found <= joined(blanks, language(rules, blanks)), text
            assert {sentence.rstrip() for sentence in language(rules, blanks[1:])} <= set(map(str.rstrip, found)), text


SQL = """
start: select ";"
select: "select"i NAME ("," NAME)* "from"i (NAME | "(" select ")") NAME? ("where"i test)?
test: NAME ("<" | "<=" | "is"i "not"i?) (NUMBER | "null"i) ("and"i test)?
%import common.CNAME -> NAME
%import common (NUMBER, WS, SQL_COMMENT)
%ignore WS
%ignore SQL_COMMENT
"""
JSON = """
?start: "{" [pair ("," pair)*] "}" -> object  // a comment

    | "[" [start ("," start)*] "]" | ESCAPED_STRING | SIGNED_NUMBER | "true" | "null"
pair: ESCAPED_STRING ":" start
%import common (ESCAPED_STRING, SIGNED_NUMBER, WS)
%ignore WS
"""
CALLS = r"""
start: (head "=f>" %json {"type": "object", "title": "<a/b>"} "</function>")* TEXT
head[lazy]: TEXT "<function"
TEXT: /(.|\n)*/
"""
EACH_ONCE = """
start: rest::0x0
rest::_: "" %if is_ones([0:2])
    | "a" rest::set_bit(0) %if bit_clear(0)
    | WORD rest::set_bit(1) %if and(bit_clear(1), bit_clear(2))
"""
STATEMENTS = r"""
root ::= ("return" ws sum ";" ws | "while" ws "(" sum ")" ws root | name ws "=" ws sum ";" ws)+
sum ::= (name | "true" | "(" sum ")") ws (("+" | "and" | "or") ws sum)?
name ::= [a-z]+
ws ::= ([ \n] ws)?
"""


@pytest.mark.parametrize(
    "grammar",
    [
        SQL,
        JSON,
        CALLS,
        EACH_ONCE + 'WORD: "b"~2..3 "c"',
        'start: term ("+" term)*\nterm: /[0-9]+/ | "(" start ")"',
        'start: "<a>" "\\n"? (TEXT | start)* "</a>"\nTEXT: /[^<]+/',
        'start: thought %json {"type": "integer"} " kg"\nthought[suffix="</think>", capture]: /.*/',
        'start: "<" WORD ">" %regex {"substring_chars": "abc"}\nWORD: ("a".."z")+ & ~"no"',
    ],
)
def test_a_grammar_that_greedy_lexing_does_not_harm_is_left_as_it_is(grammar):
    assert compiled(grammar) == respelled(grammar)


@pytest.mark.parametrize(
    ("grammar", "right", "wrong"),
    [
        ('start: "<note>" /.+/ "</note>"', ["<note>Buy milk</note>", "<note></note></note>"], ["<note></note>"]),
        ('start: "<n>" (/.+/ | start)+ "</n>"', ["<n>a<n>\t</n></n>", "<n><n></n>"], ["<n></n>", "<n>a"]),
        ('start: STEM "ed"\nSTEM: /[a-z]+/', ["tested", "eded"], ["ed", "test"]),
        ('start: WORD "ED"i\n%import common.WORD\n%ignore " "', ["tested", "test  Ed"], ["te sted", " ted", "ted "]),
        ('start: /[a-z]+/+\n%ignore " "', ["a", "a bc  d"], [" a"]),
        ('start: "(" WORD start? "ed)"\nWORD: ("a".."z"){2,}', ["(tested)", "(ed(ededed)ed)"], ["(eed)"]),
        ('start: ("a" | "abc") start? "bd"', ["abd", "abcbd", "aabdbd"], ["abcd"]),
        ('start: "«" /[^«»]*/ start? "»"', ["«a ©«é»»"], ["«a»»"]),
        ('start: /\\d+/ body "!"\nbody[suffix="."]: /.*/', ["12.!", "1a.!"], ["1..!"]),
        ('start: ("a" NEWLINE start?)\n%import common (NEWLINE, WS)\n%ignore WS', ["a\n", "a \n a\n"], ["a a\n"]),
        (
            SQL.replace('"is"i "not"i?', '"is"i | "is not"i'),
            ["select a from b where c IS NULL;"],
            ["select a -- from b;"],
        ),
        (EACH_ONCE + "WORD: /[ab]+/", ["aa", "aba", "bba"], ["a", "bb"]),
        ('start: "a" %lark {\nstart: /b+/ "b"\n%ignore " "\n} "c"', ["abbc", "ab bc"], ["a bbc", "abc"]),
        ("start: /[a-z]{,2}\\Z/ /\\101 b/xi /\\d/", ["ab1", "zzAB1"], ["ab٣", "zzzab1"]),
        (STATEMENTS, ["while(a or true)returned=(b+c);return d;"], ["return;", "a=b c;"]),
    ],
)
def test_a_terminal_leaves_what_follows_it(grammar, right, wrong):
    assert accepted(grammar, right + wrong) == right


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('start: TEXT %json {"type": "object"}\nTEXT: /.*/', "TEXT"),
        ('start: %json {"type": "number"} "."', "%json can swallow"),
        ('start: TEXT ("and" | "or" | "but") start? "."\nTEXT: /[^.]+/', "TEXT can swallow"),
        ('start: "(" WORD start? "a"\nWORD: /[a-z]+/ & ~"no"', "WORD can swallow"),
        ('start: "b" endless\nendless: "c" endless', "endless never ends"),
        ("start: x\nx[max_tokens=3]: /[a-z ]+/", "x has max_tokens="),
        ('start: /[a-z]{,5}/ ("c" ]', "line 1, column 25"),
        ("root ::= <think> [a-z]", "cannot name tokens"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(grammar, cause):
    with pytest.raises(RequestError, match=cause):
        compiled(grammar)


async def test_text_that_runs_into_its_closing_tag_finishes_within_the_budget(writer):
    guide = await writer.compile(grammar='start: "<note>" (/.+/ | start)+ "</note>"', finish_within_budget=True)
    assert writer.write(guide, budget=30).ended


def test_an_option_that_matches_no_text_is_not_offered():
    grammar = 'start: "a" | "b" NONE | "é" endless\nNONE: "a" & "b"\nendless: "a" endless'
    assert explore(compiled(grammar)) == {"a"}


@pytest.mark.parametrize("name", COMMON)
def test_a_common_terminal_is_what_llguidance_imports(name):
    ours = regex_atom(COMMON[name]).text
    difference = f"start: X\nX: {name} & ~{ours} | {ours} & ~{name}\n%import common.{name}\n"
    matcher = new_matcher(difference, byte_vocabulary())
    matcher.compute_bitmask()
    assert "NoExtension" in matcher.get_error()


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        ('start: x "." "!"\nx[stop="."]: /.+/', "a b.!"),
        ('start: x "!"\nx[capture, stop="."]: /.+/', "a b.!"),
        ('start: x\nx[stop=""]: /[a-z ]+/', "a b"),
        ('start: x "!"\nx[temperature=0.5]: /[a-z ]+/', "a b!"),
    ],
)
async def test_stop_ends_a_rule_and_temperature_is_ignored(writer, grammar, text):
    compiled = await writer.compile(grammar=grammar)
    assert writer.accepts(compiled, text)
    assert not writer.accepts(compiled, f"{text}.!")
