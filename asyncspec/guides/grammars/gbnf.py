"""llama.cpp's GBNF as Lark.

GBNF reads characters, and llguidance reads lexemes, which are quick but greedy: `[ \\n]*` takes the line end that a
`"\\n"` after it needs. So a part becomes a lexeme only if no character that could extend it could also follow it.
"""

import re
from collections import defaultdict
from collections.abc import Callable

from llguidance.gbnf_to_lark import (
    AlternativeNode,
    ASTNode,
    GrammarParser,
    LiteralNode,
    RegexNode,
    RepetitionNode,
    RuleRefNode,
    SequenceNode,
)

from asyncspec.guides.grammars.lark import literal
from asyncspec.types.errors import RequestError

Chars = frozenset[str]

_EMPTY: Chars = frozenset([""])  # a part's first characters include this if it can match the empty text
_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
_WIDE_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|U0010[0-9a-fA-F]{4}|.)")
_ESCAPE = re.compile(r"\\(x..|.)")
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}
_OPEN_TEXT = 100  # a lexeme that this many characters can extend is open text, too slow to parse singly


def is_gbnf(text: str) -> bool:
    return _RULE.search(text) is not None


def to_lark(text: str) -> str:
    text = _WIDE_ESCAPE.sub(_plain_character, text)
    try:
        rules = {name: rule.alternatives.simplify() for name, rule in GrammarParser().parse(text).items()}
    except Exception as error:  # the parser raises plain Exception
        raise RequestError(f"The GBNF grammar is not valid: {error}.", "grammar") from None
    if missing := {"root"}.union(*map(_references, rules.values())) - rules.keys():
        raise RequestError(f"The GBNF grammar has no rule named {min(missing)!r}.", "grammar")
    # The alphabet need not be all of Unicode: two overlapping ranges always share an end of one of them, and every end
    # is either below 256 or a character of the grammar's text.
    return _Writer(rules, frozenset([*map(chr, range(256)), *text])).write()


