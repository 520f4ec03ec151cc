"""Guesses for guided replies, which mostly set the prompt's words in a layout that earlier replies share.

Exact suffixes miss that, since the words differ every time. So this drafter has two other kinds of context: the
reply's recent tokens with each run of words blanked out, and the word that is upcoming in the prompt. What follows a
context is a move: a token, or "copy from the prompt, skipping so many words". In this way it learns indentation, where
a value ends, and where the next one starts.
"""

import re
from collections.abc import Iterator
from functools import reduce
from weakref import WeakKeyDictionary

from asyncspec.decoding.choice import Choice
from asyncspec.decoding.rules import Rules
from asyncspec.drafters.cursors import Allows, Guess
from asyncspec.drafters.drafter import Drafter
from asyncspec.drafters.sources.ngrams import NgramTable, next_contexts
from asyncspec.drafters.sources.reference import Alignment, Reference, TokenBytes

_LAYOUT = 8  # tokens in the longest context
_PROMPT = 8192  # tokens at the prompt's end that may be copied
_CATCH_UP = 64  # recent output tokens that align a cursor which starts in the middle of a reply
_BLANK = -1
_WORDS = re.compile(rb"(\s{0,8}(\w{1,32}|.|))\s{0,8}(\w{1,32}|.|)\s{0,8}(\w{1,32}|.|)", re.DOTALL)
# Moves below 0 copy: straight on, or from the start of the first, second or third word.
_COPIES = (-1, -2, -3, -4)


class LayoutDrafter(Drafter):
    source = "suffix"

    def __init__(self, token_bytes: TokenBytes) -> None:
        self._token_bytes = token_bytes
        self._references: WeakKeyDictionary[Rules, Reference] = WeakKeyDictionary()  # for a prompt's other choices
        self._moves = NgramTable()

    def start(self, choice: Choice) -> "LayoutCursor | None":
        if not (rules := choice.rules).guide:
            return None
        if rules not in self._references:
            self._references[rules] = Reference(self._token_bytes, rules.request.prompt[-_PROMPT:])
        reference, root = self._references[rules], hash(choice.salt)
        first = LayoutCursor(self._moves, root, [root], 0, Alignment(reference, len(reference.text)))
        return reduce(LayoutCursor.after, choice.tokens[choice.prompt_length :][-_CATCH_UP:], first)


class LayoutCursor:
    __slots__ = ("_alignment", "_last", "_layouts", "_moves", "_root", "_starts", "_upcoming")

    def __init__(self, moves: NgramTable, root: int, layouts: list[int], last: int, alignment: Alignment) -> None:
        self._moves, self._root, self._layouts, self._last, self._alignment = moves, root, layouts, last, alignment
        words = _WORDS.match(alignment.reference.text, alignment.offset)
        assert words  # every part of the pattern may be empty
        self._starts = alignment.offset, words.start(2), words.start(3), words.start(4)  # one for each of _COPIES
        copying, word = alignment.matched > 0, words[1]
        self._upcoming = [
            hash((root, last, copying, word[:1].isalnum(), word[1:2].isupper(), word[:1] == b" ")),
            hash((root, last, copying, word)),
            hash((layouts[min(2, len(layouts) - 1)], copying, word)),
        ]

    def guess(self, allows: Allows) -> Iterator[Guess]:
        alignment = self._alignment
        if alignment.matched:
            matched = min(alignment.matched, 6)
            yield Guess(self._token(-1), matched / (matched + 2), ("copy", matched))
        for name, contexts in ("layout", self._layouts), ("upcoming", self._upcoming):
            if found := self._moves.likeliest(contexts, lambda move: allows(move if move >= 0 else self._token(move))):
                index, move, support = found
                token = move if move >= 0 else self._token(move)
                yield Guess(
                    token,
                    0.15 + 0.12 * support,
                    (name, index // 2 if name == "layout" else index, support, move < 0),
                )

    def after(self, token: int) -> "LayoutCursor":
        last = _BLANK if self._alignment.reference.token_bytes.starts_word[token] else token
        same = last == self._last == _BLANK
        layouts = self._layouts if same else next_contexts(self._layouts, self._root, last, _LAYOUT)
        return LayoutCursor(self._moves, self._root, layouts, last, self._alignment.after(token))

    def learn(self, token: int) -> None:
        reference = self._alignment.reference
        piece, move = reference.token_bytes.pieces[token], token
        if reference.token_bytes.starts_word[token] or self._alignment.matched:
            copies = (
                copy
                for copy, start in zip(_COPIES, self._starts, strict=True)
                if reference.text.startswith(piece, start)
            )
            move = next(copies, token)
        self._moves.add(self._layouts + self._upcoming, move)

    def _token(self, copy: int) -> int:
        return self._alignment.reference.token_at(self._starts[~copy])
