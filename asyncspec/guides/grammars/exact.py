"""Writes a user's grammar so that llguidance matches its language, though the lexer is greedy.

Lark with no conflict is left as it is. Otherwise everything that leads to no recursion is folded into lexemes, within
which matching is exact. Then each lexeme that runs past the end of another is split into smaller ones, until none does.
That ends, since a single character runs past nothing.

Words that are split at many letters are too slow to parse. Such a grammar is tried again, with a blank needed between
two words wherever it allows one, and else is refused.
"""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from itertools import groupby
from operator import or_
from typing import TypeVar

from asyncspec.guides.grammars.conflicts import Conflict, Gaps, Neighbours
from asyncspec.guides.grammars.gaps import with_ignored_text, written_gaps
from asyncspec.guides.grammars.nodes import (
    EMPTY,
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
    lexemes_in,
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

Rules = dict[str, Node]
Result = TypeVar("Result")

_MAX_ADDED_LEXEMES = 2000
_MAX_PIECES = 16  # a longer chain or choice is split in halves, of which one can often stay whole


def exact_lark(grammar: Grammar) -> str:
    grammar = _without_dead_ends(grammar)

    def written(need_blanks: bool, fold_lazy: bool) -> str:
        rules, gaps = _with_gaps(grammar, need_blanks=need_blanks, fold_lazy=fold_lazy)
        if grammar.source is not None and not _is_ever_ignored(grammar) and not any(Neighbours(rules).conflicts(gaps)):
            return grammar.source
        rules = _exact(rules, gaps, grammar.names, fold_lazy=fold_lazy)
        return write(rules) + (f"%llguidance {json.dumps(grammar.options)}\n" if grammar.options else "")

    return _first_attempt(grammar, written)


def exact_rules(grammar: Grammar, embed: Callable[[Rules], Rules]) -> Rules:
    """For a grammar within other text. `embed` gets rules without %ignore, and may change their lexemes in place."""
    grammar = _without_dead_ends(grammar)

    def embedded(need_blanks: bool, fold_lazy: bool) -> Rules:
        rules, gaps = _with_gaps(grammar, need_blanks=need_blanks, fold_lazy=fold_lazy)
        return _exact(embed(rules), gaps, grammar.names, fold_lazy=fold_lazy)

    return _first_attempt(grammar, embedded)


def _first_attempt(grammar: Grammar, attempt: Callable[[bool, bool], Result]) -> Result:
    attempts = [(False, False), (True, False)]
    if any(lexeme.lazy for lexeme in lexemes_in(*grammar.rules.values())):
        attempts.append((False, True))
    refusals = []
    for need_blanks, fold_lazy in attempts:
        try:
            return attempt(need_blanks, fold_lazy)
        except RequestError as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _with_gaps(grammar: Grammar, *, need_blanks: bool, fold_lazy: bool) -> tuple[Rules, Gaps]:
    # Splitting changes lexemes, so each attempt has its own.
    rules, gaps = with_ignored_text(replace(grammar, rules={name: _copy(node) for name, node in grammar.rules.items()}))
    if need_blanks:
        gaps = written_gaps(rules) | gaps
    if next(iter(rules)) in _Folder(rules, {}, {}, fold_lazy=fold_lazy).patterns:
        gaps = {}  # one lexeme can match it all, with no need for blanks
    return rules, gaps


def _exact(rules: Rules, gaps: Gaps, names: dict[Node, str], *, fold_lazy: bool) -> Rules:
    rules = _Folder(rules, gaps, names, fold_lazy=fold_lazy).folded()
    _split_until_exact(rules, gaps, names)
    return rules


def _copy(node: Node) -> Node:
    return replace(node) if isinstance(node, Lexeme) else rebuilt(node, _copy)


def _without_dead_ends(grammar: Grammar) -> Grammar:
    """Drops the options that match no text, which a reply could enter and never finish."""

    def live(node: Node) -> Node | None:
        if isinstance(node, Reference | Lexeme):
            is_live = node.name in ending if isinstance(node, Reference) else opening(node.pattern)
            return node if is_live else None
        parts = {part: found for part in children(node) if (found := live(part)) is not None}
        if len(parts) == len(set(children(node))):
            return rebuilt(node, parts.__getitem__)
        if isinstance(node, Choice) and parts:
            return Choice(tuple(parts.values()))
        return EMPTY if isinstance(node, Repeat) and not node.least else None

    ending: set[str] = set()
    before = None
    while before != len(ending):
        before = len(ending)
        ending.update(name for name, node in reversed(grammar.rules.items()) if name not in ending and live(node))
    if next(iter(grammar.rules)) not in ending:
        endless = [name for name in grammar.rules if name not in ending][-1]
        raise RequestError(f"The grammar allows no text at all, since its rule {endless} never ends.", "grammar")
    rules = {name: found for name, node in grammar.rules.items() if (found := live(node)) is not None}
    return grammar if rules == grammar.rules else replace(grammar, rules=rules, source=None)


def _is_ever_ignored(grammar: Grammar) -> bool:
    """Whether a lexeme can match ignored text. llguidance would skip that text, and never find the lexeme."""
    pairs = {(lexeme.pattern, lexeme.ignored) for lexeme in lexemes_in(*grammar.rules.values())}
    return any(other is not None and opening(one) & opening(other) and overlap(one, other) for one, other in pairs)


class _Folder:
    def __init__(self, rules: dict[str, Node], gaps: Gaps, names: dict[Node, str], *, fold_lazy: bool) -> None:
        self._rules = rules
        self._gaps = gaps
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
        if node in self._gaps:
            return node
        if self._is_regular(node):
            pattern = self._pattern(node)
            return Lexeme(pattern, self._names.get(pattern, rule))
        if not isinstance(node, Chain | Choice):
            return rebuilt(node, lambda child: self._fold(child, rule))
        parts: list[Node] = []
        ordered = sorted(node.parts, key=self._is_regular) if isinstance(node, Choice) else self._links(node)
        for is_regular, group in groupby(ordered, self._is_regular):
            alike = list(group)
            parts += [joined(type(node), alike)] if is_regular else alike
        return type(node)(tuple(self._fold(part, rule) for part in parts))

    def _is_regular(self, node: Node) -> bool:
        if node in self._gaps:
            return False
        match node:
            case Reference(name, argument):
                return name in self.patterns and not argument
            case Lexeme():  # a folded comment could end before its line does
                return not node.schema and not node.is_comment and (self._fold_lazy or not node.lazy)
        return not isinstance(node, Guarded) and all(map(self._is_regular, children(node)))

    def _pattern(self, node: Node) -> Node:
        if isinstance(node, Reference):
            return self.patterns[node.name]
        return node.pattern if isinstance(node, Lexeme) else rebuilt(node, self._pattern)

    def _links(self, node: Node) -> list[Node]:
        if not isinstance(node, Chain) or node in self._gaps:
            return [node]
        return [link for part in node.parts for link in self._links(part)]


def _split_until_exact(rules: dict[str, Node], gaps: Gaps, names: dict[Node, str]) -> None:
    neighbours = Neighbours(rules)
    whole = set(neighbours.lexemes)
    while conflicts := list(neighbours.conflicts(gaps)):
        by_lexeme = defaultdict(list)
        for conflict in conflicts:
            by_lexeme[conflict.long].append(conflict)
        for lexeme, its_conflicts in by_lexeme.items():
            lexeme.pieces = _pieces(lexeme, its_conflicts, lexeme in neighbours.repeated, names)
        # One that cannot be split may be out of conflict once the others are.
        if all(lexeme.pieces is None for lexeme in by_lexeme):
            raise _refusal(conflicts[0].long, conflicts[0].short)
        neighbours = Neighbours(rules)
        for lexeme in neighbours.lexemes:
            if lexeme not in whole and neighbours.is_costly(lexeme):
                raise _refusal(lexeme, lexeme)
        if len(neighbours.lexemes) > len(whole) + _MAX_ADDED_LEXEMES:
            raise _refusal(conflicts[0].long, conflicts[0].short)
    for conflict in neighbours.text_beside_json():
        raise _refusal(conflict.long, conflict.short)


def _pieces(lexeme: Lexeme, conflicts: list[Conflict], is_repeated: bool, names: dict[Node, str]) -> Node | None:
    """A rule that matches what the lexeme does, and has ends of lexemes where the conflicts need them."""

    def piece(pattern: Node) -> Lexeme:
        return Lexeme(pattern, lexeme.name if is_character(pattern) else names.get(pattern, lexeme.name))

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


def _refusal(long: Lexeme, short: Lexeme) -> RequestError:
    taken = "what follows it" if long.name == short.name else f"{short.name} and what follows that"
    advice = "Give it a delimiter that it cannot match, or end open text with [lazy] or [suffix]"
    return RequestError(f"The grammar's {long.name} can swallow {taken}. {advice}.", "grammar")
