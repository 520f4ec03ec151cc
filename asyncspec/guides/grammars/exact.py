"""Writes a user's grammar so that llguidance matches its language, though the lexer is greedy.

Lark with no conflict is left as it is. Otherwise everything that leads to no recursion is folded into lexemes, within
which matching is exact. Then each lexeme that runs past the end of another is split into smaller ones, until none does.
That ends, since a single character runs past nothing.
"""

import json
from collections import defaultdict
from itertools import groupby

from asyncspec.guides.grammars.conflicts import Conflict, Neighbours
from asyncspec.guides.grammars.nodes import (
    Atom,
    Both,
    Chain,
    Choice,
    Grammar,
    Guarded,
    Lexeme,
    Node,
    Reference,
    Repeat,
    children,
    joined,
    leaves,
    rebuilt,
    references,
    write,
)
from asyncspec.guides.grammars.patterns import (
    ALL_BYTES,
    END,
    Bytes,
    characters,
    is_character,
    opened,
    opening,
    overlap,
    runs_past,
)
from asyncspec.types.errors import RequestError

_MAX_ADDED_LEXEMES = 2000
_MAX_PIECES = 16  # a longer chain or choice is split in halves, of which one can often stay whole
_BLANKS = b" \t\r\n"


def exact_lark(grammar: Grammar) -> str:
    _check_rules_end(grammar.rules)
    rules = grammar.rules
    if grammar.source is not None:
        neighbours = Neighbours(rules)
        if _can_stay(grammar, neighbours):
            return grammar.source
        rules = _with_ignored_text(grammar, neighbours)
    try:
        rules = _without_conflicts(_Folder(rules, grammar.names, fold_lazy=False).folded(), grammar.names)
    except RequestError:
        if not any(isinstance(leaf, Lexeme) and leaf.lazy for leaf in leaves(*rules.values())):
            raise
        rules = _without_conflicts(_Folder(rules, grammar.names, fold_lazy=True).folded(), grammar.names)
    return write(rules) + (f"%llguidance {json.dumps(grammar.options)}\n" if grammar.options else "")


def _check_rules_end(rules: dict[str, Node]) -> None:
    def ends(node: Node) -> bool:
        if isinstance(node, Reference):
            return node.name not in endless
        if isinstance(node, Lexeme) and not opening(node.pattern):
            raise RequestError(f"The grammar's {node.name} matches no text.", "grammar")
        parts = list(map(ends, children(node)))
        return any(parts) if isinstance(node, Choice) else all(parts) or (isinstance(node, Repeat) and not node.least)

    endless, before = dict(reversed(rules.items())), 0
    while len(endless) != before:
        before = len(endless)
        for name in list(endless):
            if ends(rules[name]):
                del endless[name]
    if endless:
        raise RequestError(f"The grammar's rule {next(iter(endless))} never ends, so it matches no text.", "grammar")


def _can_stay(grammar: Grammar, neighbours: Neighbours) -> bool:
    """With %ignore, a conflict is harmless if a blank settles it: `a from` and not `afrom`, as in any language."""
    ignores = {lexeme.ignored for lexeme in neighbours.lexemes if lexeme.ignored is not None}
    if not ignores:
        return not any(neighbours.conflicts())
    ignored = joined(Choice, list(ignores))
    blanks = sum(1 << byte for byte in _BLANKS if opening(Both((ignored, characters(1 << byte)))))
    if not blanks or any(neighbours.conflicts(blanks)):
        return False
    for pattern in {lexeme.pattern for lexeme in neighbours.lexemes}:
        shared = opening(pattern) & opening(ignored) & ALL_BYTES
        if shared and (shared & blanks or overlap(pattern, ignored) or runs_past(ignored, pattern, blanks)):
            return False
    # Without recursion it costs nothing to be exact there too, but a comment must not end before its line does.
    has_comments = opening(ignored) & ALL_BYTES & ~sum(1 << byte for byte in _BLANKS + b"\f\v") & (1 << 128) - 1
    is_regular = next(iter(grammar.rules)) in _Folder(grammar.rules, {}, fold_lazy=False).patterns
    return bool(has_comments) or not is_regular or not any(neighbours.conflicts())


def _with_ignored_text(grammar: Grammar, neighbours: Neighbours) -> dict[str, Node]:
    """The rules with their %ignore written out, which would else apply between the pieces of a lexeme."""
    most = 1 if grammar.options.get("ignore_once") else None
    # As with %ignore, nothing follows a lexeme that can only be last, so that the reply ends there.
    followed = {lexeme.pattern for lexeme in neighbours.lexemes if neighbours.following[lexeme]}

    def gap(lexeme: Lexeme) -> list[Node]:
        return [] if lexeme.ignored is None else [Lexeme(Repeat(lexeme.ignored, 0, most), "%ignore")]

    def spaced(node: Node) -> Node:
        if isinstance(node, Lexeme) and node.pattern in followed:
            return joined(Chain, [node, *gap(node)])
        return rebuilt(node, spaced)

    rules = {name: spaced(node) for name, node in grammar.rules.items()}
    if grammar.options.get("allow_initial_skip") and neighbours.lexemes:
        return {"": Chain((*gap(neighbours.lexemes[0]), Reference("start")))} | rules
    return rules


