"""Reads a user's Lark. llguidance offers no tree, but it checks the syntax, so this reader need not."""

import json
import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from asyncspec.guides.grammars.nodes import (
    EMPTY,
    SOME_TEXT,
    Atom,
    Both,
    Chain,
    Choice,
    Grammar,
    Guarded,
    Lexeme,
    Node,
    Not,
    Reference,
    Repeat,
    joined,
    lexemes_in,
    rebuilt,
    references,
    text_of,
)
from asyncspec.guides.grammars.regexes import bracket, regex_atom, span, to_rust
from asyncspec.types.errors import RequestError

_TOKEN = re.compile(
    r"""(?P<space>[ \t]+|(?:\#|//).*)|"(?:\\.|[^"\\\n])*"i?|/(?P<regex>(?:\\.|[^/\\])+)/(?P<flags>[imslux]*)
    |(?P<json>%(?:json|regex|llguidance))\s*|%[a-z]+|!?[_?]?[a-z][_a-z0-9-]*|_?[A-Z][_A-Z0-9-]*
    |0[xX][0-9a-fA-F]+|[0-9]+|::|\.\.|->|\n|.""",
    re.VERBOSE,
)
_ENDS_OF_CHAIN = {"\n", "|", "->", "}", ")", "]", "&", "%if"}
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}

_DECIMAL, _EXPONENT = r"(\d+\.\d*|\.\d+)", r"[eE][+-]?\d+"
_FLOAT = rf"({_DECIMAL}({_EXPONENT})?|\d+{_EXPONENT})"
COMMON = {
    "DIGIT": r"\d",
    "HEXDIGIT": r"[\da-fA-F]",
    "INT": r"\d+",
    "DECIMAL": _DECIMAL,
    "_EXP": _EXPONENT,
    "FLOAT": _FLOAT,
    "NUMBER": rf"(\d+|{_FLOAT})",
    "ESCAPED_STRING": r'"(\\.|[^"\\])*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": r"[a-zA-Z_][a-zA-Z_\d]*",
    "WS_INLINE": r"[\t ]+",
    "WS": r"[\t\n\f\r ]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\n|\r\n)+",
    "SH_COMMENT": "#.*",
    "CPP_COMMENT": "//.*",
    "SQL_COMMENT": "--.*",
    "C_COMMENT": r"/\*([^*]|\*+[^*/])*\*+/",
}
COMMON |= {f"SIGNED_{name}": f"[+-]?{COMMON[name]}" for name in ("INT", "FLOAT", "NUMBER")}

# How each type of JSON value starts and ends, which is all that its neighbours can meet.
_OUTLINES = {"object": r"\{\}", "array": r"\[\]", "string": '""', "boolean": "true|false", "null": "null"}
_OUTLINES |= {"integer": r"-?\d+", "number": rf"-?\d+(\.\d+)?({_EXPONENT})?"}


def respelled(text: str) -> str:
    """The grammar with its regexes in Rust's spelling."""
    return "".join(token for token, _ in _tokens(text))


def read_lark(text: str) -> Grammar:
    """`text` is respelled, and llguidance can compile it."""
    return _Reader(text).grammar()


def _tokens(text: str, *, respell: bool = True) -> Iterator[tuple[str, bool]]:
    """Each token, and whether it is more than space or a comment."""
    at = 0
    while found := _TOKEN.match(text, at):
        token, at = found[0], found.end()
        if found["json"]:
            try:
                at = json.JSONDecoder().raw_decode(text, at)[1]
            except ValueError:
                at = len(text)
            token = text[found.start() : at]
        elif found["regex"] and respell:
            flags = f"(?{found['flags']})" if found["flags"] else ""
            token = regex_atom(to_rust(flags + found["regex"], "grammar") or "()").text
        elif token == "<":
            raise RequestError("A grammar describes text, so it cannot name tokens as <...>.", "grammar")
        yield token, not found["space"]


