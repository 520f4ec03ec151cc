"""Clues for the search for an ending. In `.*foo` no byte seems to help until all of foo is there."""

import contextlib
import json
import re
from collections.abc import Iterator

from asyncspec.guides.budget.search import Search
from asyncspec.guides.grammars.lark import regex_grammar
from asyncspec.guides.positions.matcher import new_matcher
from asyncspec.guides.positions.vocabulary import byte_vocabulary
from asyncspec.types.errors import GuideError

_MAX_PHRASES = 64
_STRING = r'"(?:\\.|[^"\\])*"'
_ANY_TEXT = re.compile(r"(?<!\\)(?:\.|\[\\s\\S\])[*+]\??")
_REGEX_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|[*+]\??|,\}|\.")
_FEWEST = {"*": "{0}", "+": "", ",": "}", ".": r"\."}  # by a part's first character


def phrases_of(grammar: str) -> list[bytes]:
    """A match of each pattern in a Lark grammar, as it would stand in the reply."""
    if "%json" in grammar:
        patterns = [json.loads(text) for text in re.findall(f'"pattern": ({_STRING})', grammar)]
        phrases = [json.dumps(sample, ensure_ascii=False)[1:-1] for sample in _samples(patterns)]
    else:
        parts = re.findall(rf"({_STRING})|/((?:\\.|[^/\\\n])+)/", grammar)
        phrases = list(_samples([regex or re.sub(r"[^\w\\]", _hex, literal[1:-1]) for literal, regex in parts]))
    return [phrase.encode() for phrase in dict.fromkeys(phrases) if len(phrase) > 1]


def _hex(character: re.Match[str]) -> str:
    return f"\\x{{{ord(character[0]):x}}}"


def _samples(patterns: list[str]) -> Iterator[str]:
    """Of each pattern and each part between wildcards. With repeats at their fewest, a search cannot wander."""
    parts = [part for pattern in patterns for part in _ANY_TEXT.split(pattern)]
    for regex in list(dict.fromkeys(patterns + parts))[:_MAX_PHRASES]:
        finite = _REGEX_PART.sub(lambda part: _FEWEST.get(part[0][0], part[0]), regex)
        with contextlib.suppress(GuideError):  # a part need not be a whole regex
            sample = Search([], 1000).find(new_matcher(regex_grammar(finite), byte_vocabulary()), b"", 256)
            text = (sample or b"").decode(errors="replace")
            yield text if '"' in regex else text.replace('"', "a")  # the search tries a quote first