class _Folder:
    def __init__(self, rules: dict[str, Node], names: dict[Node, str], *, fold_lazy: bool) -> None:
        self._rules = rules
        self._names = names
        self._fold_lazy = fold_lazy  # a folded lazy lexeme still stops at its first match, but stops no other
        self.patterns: dict[str, Node] = {}  # of the rules that lead to no recursion
        before = None
        while before != len(self.patterns):
            before = len(self.patterns)
            for name, node in reversed(rules.items()):
                if name not in self.patterns and self._is_regular(node):
                    self.patterns[name] = self._pattern(node)
                    names.setdefault(self.patterns[name], name)

    def folded(self) -> dict[str, Node]:
        work, rules = [next(iter(self._rules))], {}
        for name in work:
            if name not in rules:
                rules[name] = self._fold(self._rules[name], name)
                work += references(rules[name])
        return rules

    def _fold(self, node: Node, rule: str) -> Node:
        if self._is_regular(node):
            pattern = self._pattern(node)
            return Lexeme(pattern, self._names.get(pattern, rule))
        if not isinstance(node, Chain | Choice):
            return rebuilt(node, lambda child: self._fold(child, rule))
        parts: list[Node] = []
        ordered = sorted(node.parts, key=self._is_regular) if isinstance(node, Choice) else _links(node)
        for is_regular, group in groupby(ordered, self._is_regular):
            parts += [joined(type(node), list(group))] if is_regular else group
        return type(node)(tuple(self._fold(part, rule) for part in parts))

    def _is_regular(self, node: Node) -> bool:
        match node:
            case Reference(name, argument):
                return name in self.patterns and not argument
            case Lexeme(lazy=lazy, schema=schema):
                return not schema and (self._fold_lazy or not lazy)
        return not isinstance(node, Guarded) and all(map(self._is_regular, children(node)))

    def _pattern(self, node: Node) -> Node:
        if isinstance(node, Reference):
            return self.patterns[node.name]
        return node.pattern if isinstance(node, Lexeme) else rebuilt(node, self._pattern)


def _links(node: Node) -> list[Node]:
    return [link for part in node.parts for link in _links(part)] if isinstance(node, Chain) else [node]


def _without_conflicts(rules: dict[str, Node], names: dict[Node, str]) -> dict[str, Node]:
    neighbours = Neighbours(rules)
    most = len(neighbours.lexemes) + _MAX_ADDED_LEXEMES
    splitter = _Splitter(names)
    while conflicts := list(neighbours.conflicts()):
        cuts: dict[Lexeme, Bytes] = defaultdict(int)
        for conflict in conflicts:
            cuts[conflict.long] |= conflict.following
        # One that cannot be split may be out of conflict once the others are.
        if not any([splitter.split(lexeme, cut) for lexeme, cut in cuts.items()]) or len(neighbours.lexemes) > most:  # noqa: C419
            raise _refusal(conflicts[0])
        neighbours = Neighbours(rules)
    return rules


class _Splitter:
    def __init__(self, names: dict[Node, str]) -> None:
        self._names = names
        self._runs: set[Lexeme] = set()  # those that a repeat encloses already

    def split(self, lexeme: Lexeme, cut: Bytes) -> bool:
        """Gives the lexeme pieces, if it can have any. It needs to end before the bytes in `cut`."""

        def piece(pattern: Node) -> Lexeme:
            return Lexeme(pattern, lexeme.name if isinstance(pattern, Atom) else self._names.get(pattern, lexeme.name))

        match None if lexeme.lazy or lexeme.schema else opened(lexeme.pattern):
            case Chain(parts) | Choice(parts) as node:
                if len(parts) > _MAX_PIECES:
                    parts = type(node)(parts[: len(parts) // 2]), type(node)(parts[len(parts) // 2 :])
                lexeme.pieces = type(node)(tuple(map(piece, parts)))
            case Repeat(body, least, None) if least > 1:
                lexeme.pieces = Chain((piece(Repeat(body, least - 1, least - 1)), piece(Repeat(body, 1))))
            case Repeat(body, least, None):
                # The parser is slow to take open text a character at a time, so runs between the cuts stay whole.
                options = _repeated_options(body)
                pieces = [piece(option) for option in options if not is_character(option)]
                if singles := list(filter(is_character, options)):
                    one = joined(Choice, singles)
                    run = piece(Repeat(Both((one, characters(ALL_BYTES & ~cut))), 1))
                    self._runs.add(run)
                    pieces += [new for new in (run, piece(Both((one, characters(cut))))) if opening(new.pattern)]
                lexeme.pieces = Choice(tuple(pieces))
                if lexeme not in self._runs:
                    lexeme.pieces = Repeat(lexeme.pieces, least if not opening(body) & END else 0)
            case Repeat(body, least, most):
                lexeme.pieces = Repeat(piece(body), least, most)
        return lexeme.pieces is not None


def _repeated_options(pattern: Node) -> list[Node]:
    """Patterns whose choice, repeated, is this one repeated, but for the empty text."""
    match opened(pattern):
        case Choice(parts):
            return [option for part in parts for option in _repeated_options(part)]
        case Repeat(body, 0 | 1, most) if most != 0:
            return _repeated_options(body)
    return [pattern]


def _refusal(conflict: Conflict) -> RequestError:
    long, short = conflict.long.name, conflict.short.name
    taken = "what follows it" if long == short else f"{short} and what follows that"
    advice = "Put a character between them that it cannot match, or end the first with [lazy] or [suffix]"
    return RequestError(f"The grammar's {long} can swallow {taken}. {advice}.", "grammar")
