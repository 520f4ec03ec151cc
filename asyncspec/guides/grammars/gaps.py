"""Gaps: the places where a grammar allows blanks, which can keep two lexemes from running together."""

from asyncspec.guides.grammars.conflicts import Gaps, Neighbours
from asyncspec.guides.grammars.nodes import (
    Atom,
    Both,
    Chain,
    Choice,
    Grammar,
    Lexeme,
    Node,
    Reference,
    Repeat,
    children,
    joined,
    leaves,
    lexemes_in,
    rebuilt,
)
from asyncspec.guides.grammars.patterns import END, is_character, opening, repeated_options, takes_in

_SPACE, _TAB, _BLANKS = Atom('" "'), Atom(r'"\t"'), Atom(r"/\s*/")


def with_ignored_text(grammar: Grammar) -> tuple[dict[str, Node], Gaps]:
    """The rules with their %ignore written out. Left to llguidance, it would apply inside a split lexeme too."""
    gaps: Gaps = {}
    lexemes = lexemes_in(*grammar.rules.values())
    if all(lexeme.ignored is None for lexeme in lexemes):
        return grammar.rules, gaps
    most = 1 if grammar.options.get("ignore_once") else None
    starts_blank = any(opening(lexeme.pattern) & (opening(_SPACE) | opening(_TAB)) for lexeme in lexemes)
    # As with %ignore, nothing follows a lexeme that can only be last, so that the reply ends there.
    neighbours = Neighbours(grammar.rules)
    followed = {lexeme.pattern for lexeme in lexemes if neighbours.following[lexeme] or lexeme in neighbours.merged}

    def gap(ignored: Node, *, separates: bool) -> Node:
        options = [ignored] if most else repeated_options(ignored)
        kinds = [one := joined(Choice, singles)] if (singles := list(filter(is_character, options))) else []
        if kinds and starts_blank:  # open text may take in spaces and not line ends, so each is a lexeme of its own
            kinds = [Both((one, kind)) for kind in (_SPACE, _TAB, Atom(r"/[^ \t]/"))]
        blanks = [Lexeme(Repeat(kind, 1, most), "%ignore") for kind in kinds if opening(kind)]
        others = [Lexeme(option, "%ignore", is_comment=not most) for option in options if option not in singles]
        node = Repeat(Choice((*blanks, *others)), 0, most)
        if separates:
            gaps[node] = Choice(tuple(blanks or others))
        return node

    def add_gaps(node: Node) -> Node:
        if not isinstance(node, Lexeme) or node.ignored is None or node.pattern not in followed:
            return rebuilt(node, add_gaps)
        may_be_blank = opening(node.pattern) & END or takes_in(node.pattern, Chain((node.pattern, _SPACE)))
        return Chain((node, gap(node.ignored, separates=not may_be_blank)))

    rules = {name: add_gaps(node) for name, node in grammar.rules.items()}
    if grammar.options.get("allow_initial_skip") and lexemes[0].ignored is not None:
        return {"": Chain((gap(lexemes[0].ignored, separates=False), Reference("start")))} | rules, gaps
    return rules, gaps


def written_gaps(rules: dict[str, Node]) -> Gaps:
    """The parts that match only blanks, such as the `ws` of many grammars."""

    def is_blank(node: Node) -> bool:
        if isinstance(node, Lexeme):
            return not opening(node.pattern) & ~opening(_BLANKS) and takes_in(_BLANKS, node.pattern)
        return node.name in blank_rules if isinstance(node, Reference) else all(map(is_blank, children(node)))

    blank_rules = set(rules)
    while others := {name for name in blank_rules if not is_blank(rules[name])}:
        blank_rules -= others
    gaps, work = {}, [node for name, node in rules.items() if name not in blank_rules]
    for node in work:
        if is_blank(node) and any(isinstance(leaf, Lexeme | Reference) for leaf in leaves(node)):
            gaps[node] = node
        else:
            work += children(node)
    return gaps
