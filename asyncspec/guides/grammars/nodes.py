"""A user's grammar as a tree, and that tree as Lark.

A pattern is a tree of atoms, which llguidance's lexer matches. A rule is a tree of lexemes and references, which its
parser matches.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from msgspec import Struct, structs


class Atom(Struct, frozen=True):
    text: str  # in Lark: a literal, a regex or a %regex


class Chain(Struct, frozen=True, cache_hash=True):
    parts: tuple["Node", ...]


class Choice(Struct, frozen=True, cache_hash=True):
    parts: tuple["Node", ...]


class Both(Struct, frozen=True, cache_hash=True):
    parts: tuple["Node", ...]


class Not(Struct, frozen=True, cache_hash=True):
    body: "Node"


class Repeat(Struct, frozen=True, cache_hash=True):
    body: "Node"
    least: int = 0
    most: int | None = None


class Guarded(Struct, frozen=True):
    body: "Node"
    condition: str  # what follows %if


class Reference(Struct, frozen=True):
    name: str
    argument: str = ""  # of a parametric rule, with its ::


@dataclass(eq=False)
class Lexeme:
    """One use of a pattern in a rule."""

    pattern: "Node"
    name: str  # for messages
    lazy: bool = False
    schema: str = ""  # a %json, whose outline is the pattern
    ignored: "Node | None" = None  # the %ignore that may follow it
    is_comment: bool = False  # ignored text, which is meant to be greedy
    pieces: "Node | None" = None  # the rule that stands in for it, once it has been split


Node = Atom | Chain | Choice | Both | Not | Repeat | Guarded | Reference | Lexeme

EMPTY = Chain(())
ANY_TEXT, SOME_TEXT = Atom("/(?s:.*)/"), Atom("/(?s:.+)/")


@dataclass
class Grammar:
    rules: dict[str, Node]  # those that can be reached, the start first
    names: dict[Node, str] = field(default_factory=dict)  # of patterns
    options: dict[str, object] = field(default_factory=dict)  # of %llguidance
    source: str | None = None  # Lark that llguidance may be given as it is, if its lexemes are in no conflict


def joined(kind: type[Chain | Choice | Both], parts: list[Node]) -> Node:
    return parts[0] if len(parts) == 1 else kind(tuple(parts))


def children(node: Node) -> tuple[Node, ...]:
    if isinstance(node, Chain | Choice | Both):
        return node.parts
    if isinstance(node, Lexeme):
        return () if node.pieces is None else (node.pieces,)
    return () if isinstance(node, Atom | Reference) else (node.body,)


def rebuilt(node: Node, change: Callable[[Node], Node]) -> Node:
    """The node with each of its children changed."""
    if isinstance(node, Chain | Choice | Both):
        return type(node)(tuple(map(change, node.parts)))
    return structs.replace(node, body=change(node.body)) if isinstance(node, Not | Repeat | Guarded) else node


def leaves(*nodes: Node) -> Iterator[Node]:
    work, seen = list(reversed(nodes)), set()
    while work:
        if (node := work.pop()) not in seen:
            seen.add(node)
            work += reversed(children(node))
            if not children(node):
                yield node


def lexemes_in(*nodes: Node) -> list[Lexeme]:
    return [leaf for leaf in leaves(*nodes) if isinstance(leaf, Lexeme)]


def references(node: Node) -> list[str]:
    return [leaf.name for leaf in leaves(node) if isinstance(leaf, Reference)]


def text_of(node: Node) -> str | None:
    """The text of a literal that minds case."""
    if not isinstance(node, Atom) or not node.text.endswith('"'):
        return None
    return str(json.loads(re.sub(r"\\(.)", lambda escape: r"\u00" if escape[1] == "x" else escape[0], node.text)))


def write(rules: dict[str, Node], start: str = "start") -> str:
    """Starts at the first rule. Names are numbers, and each pattern has its own, since Lark limits nesting.

    With another name for the start, no name is that of another grammar's, so it can be part of one.
    """
    own = "" if start == "start" else f"_{start}"
    names: dict[Node, str] = {Reference(name): f"r{number}{own}" for number, name in enumerate(rules)}
    used = (leaf for leaf in leaves(*rules.values()) if isinstance(leaf, Reference))
    parametric = {reference.name for reference in used if reference.argument}
    work = [(names[Reference(name)] + "::_" * (name in parametric), node) for name, node in rules.items()]

    def named(key: Node, prefix: str, node: Node, attributes: str = "") -> str:
        if key not in names:
            names[key] = f"{prefix}{len(names)}{own.upper() if prefix.isupper() else own}"
            work.append((names[key] + attributes, node))
        return names[key]

    def in_pattern(node: Node) -> str:
        return node.text if isinstance(node, Atom) else named(node, "T", node)

    def in_rule(node: Node) -> str:
        match node:
            case Reference(name, argument):
                return names[Reference(name)] + argument
            case Lexeme(pattern, lazy=lazy, schema=schema, pieces=pieces):
                if pieces is not None:
                    if text_of(pattern):  # unused, but the search for an ending takes its moves from the literals
                        named(pattern, "T", pattern)
                    return named(node, "r", pieces)
                return named(node, "r", pattern, "[lazy]") if lazy else schema or in_pattern(pattern)
        return f"({_expression(node, in_rule)})" if isinstance(node, Choice | Repeat) else _expression(node, in_rule)

    lines = [f"{start}: r0{own}"]
    for head, node in work:  # grows as names are given
        lines.append(f"{head}: {_expression(node, in_pattern if head[0] == 'T' or head[-1] == ']' else in_rule)}")
    return "\n".join(lines) + "\n"


def _expression(node: Node, part: Callable[[Node], str]) -> str:
    match node:
        case Chain(()) | Repeat(_, _, 0):
            return '""'
        case Chain(parts) | Choice(parts) | Both(parts):
            return {Chain: " ", Choice: " | ", Both: " & "}[type(node)].join(map(part, parts))
        case Not(body):
            return f"~{part(body)}"
        case Repeat(body, least, most):
            return (f"({part(body)})" if isinstance(body, Chain) else part(body)) + count(least, most)
        case Guarded(body, condition):
            return f"{part(body)} %if {condition}"
    return part(node)


def count(least: int, most: int | None) -> str:
    signs = {(0, None): "*", (1, None): "+", (0, 1): "?", (least, least): f"{{{least}}}"}
    return signs.get((least, most), f"{{{least},{'' if most is None else most}}}")
