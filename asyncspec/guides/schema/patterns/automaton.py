"""Automata by derivatives: a state is the set of threads left to match, so nothing backtracks.

A lookahead steps beside its thread until it is decided. That gives intersection and complement too.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

from asyncspec.guides.schema.patterns.tree import (
    ANY_TEXT,
    EMPTY,
    LAST,
    SURROGATES,
    WORD,
    Assertion,
    Chain,
    Chars,
    Choice,
    Lookahead,
    Node,
    Repeat,
    Thread,
    TooComplexError,
    chain,
    chars,
    choice,
)

MAX_WORK = 100_000  # threads stepped to build one automaton
MAX_NODES = 4000  # in an expression made from an automaton
MAX_NESTING = 100

State = frozenset[Thread]
Fits = Callable[[Chars], bool]  # stands for one character: says whether it is in a given class
Spend = Callable[[int], None]  # is called with the work done, and raises to stop it


def matches(node: Node, text: str, spend: Spend) -> bool:
    state: State = frozenset([(node,)])
    moves: dict[tuple[State, bool | None, str], State] = {}
    after_word = None
    for char in text:
        if (state, after_word, char) not in moves:
            moves[state, after_word, char] = _step(state, after_word, partial(Chars.holds, code=ord(char)), spend)
        state, after_word = moves[state, after_word, char], char.isascii() and (char.isalnum() or char == "_")
    return bool(_step(state, after_word, None, spend))


def _step(state: State, after_word: bool | None, fits: Fits | None, spend: Spend) -> State:
    """The state after one character. `after_word` is None at the start of the text, and `fits` at its end."""
    found: set[Thread] = set()
    seen = set()
    work: list[tuple[frozenset[Lookahead], Thread]] = [(frozenset(), thread) for thread in state]
    while work:
        undecided, thread = item = work.pop()
        if item in seen:
            continue
        seen.add(item)
        spend(1)
        tail = thread[1:]
        match thread[0] if thread else None:
            case None if fits is None:
                found.add(())
            case Chars() as head if fits and fits(head):
                found.add((*sorted(undecided, key=hash), *tail))
            case Chain(parts):
                work.append((undecided, parts + tail))
            case Choice(options):
                work += [(undecided, (option, *tail)) for option in options]
            case Repeat(body, least, most):
                if least == 0:
                    work.append((undecided, tail))
                if most != 0:
                    work.append((undecided, (body, Repeat(body, max(least - 1, 0), most and most - 1), *tail)))
            case Assertion(kind) if _assertion_holds(kind, after_word, fits):
                work.append((undecided, tail))
            case Lookahead(threads, wanted):
                ahead = _step(threads, after_word, fits, spend)
                if ahead and fits and (ANY_TEXT,) not in ahead:
                    work.append((undecided | {Lookahead(ahead, wanted)}, tail))
                elif bool(ahead) == wanted:
                    work.append((undecided, tail))
    return frozenset([(ANY_TEXT,)] if (ANY_TEXT,) in found else found)


def _assertion_holds(kind: str, after_word: bool | None, fits: Fits | None) -> bool:
    if kind in "^$":
        return (after_word if kind == "^" else fits) is None
    return (bool(after_word) != (fits is not None and fits(WORD))) == (kind == "b")


class Automaton:
    """Deterministic and minimal, without dead states. State 0 is the first, if any text matches at all."""

    def __init__(self, node: Node, spend: Spend) -> None:
        self._spend = spend
        self._work = 0
        alphabet = _Alphabet(node, self._count)
        table, final = self._explore(node, alphabet)
        merged = self._merge_equivalent(table, final)
        self.final = {merged[state] for state in final}
        self.moves: dict[int, dict[int, Chars]] = {}
        for state, row in {merged[state]: row for state, row in enumerate(table)}.items():
            ranges: dict[int, list[tuple[int, int]]] = defaultdict(list)
            for letter, target in zip(alphabet.letters, row, strict=True):
                ranges[merged[target]] += letter.ranges
            self.moves[state] = {target: chars(found) for target, found in ranges.items()}
        dead = {state for state, moves in self.moves.items() if moves.keys() == {state}} - self.final
        self.moves = {
            state: {target: label for target, label in moves.items() if target not in dead}
            for state, moves in self.moves.items()
            if state not in dead
        }

    def matches_some(self, least: int, most: int | None) -> bool:
        """Whether it matches a text with a length in the range."""
        states = {0} if self.moves else set()
        last = least + len(self.moves)
        for length in range(1 + (last if most is None else min(last, most))):
            if length >= least and self.final & states:
                return True
            self._spend(len(states) + 1)
            states = {to for at in states for to in self.moves[at]}
        return False

    def texts(self, least: int, most: int | None, limit: int) -> list[str] | None:
        """Every text with a length in the range, or None if more than `limit` of them begin differently."""
        found: list[str] = []
        begun = [("", 0)] if self.moves else []
        while begun:
            self._spend(len(begun))
            found += [text for text, at in begun if at in self.final and len(text) >= least]
            spans = [
                (text, to, range(first, last + 1))
                for text, at in begun
                if len(text) != most
                for to, label in self.moves[at].items()
                for first, last in label.ranges
            ]
            if len(found) + sum(len(codes) for _, _, codes in spans) > limit:
                return None
            begun = [(text + chr(code), to) for text, to, codes in spans for code in codes]
        return found

    def expression(self) -> Node:
        """The same language without assertions or lookaheads, by eliminating the cheapest state again and again."""
        first, last = -1, -2
        paths: dict[tuple[int, int], tuple[Node, int, int]] = {(first, 0): (EMPTY, 0, 0)}  # node, size, nesting
        paths |= {(state, last): (EMPTY, 0, 0) for state in self.final}
        paths |= {(at, to): (label, 1, 0) for at, moves in self.moves.items() for to, label in moves.items()}
        left = set(self.moves)
        while left:
            self._count(len(paths) // 4)
            into, out = defaultdict(list), defaultdict(list)
            for at, to in paths:
                if at != to:
                    into[to].append(at)
                    out[at].append(to)
            state = min(left, key=lambda state: (len(into[state]) * len(out[state]), -state))
            left.remove(state)
            loop, loop_size, loop_nesting = paths.pop((state, state), (EMPTY, 0, 0))
            tails = {to: paths.pop((state, to)) for to in out[state]}
            for at in into[state]:
                head, head_size, head_nesting = paths.pop((at, state))
                for to, (tail, tail_size, tail_nesting) in tails.items():
                    node = chain(head, Repeat(loop) if loop_size else EMPTY, tail)
                    size, nesting = head_size + loop_size + tail_size, max(head_nesting, loop_nesting + 1, tail_nesting)
                    if other := paths.get((at, to)):
                        node, size, nesting = choice(other[0], node), size + other[1], max(nesting, other[2]) + 1
                    if size > MAX_NODES or nesting > MAX_NESTING:
                        raise TooComplexError
                    paths[at, to] = node, size, nesting
        return paths[first, last][0] if self.moves else Chars(())

    def _explore(self, node: Node, alphabet: "_Alphabet") -> tuple[list[list[int]], set[int]]:
        sees_words = any(isinstance(leaf, Assertion) and leaf.kind in "bB" for leaf in _leaves(node))
        states: list[tuple[State, bool | None]] = [(frozenset([(node,)]), None)]
        numbers = {states[0]: 0}
        table: list[list[int]] = []
        for state, after_word in states:
            row: dict[int, int] = {}
            for letter in range(len(alphabet.letters)):
                if letter not in row:
                    test = _LetterTest(alphabet, letter)
                    target = _step(state, after_word, test.fits, self._count), sees_words and test.fits(WORD)
                    if numbers.setdefault(target, len(states)) == len(states):
                        states.append(target)
                    row |= dict.fromkeys(test.alike, numbers[target])
            self._count(len(row) // 8)
            table.append([row[letter] for letter in range(len(row))])
        return table, {number for state, number in numbers.items() if _step(*state, None, self._count)}

    def _merge_equivalent(self, table: list[list[int]], final: set[int]) -> list[int]:
        """Each state's number in the minimal automaton."""
        groups = [int(state in final) for state in range(len(table))]
        while True:
            self._count(len(table) // 2)
            numbers: dict[tuple[int, ...], int] = {}
            rows = [(group, *map(groups.__getitem__, row)) for group, row in zip(groups, table, strict=True)]
            finer = [numbers.setdefault(row, len(numbers)) for row in rows]
            if finer == groups:
                return groups
            groups = finer

    def _count(self, work: int) -> None:
        self._spend(work)
        self._work += work
        if self._work > MAX_WORK:
            raise TooComplexError


def _leaves(node: Node) -> Iterator[Chars | Assertion]:
    match node:
        case Chain(children) | Choice(children):
            for child in children:
                yield from _leaves(child)
        case Repeat(body):
            yield from _leaves(body)
        case Lookahead(threads):
            yield from _leaves(Choice(tuple(map(Chain, threads))))
        case _:
            yield node


class _Alphabet:
    """Its letters are the groups of characters that the expression cannot tell apart."""

    def __init__(self, node: Node, spend: Spend) -> None:
        classes = list({WORD} | {leaf for leaf in _leaves(node) if isinstance(leaf, Chars)})
        spans = [(0, LAST), SURROGATES, *(span for found in classes for span in found.ranges)]
        groups = defaultdict(list)
        for first, after in pairwise(sorted({cut for low, high in spans for cut in (low, high + 1)})):
            spend(len(classes) // 4)
            if not SURROGATES[0] <= first <= SURROGATES[1]:
                groups[tuple(found.holds(first) for found in classes)].append((first, after - 1))
        self.letters = [chars(ranges) for ranges in groups.values()]
        self.within = {
            found: frozenset(letter for letter, holds in enumerate(groups) if holds[index])
            for index, found in enumerate(classes)
        }


class _LetterTest:
    """Tests one letter against classes, and tracks the other letters that pass and fail the same tests.

    Those letters lead to the same state, so one step serves them all.
    """

    def __init__(self, alphabet: _Alphabet, letter: int) -> None:
        self.alphabet = alphabet
        self.letter = letter
        self.alike = frozenset(range(len(alphabet.letters)))

    def fits(self, found: Chars) -> bool:
        within = self.alphabet.within[found]
        self.alike = self.alike & within if self.letter in within else self.alike - within
        return self.letter in within
