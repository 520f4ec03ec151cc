import calendar
import ipaddress
import json
import re
from contextlib import suppress
from datetime import date, datetime
from itertools import product
from random import Random

import pytest
from pydantic import UUID4, TypeAdapter

from asyncspec.guides.schema.formats import FORMATS
from asyncspec.guides.schema.patterns import read_pattern
from asyncspec.types.errors import RequestError
from tests.guides.schema.grammar import Grammar

TEXTS = ["".join(letters) for size in range(1, 4) for letters in product('ab"\\', repeat=size)]
ATOMS = ["a", "b", '"', r"\\", ".", "[^a]", '[^"]', r"[^\\b]", r"\w", r"\W", "^", "$", r"\b", r"\B"]


def search(source, text):
    return read_pattern(source).search(text, lambda _: None)


def random_pattern(random, depth=3):
    if not depth:
        return random.choice(ATOMS)
    form = random.choice(["{}{}", "{}{}", "(?:{}|{})", "(?:{})*{}", "{}(?:{}){{1,2}}", "(?={}){}", "{}(?!{})"])
    return form.format(*(random_pattern(random, random.randrange(depth)) for _ in range(2)))


@pytest.mark.slow
def test_random_patterns_and_their_negations_agree_with_python():
    random = Random(0)
    for _ in range(50):
        source = random_pattern(random)
        matching = [text for text in TEXTS if re.search(source, text)]
        assert [text for text in TEXTS if search(source, text)] == matching, source
        others = [text for text in TEXTS if text not in matching]
        for schema, wanted in ({"pattern": source}, matching), ({"not": {"pattern": source}}, others):
            admitted = []
            with suppress(RequestError):
                admitted = list(filter(Grammar({"type": ["string", "null"]} | schema).admits, TEXTS))
            assert admitted == wanted, schema


@pytest.mark.parametrize(
    ("source", "matching", "other"),
    [
        (r"^a$", "a", "a\n"),
        (r"^\d$", "3", "\u0663"),
        (r"^\W$", "é", "e"),
        (r"^\s$", "\u3000", "\x85"),
        (r"^.$", "🦊", "\r"),
        (r"^[^]$", "\n", ""),
        (r"^[\w-.]+$", "a-.", "a,"),
        (r"^[[a&&b]$", "&", "c"),
        (r"^\p{Lu}\u00e9\ud83e\udd8a\x41\cJ$", "Éé🦊A\n", "éé🦊A\n"),
        (r"^(?<name>a{,2}){2}\/$", "a{,2}a{,2}/", "aa/"),
        (r"(?i)^[^b]c$", "aC", "Bc"),
        (r"^a|b$", "ax", "xa"),
    ],
)
def test_patterns_mean_what_they_do_in_ecmascript(source, matching, other):
    grammar = Grammar({"type": "string", "pattern": source})
    assert search(source, matching) and grammar.admits(matching)
    assert not search(source, other) and not grammar.admits(other)


def test_whitespace_that_python_disputes_is_never_written():
    for source, text in (r"^\s$", "\ufeff"), (r"^\S$", "\x85"), (r"^\S$", "\x1c"):
        assert search(source, text) and not re.search(source, text)
        assert not Grammar({"type": "string", "pattern": source}).admits(text)


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date-time", "2024-02-29T23:59:59.5+01:00", "2023-02-29T00:00:00Z"),
        ("time", "08:30:00Z", "24:00:00Z"),
        ("duration", "P1DT2H", "PT"),
        ("email", "a.b+c@example.org", "a..b@example.org"),
        ("idn-email", "é@example.org", "é"),
        ("hostname", "a-1.example", "-a.example"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
        ("uri", "https://u@[::1]:80/a%20b?c=d#e", "/relative"),
        ("uri-reference", "../a:b?c", "a b"),
        ("iri", "https://example.org/語", "語"),
        ("iri-reference", "語", "<語>"),
        ("uri-template", "/users/{id}{?a,b}", "/users/{id"),
        ("json-pointer", "/a~1b/0", "/a~"),
        ("relative-json-pointer", "1/a", "01"),
        ("regex", r"^(\d|[a-z_]){2,10}$", "\\"),
    ],
)
def test_formats_are_enforced(name, good, bad):
    grammar = Grammar({"type": "string", "format": name})
    assert grammar.admits(good) and not grammar.admits(bad)


@pytest.mark.parametrize(
    ("name", "parse"),
    [
        ("date", date.fromisoformat),
        ("date-time", datetime.fromisoformat),
        ("uuid4", TypeAdapter(UUID4).validate_python),
        ("ipvanyaddress", ipaddress.ip_address),
        ("ipv4", ipaddress.IPv4Address),
        ("ipv6", ipaddress.IPv6Address),
        ("regex", re.compile),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_other_parsers_read_sampled_formats(name, parse):
    samples = Grammar({"type": "string", "format": name}).samples(Random(0), 40, length=100)
    assert len([parse(json.loads(text)) for text in samples]) > 20


def test_leap_days_fall_in_leap_years():
    years = [year for year in range(10_000) if re.match(FORMATS["date"], f"{year:04}-02-29")]
    assert years == list(filter(calendar.isleap, range(1, 10_000)))
