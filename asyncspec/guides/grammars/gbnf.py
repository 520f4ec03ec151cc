"""Reads llama.cpp's GBNF."""

import re

from llguidance import gbnf_to_lark as syntax

from asyncspec.guides.grammars.lark import literal
from asyncspec.guides.grammars.nodes import (
    EMPTY,
    Atom,
    Chain,
    Choice,
    Grammar,
    Lexeme,
    Node,
    Reference,
    Repeat,
    references,
)
from asyncspec.guides.grammars.regexes import bracket, regex_atom, span
from asyncspec.types.errors import RequestError

_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
_QUOTED = r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]'
_PART = re.compile(rf"({_QUOTED})|((?:\s|#[^\r\n]*+)++)(\|?)|(<)", re.DOTALL)
_CHARACTER = r"\\x..|\\.|."
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|U0010[0-9a-fA-F]{4}|.)")
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}


def is_gbnf(text: str) -> bool:
    return _RULE.search(text) is not None


def read_gbnf(text: str) -> Grammar:
    text = _PART.sub(_for_parser, text)
    try:
        parsed = _Parser().parse(text)
    except Exception as error:  # the parser raises plain Exception
        raise RequestError(f"The GBNF grammar is not valid: {error}.", "grammar") from None
    work, rules = ["root"], {}
    for name in work:
        if name not in parsed:
            raise RequestError(f"The GBNF grammar has no rule named {name!r}.", "grammar")
        if name not in rules:
            rules[name] = _node(parsed[name].alternatives.simplify(), name)
            work += references(rules[name])
    return Grammar(rules)


class _Parser(syntax.GrammarParser):
    def _parse_repetition(self, pos: syntax.Position, nodes: list[syntax.ASTNode]) -> syntax.Position:
        """llama.cpp lets one count follow another, as in `"a"{2}?`."""
        while (after := super()._parse_repetition(pos, nodes)) != pos:
            pos = self._skip_space(after, allow_newlines=False)
        return pos


def _for_parser(part: re.Match[str]) -> str:
    quoted, space, bar, token = part.groups()
    if token:
        raise RequestError("A grammar describes text, so it cannot name tokens as <...>.", "grammar")
    if quoted:
        return _ESCAPE.sub(_plain_character, quoted)
    # A rule goes on after a bar, so moving a bar up to the line before keeps both the rule and the line numbers.
    return bar + space


def _plain_character(escape: re.Match[str]) -> str:
    """The parser does not know an escaped dash, and would drop the leading zeros of a Unicode escape."""
    if len(escape[1]) == 1:
        return r"\x2d" if escape[1] == "-" else escape[0]
    code = int(escape[1][1:], 16)
    return f"\\x{code:02x}" if code < 0x80 else chr(code)


def _node(node: syntax.ASTNode, rule: str) -> Node:
    match node:
        case syntax.LiteralNode(value):
            text = "".join(map(_unescaped, re.findall(_CHARACTER, value, re.DOTALL)))
            if re.search("[\ud800-\udfff]", text):
                raise RequestError(f"The grammar's {rule} has a surrogate, which no text can hold.", "grammar")
            return Lexeme(Atom(literal(text)), rule)
        case syntax.RegexNode("."):
            return Lexeme(regex_atom(r"[\s\S]"), rule)
        case syntax.RegexNode("[]" | "[^]"):
            return EMPTY
        case syntax.RegexNode(regex):
            negated = regex.startswith("[^")
            ranges = re.findall(f"({_CHARACTER})(?:-({_CHARACTER}))?", regex[1 + negated : -1], re.DOTALL)
            spans = "".join(span(ord(_unescaped(first)), ord(_unescaped(last or first))) for first, last in ranges)
            return Lexeme(regex_atom(bracket(spans, negated)), rule)
        case syntax.RuleRefNode(name):
            return Reference(name)
        case syntax.RepetitionNode(body, least, most):
            return Repeat(_node(body, rule), least, most)
    kind = Choice if isinstance(node, syntax.AlternativeNode) else Chain
    return kind(tuple(_node(child, rule) for child in node.children()))


def _unescaped(char: str) -> str:
    if len(char) == 1:
        return char
    return chr(int(char[2:], 16)) if char[2:] else _CONTROLS.get(char[1], char[1])
