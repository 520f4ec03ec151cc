"""A grammar's %ignore, written out as rules. Left to llguidance, it would apply inside a lexeme that has been split."""

from dataclasses import dataclass, field

from asyncspec.guides.grammars.conflicts import Neighbours
from asyncspec.guides.grammars.nodes import Atom, Both, Chain, Choice, Grammar, Lexeme, Node, Not, Reference, Repeat
from asyncspec.guides.grammars.nodes import joined, leaves, rebuilt
from asyncspec.guides.grammars.patterns import END, is_character, opening, repeated_options, takes_in

_SPACE, _TAB = Atom('" "'), Atom(r'"\t"')


@dataclass
class Spaced:
    rules: dict[str, Node]
    # Each place for ignored text that can keep two lexemes apart, and the part of it that does so.
    gaps: dict[Node, Node] = field(default_factory=dict)
    has_comments: bool = False


def with_ignored_text(grammar: Grammar) -> Spaced:
    spaced = Spaced(grammar.rules)
    lexemes = [leaf for leaf in leaves(*grammar.rules.values()) if isinstance(leaf, Lexeme)]
    if all(lexeme.ignored is None for lexeme in lexemes):
        return spaced
    once = bool(grammar.options.get("ignore_once"))
    starts_blank = any(opening(lexeme.pattern) & (opening(_SPACE) | opening(_TAB)) for lexeme in lexemes)
    # As with %ignore, nothing follows a lexeme that can only be last, so that the reply ends there.
    followed = {lexeme.pattern for lexeme, following in Neighbours(grammar.rules).following.items() if following}

    def gap(ignored: Node, before: Node | None) -> Node:
        options = [ignored] if once else repeated_options(ignored)
        kinds = [one] if (one := joined(Choice, list(filter(is_character, options)))) != Choice(()) else []
        if kinds and starts_blank:  # text may take in spaces and not line ends, so each is a lexeme of its own
            kinds = [Both((one, _SPACE)), Both((one, _TAB)), Both((one, Atom(r"/[^ \t]/")))]
        blanks: list[Node] = [Lexeme(Repeat(kind, 1, 1 if once else None), "%ignore") for kind in kinds if opening(kind)]
        others: list[Node] = [Lexeme(one, "%ignore", is_comment=not once) for one in options if not is_character(one)]
        spaced.has_comments |= bool(others) and not once
        node = Repeat(Choice((*blanks, *others)), 0, 1 if once else None)
        if before is not None and not takes_in(before, Chain((before, _SPACE))):
            spaced.gaps[node] = Choice(tuple(blanks or others))
        return node

    def add_gaps(node: Node) -> Node:
        if not isinstance(node, Lexeme) or node.ignored is None or node.pattern not in followed:
            return rebuilt(node, add_gaps)
        return Chain((node, gap(node.ignored, None if opening(node.pattern) & END else node.pattern)))

    spaced.rules = {name: add_gaps(node) for name, node in grammar.rules.items()}
    if grammar.options.get("allow_initial_skip") and lexemes[0].ignored is not None:
        spaced.rules = {"": Chain((gap(lexemes[0].ignored, None), Reference("start")))} | spaced.rules
    return spaced
