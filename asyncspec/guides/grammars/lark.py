"""Whitespace, a regex and a choice, in llguidance's dialect of Lark."""

import json

from llguidance import regex_to_lark

from asyncspec.types.errors import RequestError

# Allows any usual layout, because forcing one makes answers worse. It is bounded so that a reply cannot go on writing
# whitespace for ever.
DEFAULT_WHITESPACE = r" |(\r?\n){1,2}[ \t]{0,40}"


def whitespace_regex(pattern: str | None) -> str:
    r"""The pattern as a Lark regex, in which `\s` means only JSON's four whitespace characters."""
    if pattern is None:
        return DEFAULT_WHITESPACE
    return regex_to_lark(pattern, "s").replace(r"\r\f\v]", r"\r]") or "()"


def regex_grammar(regex: str) -> str:
    return f"start: /{regex_to_lark(regex, 'd') or '()'}/\n"


def choice_grammar(choices: list[str]) -> str:
    if not choices:
        raise RequestError("choice needs at least one string.", "choice")
    return f"start: CHOICE\nCHOICE: {' | '.join(map(literal, choices))}\n"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