class _Reader:
    def __init__(self, text: str) -> None:
        self._text: str | None = text
        self._tokens = ["", "\n", *reversed([token for token, counts in _tokens(text, respell=False) if counts])]
        self._definitions: dict[str, Node] = {}  # of rules and terminals
        self._lazy: set[str] = set()
        self._stops: dict[Node, Node] = {}  # by the reference to its rule
        self._ignored: dict[str, list[Node]] = {}  # by scope
        self._options: dict[str, object] = {}
        self._scope = ""  # ends each name within a %lark { }
        self._pattern: Callable[[str], Node] = cache(lambda name: self._resolved(self._definitions[name]))
        self._names: dict[Node, str] = {}

    def grammar(self) -> Grammar:
        self._statements()
        work, rules = ["start"], {}
        for name in work:
            if name not in rules:
                rules[name] = self._rule(self._definitions[name]) if name not in self._lazy else self._lazy_lexeme(name)
                work += references(rules[name])
                ignored = [self._resolved(node) for node in self._ignored.get(name.partition("@")[2], [])]
                for lexeme in lexemes_in(rules[name]) if ignored else ():
                    lexeme.ignored = joined(Choice, ignored)
        return Grammar(rules, self._names, self._options, self._text)

    def _rule(self, node: Node) -> Node:
        match node:
            case Atom(text) if text.startswith("%json"):
                return json_lexeme(json.loads(text[5:]), text, "%json")
            case Chain(parts) if self._stops:
                # A rule has written its stop text, so the same text after it is not asked for again.
                stops = [None, *(self._stops.get(part) for part in parts)]
                return Chain(tuple(self._rule(part) for part, stop in zip(parts, stops, strict=False) if part != stop))
            case Reference(name) if name in self._lazy:
                return self._lazy_lexeme(name)
            case Reference(name) if not name.isupper():
                return node
            case Atom('""'):
                return EMPTY
            case Choice(parts) if len(words := [part for part in parts if text_of(part)]) > 1:
                # The lexer runs these as one, and there may be thousands.
                others = (self._rule(part) for part in parts if not text_of(part))
                return joined(Choice, [Lexeme(Choice(tuple(words)), _name(words[0]) + " | ..."), *others])
            case Atom() | Reference() | Not():
                return Lexeme(self._resolved(node), _name(node))
        return rebuilt(node, self._rule)

    def _lazy_lexeme(self, name: str) -> Lexeme:
        pattern = self._pattern(name)
        shortest = Both((pattern, Not(Chain((pattern, SOME_TEXT)))))
        self._names[shortest] = name
        return Lexeme(shortest, name, lazy=True)

    def _resolved(self, node: Node) -> Node:
        pattern = self._pattern(node.name) if isinstance(node, Reference) else rebuilt(node, self._resolved)
        if isinstance(node, Reference | Atom):
            self._names[pattern] = _name(node)
        return pattern

    def _statements(self) -> None:
        while (token := self._tokens.pop()) not in ("", "}"):
            if token == "%ignore":
                self._ignored.setdefault(self._scope[1:], []).append(self._choice())
            elif token == "%import":
                self._import()
            elif token.startswith("%llguidance"):
                self._options |= json.loads(token.removeprefix("%llguidance"))
            elif token != "\n":
                self._definition(token.lstrip("!?") + self._scope)

    def _import(self) -> None:
        words = [word for word in self._until("\n", "}") if word.isupper() or word == "->"]
        for name, alias in [(words[0], words[2])] if "->" in words else zip(words, words, strict=True):
            self._definitions[alias + self._scope] = regex_atom(to_rust(COMMON[name], "grammar"))

    def _definition(self, name: str) -> None:
        suffix: list[Node] = []
        while (token := self._tokens.pop()) != ":":
            if token == "max_tokens":
                advice = "Bound the text with a count, as in /.{0,20}/"
                raise RequestError(
                    f"The grammar's {name} has max_tokens=, which is not supported. {advice}.", "grammar"
                )
            if token in ("stop", "temperature"):
                self._text = None  # llguidance is not given these, since they keep its parser from going back
            if token in ("lazy", "suffix", "stop"):
                suffix += [self._atom()] if self._skip("=") else []
                self._lazy |= {name} if token != "stop" or suffix != [Atom('""')] else set()
                self._stops |= {Reference(name): suffix[-1]} if token == "stop" else {}
        self._definitions[name] = joined(Chain, [self._choice(), *suffix])

    def _choice(self) -> Node:
        options = [self._option()]
        while True:
            line_ends = 0
            while self._skip("\n"):
                line_ends += 1
            if not self._skip("|"):
                self._tokens += ["\n"] * line_ends
                return joined(Choice, options)
            options.append(self._option())

    def _option(self) -> Node:
        chains: list[Node] = []
        while not chains or self._skip("&"):
            parts = []
            while self._tokens[-1] not in _ENDS_OF_CHAIN:
                parts.append(self._counted(self._atom()))
            chains.append(joined(Chain, parts))
        if self._skip("->"):
            self._tokens.pop()
        option = joined(Both, chains)
        return Guarded(option, self._call()) if self._skip("%if") else option

    def _counted(self, node: Node) -> Node:
        if self._tokens[-1] in _COUNTS:
            return Repeat(node, *_COUNTS[self._tokens.pop()])
        if self._tokens[-1] == "~" and self._tokens[-2].isdigit():
            self._tokens.pop()
            least = int(self._tokens.pop())
            return Repeat(node, least, int(self._tokens.pop()) if self._skip("..") else least)
        if self._skip("{"):
            first, comma, last = "".join(self._until("}")).partition(",")
            self._tokens.pop()
            return Repeat(node, int(first or 0), int(last or first) if last or not comma else None)
        return node

    def _atom(self) -> Node:
        token = self._tokens.pop()
        if token == "~":
            return Not(self._atom())
        if token in ("(", "["):
            body = self._choice()
            self._tokens.pop()
            body = Choice((body,)) if isinstance(body, Guarded) else body  # a choice keeps its brackets
            return body if token == "(" else Repeat(body, 0, 1)
        if token == "%lark":
            self._tokens.pop()
            outer, self._scope = self._scope, f"@{len(self._tokens)}"
            start = Reference("start" + self._scope)
            self._statements()
            self._scope = outer
            return Chain((start, Atom("/()/")))  # the outer %ignore follows this empty lexeme
        if self._skip(".."):
            first, last = (ord(text_of(Atom(end)) or "") for end in (token, self._tokens.pop()))
            return regex_atom(bracket(span(first, last)))
        if token[0] in '"/%':
            return Atom(token)
        return Reference(token + self._scope, "::" + self._call() if self._skip("::") else "")

    def _call(self) -> str:
        """A parametric rule's argument or condition: a word, and its brackets if it is a function."""
        text = self._tokens.pop()
        is_function = text[0].isalpha() and self._tokens[-1] == "("
        while is_function and (text[-1] != ")" or text.count("(") > text.count(")")):
            text += self._tokens.pop()
        return text

    def _until(self, *ends: str) -> Iterator[str]:
        while self._tokens[-1] not in ends:
            yield self._tokens.pop()

    def _skip(self, token: str) -> bool:
        return self._tokens[-1] == token and bool(self._tokens.pop())


def _name(node: Node) -> str:
    if isinstance(node, Reference):
        return node.name.partition("@")[0]
    return node.text[:60] if isinstance(node, Atom) else "~"


def json_lexeme(schema: Any, rule: str, name: str) -> Lexeme:
    """A JSON value, which `rule` matches. Its pattern has only what its neighbours can run into."""
    return Lexeme(regex_atom("|".join(_OUTLINES[kind] for kind in _json_types(schema))), name, schema=rule)


def _json_types(schema: Any) -> list[str]:
    if not isinstance(schema, dict):
        return list(_OUTLINES)
    if kinds := schema.get("type"):
        return ([kinds] if isinstance(kinds, str) else kinds) + ["null"] * (schema.get("nullable") is True)
    if values := [schema["const"]] if "const" in schema else schema.get("enum"):
        names = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer", float: "number"}
        return sorted({names.get(type(value), "null") for value in values})
    options = schema.get("anyOf") or schema.get("oneOf")
    return [kind for option in options for kind in _json_types(option)] if options else list(_OUTLINES)
