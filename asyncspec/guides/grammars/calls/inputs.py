"""A user's grammar for the input of a tool, as the rule of a string in a call.

Between quotes, each character that JSON escapes gives way to its escape. A raw string is the text itself, which must
then not hold the tag that ends it. Either way the end of the string is part of the grammar when that is made exact, so
no lexeme runs past it.
"""

import json
from dataclasses import replace
from functools import cache

from asyncspec.guides.grammars.conflicts import Neighbours
from asyncspec.guides.grammars.exact import Rules, exact_rules
from asyncspec.guides.grammars.json_text.builder import Builder
from asyncspec.guides.grammars.json_text.strings import character
from asyncspec.guides.grammars.lark import literal
from asyncspec.guides.grammars.nodes import (
    ANY_TEXT,
    SOME_TEXT,
    Atom,
    Both,
    Chain,
    Choice,
    Grammar,
    Lexeme,
    Node,
    Not,
    Reference,
    joined,
    lexemes_in,
    rebuilt,
    text_of,
    write,
)
from asyncspec.guides.grammars.patterns import is_character, opened, opening, repeated_options, takes_in
from asyncspec.guides.schema.patterns.tree import LAST, chars
from asyncspec.types.errors import RequestError
from asyncspec.types.format import CallFormat

_HAS_ESCAPE = Chain((ANY_TEXT, Atom(r'/["\\\x00-\x1f]/'), ANY_TEXT))
_NOT_ASCII = Atom(r"/[^\x00-\x7f]/")
# Each text in just one spelling, which every escaped pattern has. Another could slip past a negation.
_AS_DUMPED = Atom(r'/([^"\\\x00-\x1f]|\\["\\bfnrt]|\\u00(0[0-7bef]|1[0-9a-f]))*/')


def input_rule(grammar: Grammar, form: CallFormat, builder: Builder) -> str:
    """From the opening quote, if there is one, to the closing quote or tag. Raises RequestError."""
    ending = form.raw_ending or '"'

    def in_string(rules: Rules) -> Rules:
        for lexeme in lexemes_in(*rules.values()):
            if lexeme.schema:
                raise RequestError("%json is not supported here; use a function tool for JSON.")
            lexeme.pattern = lexeme.pattern if form.raw_ending else _escaped(lexeme.pattern)
        end = Lexeme(Atom(literal(ending)), "end of the input")
        return {"last part": Chain((Reference(next(iter(rules))), end))} | rules

    rules = exact_rules(_without_comments(grammar), in_string)
    if form.raw_ending:
        _keep_out(ending.lstrip(), rules)
    name = builder.reserve()
    builder.include(write(rules, name))
    return name if form.raw_ending and form.parameters else builder.rule(f"{literal(ending)} {name}")


def _without_comments(grammar: Grammar) -> Grammar:
    """Ignored text with an open end, such as `#.*`, would run on into an escape or a tag. An input can do without."""

    def change(node: Node) -> Node:
        if not isinstance(node, Lexeme) or node.ignored is None:
            return rebuilt(node, change)
        options = repeated_options(node.ignored)
        kept = [one for one in options if is_character(one) or not _meet(one, Chain((one, SOME_TEXT)))]
        return node if kept == options else replace(node, ignored=joined(Choice, kept) if kept else None)

    return replace(grammar, rules={name: change(node) for name, node in grammar.rules.items()})


@cache
def _escaped(pattern: Node) -> Node:
    """Matches the pattern's texts as they stand in a JSON string."""
    if (text := text_of(pattern)) is not None:
        return Atom(literal(json.dumps(text, ensure_ascii=False)[1:-1]))
    if isinstance(pattern, Not):
        return Both((_AS_DUMPED, Not(_escaped(pattern.body))))
    if not isinstance(pattern, Atom):
        return rebuilt(pattern, _escaped)
    if not _meet(pattern, _HAS_ESCAPE):
        return pattern
    parts = opened(pattern)
    if parts is None:
        raise RequestError(f"{pattern.text[:60]} cannot be enforced within a JSON string.")
    if not isinstance(parts, Atom):
        return _escaped(parts)
    known = [(code, code) for code in range(0x80) if opening(pattern) >> code & 1]
    if takes_in(pattern, _NOT_ASCII):
        return Atom(f"/{character(chars([*known, (0x80, LAST)]))}/")
    others = [Both((pattern, _NOT_ASCII))] * _meet(pattern, _NOT_ASCII)
    return joined(Choice, [Atom(f"/{character(chars(known))}/"), *others])


def _keep_out(tag: str, rules: Rules) -> None:
    """Only the last lexeme may hold the tag, and at its end. One that could be spelt across two is refused."""
    neighbours = Neighbours(rules)
    for lexeme in neighbours.lexemes:
        following = neighbours.bytes_after(lexeme)
        for cut in range(1, len(tag)):
            start = Chain((ANY_TEXT, Atom(literal(tag[:cut]))))
            if following & opening(Atom(literal(tag[cut:]))) and _meet(lexeme.pattern, start):
                raise RequestError(
                    f"The grammar's {lexeme.name} and what follows it could spell {tag}, which ends a string in this "
                    "model's calls."
                )
        with_tag = Chain((ANY_TEXT, Atom(literal(tag)), ANY_TEXT if following else SOME_TEXT))
        if _meet(lexeme.pattern, with_tag):
            lexeme.pattern = Both((lexeme.pattern, Not(with_tag)))
            if not opening(lexeme.pattern):
                raise RequestError(
                    f"The grammar's {lexeme.name} needs {tag}, which ends a string in this model's calls."
                )


def _meet(one: Node, other: Node) -> bool:
    """Whether some text may match both."""
    return bool(opening(Both((one, other))))
