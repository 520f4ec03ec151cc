"""Writes a user's grammar so that llguidance matches its language, though the lexer is greedy.

Lark with no conflict is left as it is. Otherwise everything that leads to no recursion is folded into lexemes, within
which matching is exact. Then each lexeme that runs past the end of another is split into smaller ones, until none does.
That ends, since a single character runs past nothing.
"""

import json
from collections import defaultdict
from functools import reduce
from itertools import groupby
from operator import or_

from asyncspec.guides.grammars.conflicts import Conflict, Neighbours
from asyncspec.guides.grammars.ignored import with_ignored_text
from asyncspec.guides.grammars.nodes import (
    EMPTY,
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
    repeated_options,
    word_of,
)
from asyncspec.types.errors import RequestError

_MAX_ADDED_LEXEMES = 2000
_MAX_PIECES = 16  # a longer chain or choice is split in halves, of which one can often stay whole


def exact_lark(grammar: Grammar) -> str:
    _check_rules_end(grammar.rules)
    spaced = with_ignored_text(grammar)
    # Without recursion it costs nothing to need no blanks, but then a comment could end before its line does.
    is_regular = next(iter(spaced.rules)) in _Folder(spaced.rules, {}, fold_lazy=False).patterns
    gaps = {} if is_regular and not spaced.has_comments else spaced.gaps
    if grammar.source is not None and not _is_ever_ignored(grammar) and not any(Neighbours(spaced.rules).conflicts(gaps)):
        return grammar.source
    names = grammar.names
    try:
        rules = spaced.rules if gaps else _Folder(spaced.rules, names, fold_lazy=False).folded()
        _split_until_exact(rules, gaps, names)
    except RequestError:
        if gaps or not any(isinstance(leaf, Lexeme) and leaf.lazy for leaf in leaves(*spaced.rules.values())):
            raise
        rules = _Folder(spaced.rules, names, fold_lazy=True).folded()
        _split_until_exact(rules, gaps, names)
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


def _is_ever_ignored(grammar: Grammar) -> bool:
    """Whether a lexeme can match ignored text. llguidance would skip that text, and never find the lexeme."""
    pairs = {(leaf.pattern, leaf.ignored) for leaf in leaves(*grammar.rules.values()) if isinstance(leaf, Lexeme)}
    return any(other is not None and opening(one) & opening(other) and overlap(one, other) for one, other in pairs)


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


def _split_until_exact(rules: dict[str, Node], gaps: dict[Node, Node], names: dict[Node, str]) -> None:
    neighbours = Neighbours(rules)
    most = len(neighbours.lexemes) + _MAX_ADDED_LEXEMES
    first = None
    while conflicts := list(neighbours.conflicts(gaps)):
        first = first or conflicts[0]
        by_lexeme = defaultdict(list)
        for conflict in conflicts:
            by_lexeme[conflict.long].append(conflict)
        for lexeme, its_conflicts in by_lexeme.items():
            lexeme.pieces = _pieces(lexeme, its_conflicts, lexeme in neighbours.repeated, names)
        # One that cannot be split may be out of conflict once the others are.
        if all(lexeme.pieces is None for lexeme in by_lexeme):
            raise _refusal(conflicts[0])
        neighbours = Neighbours(rules)
        if len(neighbours.lexemes) > most:
            raise _refusal(first)


def _pieces(lexeme: Lexeme, conflicts: list[Conflict], is_repeated: bool, names: dict[Node, str]) -> Node | None:
    """A rule that matches what the lexeme does, and has ends of lexemes where the conflicts need them."""

    def piece(pattern: Node) -> Lexeme:
        return Lexeme(pattern, lexeme.name if isinstance(pattern, Atom) else names.get(pattern, lexeme.name))

    match None if lexeme.lazy or lexeme.schema else opened(lexeme.pattern):
        case Chain(parts) if len(parts) > 1 and all(map(is_character, parts)):
            at = min(_word_cut(parts, conflict) for conflict in conflicts)
            return Chain((piece(word_of(parts[:at])), piece(word_of(parts[at:]))))
        case Chain(parts) | Choice(parts) as node:
            if len(parts) > _MAX_PIECES:
                parts = type(node)(parts[: len(parts) // 2]), type(node)(parts[len(parts) // 2 :])
            return type(node)(tuple(map(piece, parts)))
        case Repeat(body, least, None) if least > 1:
            return Chain((piece(Repeat(body, least - 1, least - 1)), piece(Repeat(body, 1))))
        case Repeat(body, least, None):
            # The parser is slow to take open text a character at a time, so the runs between a few cuts stay whole.
            options = repeated_options(body)
            pieces: list[Node] = [piece(option) for option in options if not is_character(option)]
            if singles := list(filter(is_character, options)):
                one, cut = joined(Choice, singles), reduce(or_, map(_run_cut, conflicts))
                run, single = Repeat(Both((one, characters(ALL_BYTES & ~cut))), 1), Both((one, characters(cut)))
                pieces += [piece(pattern) for pattern in (run, single) if opening(pattern)]
            least = 0 if opening(body) & END else least
            # A repeat within a repeat would give each text many parses.
            return Choice((*pieces, *[EMPTY] * (1 - least))) if is_repeated else Repeat(Choice(tuple(pieces)), least)
        case Repeat(body, least, most):
            return Repeat(piece(body), least, most)
    return None


def _word_cut(chars: tuple[Node, ...], conflict: Conflict) -> int:
    """The first place in a word at which the short lexeme has to end."""
    places = (at for at in range(1, len(chars)) if opening(chars[at]) & conflict.following)
    return next((at for at in places if overlap(word_of(chars[:at]), conflict.short.pattern)), 1)


def _run_cut(conflict: Conflict) -> Bytes:
    """Bytes that settle the conflict if a run cannot hold them: what follows the short lexeme, or else its end."""
    last = conflict.short.pattern
    while isinstance(parts := opened(last), Chain) and parts.parts:
        last = parts.parts[-1]
    return min(conflict.following, opening(last), key=int.bit_count) if is_character(last) else conflict.following


def _refusal(conflict: Conflict) -> RequestError:
    long, short = conflict.long.name, conflict.short.name
    taken = "what follows it" if long == short else f"{short} and what follows that"
    advice = "Put a character between them that it cannot match, or end the first with [lazy] or [suffix]"
    return RequestError(f"The grammar's {long} can swallow {taken}. {advice}.", "grammar")
