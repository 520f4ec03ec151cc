"""vLLM's `structural_tag`, which is XGrammar's: free text, with tags whose contents have a form."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from asyncspec.guides.grammars.lark import literal
from asyncspec.guides.grammars.nodes import (
    ANY_TEXT,
    EMPTY,
    Atom,
    Both,
    Chain,
    Choice,
    Grammar,
    Lexeme,
    Node,
    Not,
    Reference,
    Repeat,
    rebuilt,
)
from asyncspec.guides.grammars.regexes import regex_atom, to_rust
from asyncspec.guides.grammars.user_lark import json_lexeme
from asyncspec.types.constraint import Schema
from asyncspec.types.errors import RequestError

PARAM = "structural_tag"

Word = Annotated[str, Meta(min_length=1)]
Count = Annotated[int, Meta(ge=0)]


class _Form(Struct, forbid_unknown_fields=True):
    pass


class Text(_Form, tag="const_string"):
    value: str


class AnyText(_Form, tag="any_text"):
    excludes: list[Word] = []
    max_chars: Count | None = None
    max_tokens: None = None


class Json(_Form, tag="json_schema"):
    json_schema: Schema
    style: Literal["json"] = "json"
    # XGrammar's own classes write these defaults out.
    any_order: Literal[False] = False
    max_whitespace_cnt: None = None
    excludes: tuple[()] = ()


class Regex(_Form, tag="regex"):
    pattern: str


class Rules(_Form, tag="grammar"):
    grammar: str
    syntax: Literal["ebnf", "lark"] = "ebnf"


class Sequence(_Form, tag="sequence"):
    elements: list["Form"]


class Or(_Form, tag="or"):
    elements: Annotated[list["Form"], Meta(min_length=1)]


class Repeated(_Form, tag="repeat"):
    content: "Form"
    min: Count
    max: Annotated[int, Meta(ge=-1)]  # -1 is no limit


class Optional(Repeated, tag="optional"):
    min: Literal[0] = 0
    max: Literal[1] = 1


class Star(Repeated, tag="star"):
    min: Literal[0] = 0
    max: Literal[-1] = -1


class Plus(Repeated, tag="plus"):
    min: Literal[1] = 1
    max: Literal[-1] = -1


class Tag(_Form, tag="tag"):
    begin: str
    content: "Form"
    end: str | Annotated[list[str], Meta(min_length=1)]


class _Tags(_Form, kw_only=True):
    tags: Annotated[list[Tag], Meta(min_length=1)]
    at_least_one: bool = False
    stop_after_first: bool = False


class Triggered(_Tags, tag="triggered_tags"):
    triggers: list[Word]
    excludes: list[Word] = []


class Separated(_Tags, tag="tags_with_separator"):
    separator: str


Form = (
    Text
    | AnyText
    | Json
    | Regex
    | Rules
    | Sequence
    | Or
    | Repeated
    | Optional
    | Star
    | Plus
    | Tag
    | Triggered
    | Separated
)


class _Structure(_Form):
    begin: str
    end: str
    schema: Schema | str | None = None


class _StructuralTag(_Form):
    """Either a `format`, or the older `structures` and `triggers`."""

    type: Literal["structural_tag"] = "structural_tag"
    format: Form | None = None
    structures: list[_Structure] = []
    triggers: list[Word] = []


def read_structural_tag(
    given: dict[str, Any] | str, json_rule: Callable[[Schema], str], read_grammar: Callable[[str], Grammar]
) -> Grammar:
    """`json_rule` writes the rules for a schema elsewhere, and gives the name of the first."""
    try:
        tag = msgspec.convert(_decoded(given), _StructuralTag)
        tags = [Tag(s.begin, Json(True if s.schema is None else _decoded(s.schema)), s.end) for s in tag.structures]
    except msgspec.DecodeError as error:
        raise RequestError(f"{PARAM} is not valid, or has a form that is not supported: {error}.", PARAM) from None
    if (tag.format is None) != bool(tags):
        raise RequestError(f"{PARAM} needs either format, or structures and triggers.", PARAM)
    reader = _Reader(json_rule, read_grammar)
    start = reader.node(tag.format or Triggered(tags=tags, triggers=tag.triggers), [])
    return Grammar({"start": start} | reader.rules)


def _decoded(value: Any) -> Any:
    return msgspec.json.decode(value) if isinstance(value, str) else value


class _Reader:
    def __init__(self, json_rule: Callable[[Schema], str], read_grammar: Callable[[str], Grammar]) -> None:
        self._json_rule = json_rule
        self._read_grammar = read_grammar
        self.rules: dict[str, Node] = {}

    def node(self, form: Form, ends: list[str]) -> Node:
        """`ends` are those of the tag around it, at which its free text stops."""
        match form:
            case Text(value):
                return _fixed(value)
            case AnyText(excludes, most):
                return _free_text(excludes + ends, most)
            case Json(schema):
                return json_lexeme(schema, self._json_rule(schema), "json_schema")
            case Regex(pattern):
                return Lexeme(regex_atom(to_rust(pattern, PARAM)), "regex")
            case Rules(text):
                return self._included(self._read_grammar(text))
            case Sequence(elements) | Or(elements):
                return (Choice if isinstance(form, Or) else Chain)(tuple(self.node(part, ends) for part in elements))
            case Repeated(content, least, most):
                if least > most >= 0:
                    raise RequestError(f"A repeat in {PARAM} has a min above its max.", PARAM)
                return Repeat(self.node(content, ends), least, None if most < 0 else most)
            case Tag():
                return self._any_tag([form])
            case Separated():
                tag = self._rule(self._any_tag(form.tags))
                tags = tag if form.stop_after_first else Chain((tag, Repeat(Chain((_fixed(form.separator), tag)))))
                return tags if form.at_least_one else Repeat(tags, 0, 1)
        return self._triggered(form, ends)

    def _triggered(self, form: Triggered, ends: list[str]) -> Node:
        """Free text, in which a trigger can only be the start of a tag. With `at_least_one`, a tag comes first."""
        for tag in form.tags:
            if sum(map(tag.begin.startswith, set(form.triggers))) != 1:
                raise RequestError(f"In {PARAM}, {tag.begin[:100]!r} must start with exactly one trigger.", PARAM)
        text = partial(_free_text, form.triggers + form.excludes + ends)
        rests = [self._rule(self._after_begin(tag)) for tag in form.tags]
        # Text and a tag's beginning stand side by side, so that they become one lexeme.
        first, later = (
            Choice(
                tuple(Chain((before(), _fixed(tag.begin), rest)) for tag, rest in zip(form.tags, rests, strict=True))
            )
            for before in (lambda: EMPTY, text)
        )
        if form.stop_after_first:
            return first if form.at_least_one else Choice((later, text()))
        return Chain((first if form.at_least_one else EMPTY, Repeat(later), text()))

    def _any_tag(self, tags: list[Tag]) -> Node:
        return Choice(tuple(Chain((_fixed(tag.begin), self._after_begin(tag))) for tag in tags))

    def _after_begin(self, tag: Tag) -> Node:
        ends = [tag.end] if isinstance(tag.end, str) else tag.end
        return Chain((self.node(tag.content, list(filter(None, ends))), Choice(tuple(map(_fixed, ends)))))

    def _rule(self, node: Node) -> Node:
        name = f"tag {len(self.rules)}"
        self.rules[name] = node
        return Reference(name)

    def _included(self, grammar: Grammar) -> Node:
        prefix = f"{len(self.rules)} "

        def renamed(node: Node) -> Node:
            return (
                Reference(prefix + node.name, node.argument) if isinstance(node, Reference) else rebuilt(node, renamed)
            )

        self.rules |= {prefix + name: renamed(node) for name, node in grammar.rules.items()}
        return Reference(prefix + next(iter(grammar.rules)))


def _fixed(text: str) -> Node:
    return Lexeme(Atom(literal(text)), repr(text[:60])) if text else EMPTY


def _free_text(without: list[str], most: int | None = None) -> Node:
    pattern: Node = ANY_TEXT if most is None else Repeat(Atom("/(?s:.)/"), 0, most)
    if without:
        words = Choice(tuple(Atom(literal(word)) for word in without))
        pattern = Both((pattern, Not(Chain((ANY_TEXT, words, ANY_TEXT)))))
    return Lexeme(pattern, "free text")
