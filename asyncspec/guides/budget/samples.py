"""Sample matches of a grammar's patterns, which the search for an ending tries as whole moves.

The search cannot find these a byte at a time: in `.*foo`, no byte seems to make progress until all of foo is there.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from itertools import chain

from asyncspec.guides.budget.search import EndingSearch
from asyncspec.guides.grammars.lark import regex_grammar
from asyncspec.guides.grammars.regexes import in_hex
from asyncspec.guides.positions.matcher import first_position
from asyncspec.guides.positions.vocabulary import byte_vocabulary
from asyncspec.types.errors import GuideError

_MAX_SAMPLES = 64
_STRING = r'"(?:\\.|[^"\\])*"'
_ANY_TEXT = re.compile(r"(?<!\\)(?:\.|\[\\s\\S\])[*+]\??")
_REGEX_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|[*+]\??|,\}|\.")
_MINIMAL_FORMS = {"*": "{0}", "+": "", ",": "}", ".": r"\."}  # what replaces a part, by its first character


def pattern_samples(grammar: str) -> list[bytes]:
    """A match of each pattern in a Lark grammar, as it would stand in the reply."""
    if "%json" in grammar:
        return string_samples([json.loads(text) for text in re.findall(f'"pattern": ({_STRING})', grammar)])
    return _moves(_matches(_patterns_in(grammar)))


def string_samples(patterns: list[str]) -> list[bytes]:
    """A match of each pattern, as it would stand in a JSON string."""
    return _moves(json.dumps(sample, ensure_ascii=False)[1:-1] for sample in _matches(patterns))


def input_samples(grammars: list[str]) -> list[bytes]:
    """For tools' grammars, raw and as in a JSON string. There, even a line break takes two bytes.

    A single byte counts too: in a raw string, only the tag after it shows that `.*;` has been met.
    """
    raw = [sample for grammar in grammars for sample in _matches(_patterns_in(grammar))]
    escaped = (json.dumps(text, ensure_ascii=False)[1:-1] for text in [*'\n"\t\\', *raw])
    return [sample.encode() for sample in dict.fromkeys(chain(escaped, raw)) if sample] if grammars else []


def _patterns_in(grammar: str) -> list[str]:
    parts = re.findall(rf"({_STRING})|/((?:\\.|[^/\\\n])+)/", grammar)
    return [regex or re.sub(r"[^\w\\]", lambda found: in_hex(found[0]), literal[1:-1]) for literal, regex in parts]


def _moves(samples: Iterator[str]) -> list[bytes]:
    return [sample.encode() for sample in dict.fromkeys(samples) if len(sample) > 1]


def _matches(patterns: list[str]) -> Iterator[str]:
    """A match of each pattern, and of each part of it between wildcards.

    Every unbounded repetition is first cut to its fewest, so that the search cannot get lost in it.
    """
    parts = [part for pattern in patterns for part in _ANY_TEXT.split(pattern)]
    for regex in list(dict.fromkeys(patterns + parts))[:_MAX_SAMPLES]:
        finite = _REGEX_PART.sub(lambda part: _MINIMAL_FORMS.get(part[0][0], part[0]), regex)
        with contextlib.suppress(GuideError):  # a part need not be a whole regex
            sample = EndingSearch([], [], 1000).find(first_position(regex_grammar(finite), byte_vocabulary()), b"", 256)
            text = (sample or b"").decode(errors="replace")
            # The search prefers quotes, but a letter is safer wherever the regex does not ask for one.
            yield text if '"' in regex else text.replace('"', "a")