class _Writer:
    def __init__(self, rules: dict[str, ASTNode], alphabet: Chars) -> None:
        self._rules = rules
        self._alphabet = alphabet
        # Rules are renamed by number, because Lark is stricter about names than GBNF.
        self._numbers = {name: number for number, name in enumerate(rules)}
        self._lexemes: dict[str, str] = {}  # each lexeme's name, by its definition
        self._classes: dict[str, Chars] = {}
        # By rule name: the characters that can start a match, extend a whole match, and follow one. Only rules that
        # lead to no recursion are in `_extending`.
        self._firsts: dict[str, Chars] = dict.fromkeys(rules, frozenset())
        self._extending: dict[str, Chars] = {}
        self._following: dict[str, Chars] = defaultdict(frozenset)

        known = None
        while known != self._firsts:
            known = dict(self._firsts)
            for name, node in reversed(rules.items()):
                self._firsts[name] = self._first(node)
        while ready := [name for name in rules if name not in self._extending and self._is_regular(rules[name])]:
            self._extending |= {name: self._extends(rules[name]) for name in ready}

    def write(self) -> str:
        start = self._parsed(RuleRefNode("root"), frozenset())
        known = None
        while known != self._following:
            known = dict(self._following)
            lines = [f"r{self._numbers[name]}: {self._parsed(self._rules[name], known[name])}" for name in known]
        lines += [f"R{self._numbers[name]}: {self._lexed(self._rules[name])}" for name in self._extending]
        lines += [f"{name}: {definition}" for definition, name in self._lexemes.items()]
        return "\n".join([f"start: {start}", *lines, ""])

    def _parsed(self, node: ASTNode, following: Chars) -> str:
        """The node as part of a rule, where `following` may come after it."""
        if self._can_be_lexeme(node, following):
            return self._lexemes.setdefault(self._lexed(node), f"L{len(self._lexemes)}")
        match node:
            case RuleRefNode(name):
                self._following[name] |= following
                return f"r{self._numbers[name]}"
            case SequenceNode(nodes):
                parts = []
                for part in reversed(nodes):
                    parts.append(self._parsed(part, following))
                    following = _then(self._first(part), following)
                return " ".join(reversed(parts)) or '""'
            case RepetitionNode(part, _, most) if most != 1:
                following |= self._first(part) - _EMPTY
        return _written(node, lambda part: self._parsed(part, following))

    def _lexed(self, node: ASTNode) -> str:
        return f"R{self._numbers[node.name]}" if isinstance(node, RuleRefNode) else _written(node, self._lexed)

    def _can_be_lexeme(self, node: ASTNode, following: Chars) -> bool:
        """Whether the node can be lexed greedily without taking characters that belong to what follows.

        Open text is an exception, for speed: it is a lexeme as long as some following character cannot extend it.
        """
        repeats = isinstance(node, RepetitionNode) and node.max_times != 1
        if not (repeats or isinstance(node, RuleRefNode)) or not self._is_regular(node):
            return False
        extending = self._extends(node)
        return not extending & following or (len(extending) > _OPEN_TEXT and not following <= extending)

    def _is_regular(self, node: ASTNode) -> bool:
        return _references(node) <= self._extending.keys()

    def _first(self, node: ASTNode) -> Chars:
        match node:
            case LiteralNode(value):
                return frozenset([_unescaped(value)[:1]])
            case RegexNode():
                regex = _class_regex(node)
                if regex not in self._classes:
                    self._classes[regex] = frozenset(filter(re.compile(regex).match, self._alphabet))
                return self._classes[regex]
            case RuleRefNode(name):
                return self._firsts[name]
            case RepetitionNode(part, 0):
                return self._first(part) | _EMPTY
            case SequenceNode(nodes):
                first = _EMPTY
                for part in nodes:
                    first = _then(first, self._first(part)) if "" in first else first
                return first
        return frozenset().union(*map(self._first, node.children()))

    def _extends(self, node: ASTNode) -> Chars:
        """The characters with which a whole match can go on, by a repetition or an optional part at its end."""
        if isinstance(node, RuleRefNode):
            return self._extending[node.name]
        found: Chars = frozenset()
        for part in reversed(node.children()):
            found |= self._extends(part)
            if isinstance(node, SequenceNode) and "" not in self._first(part):
                break
        first = self._first(node)
        is_open = "" in first or (isinstance(node, RepetitionNode) and node.min_times != node.max_times)
        return found | first - _EMPTY if is_open else found


def _written(node: ASTNode, write: Callable[[ASTNode], str]) -> str:
    match node:
        case LiteralNode(value):
            return literal(_unescaped(value))
        case RegexNode():
            return f"/{_class_regex(node)}/"
        case RepetitionNode(part, least, most):
            return f"({write(part)}){{{least},{'' if most is None else most}}}"
        case AlternativeNode(options):
            return f"({' | '.join(map(write, options))})"
    return " ".join(map(write, node.children())) or '""'


def _then(first: Chars, second: Chars) -> Chars:
    return first - _EMPTY | second if "" in first else first


def _references(node: ASTNode) -> set[str]:
    return {node.name} if isinstance(node, RuleRefNode) else set().union(*map(_references, node.children()))


def _class_regex(node: RegexNode) -> str:
    """Each character is spelled so that Rust and Python read it alike: to Rust, `&&` and `--` are operators."""
    if node.rx == ".":
        return "(?s:.)"
    negation = "^" * node.rx.startswith("[^")
    items = re.findall(r"(.)(?:-(.))?", _unescaped(node.rx[1 + len(negation) : -1]), re.DOTALL)
    spelled = (
        "-".join(f"\\x{ord(char):02x}" if ord(char) < 256 and not char.isalnum() else char for char in item if char)
        for item in items
    )
    return f"[{negation}{''.join(spelled)}]"


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda c: chr(int(c[1][1:], 16)) if c[1][1:] else _CONTROLS.get(c[1], c[1]), text)


def _plain_character(escape: re.Match[str]) -> str:
    """Replaces a Unicode escape by its character, because the parser would drop the escape's leading zeros."""
    if len(escape[1]) == 1:
        return escape[0]
    code = int(escape[1][1:], 16)
    return f"\\x{code:02x}" if code < 0x80 else chr(code)
