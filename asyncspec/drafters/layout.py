"""Guesses for guided replies, which mostly set the prompt's words in a layout that earlier replies share.

Exact suffixes miss that, since the words differ every time. So these contexts see only a reply's layout, with each run
of words as a blank, and what is next in the prompt. What follows a context is a move: a token, or "copy from the
prompt, skipping so many words". That learns indentation, where a value ends, and where the next one starts.
"""

import re
from collections.abc import Iterator
from functools import lru_cache, reduce

from asyncspec.decoding.choice import Choice
from asyncspec.drafters.followers import FollowerTable, rolled
from asyncspec.drafters.original import Original, Place, Spelling
from asyncspec.drafters.protocol import Allows, Guess

_LAYOUT = 8  # the longest context
_PROMPT = 8192  # its last tokens are what is copied from
_CATCH_UP = 64  # tokens of output that a late start finds its place by
_BLANK = -1
_WORDS = re.compile(rb"(\s{0,8}(\w{1,32}|.|))\s{0,8}(\w{1,32}|.|)\s{0,8}(\w{1,32}|.|)", re.DOTALL)
# Moves below 0 copy: straight on, or from the start of the first, second or third word.
_COPIES = (-1, -2, -3, -4)


class LayoutDrafter:
    def __init__(self, spelling: Spelling) -> None:
        # Cached for a request's other choices.
        self._original = lru_cache(4)(lambda rules: Original(spelling, rules.request.prompt[-_PROMPT:]))
        self._moves = FollowerTable()

    def start(self, choice: Choice) -> "LayoutCursor | None":
        if not choice.rules.guide:
            return None
        original, root = self._original(choice.rules), hash(choice.salt)
        first = LayoutCursor(self._moves, root, [root], 0, Place(original, len(original.text)))
        return reduce(LayoutCursor.after, choice.tokens[choice.prompt_length :][-_CATCH_UP:], first)


class LayoutCursor:
    __slots__ = ("_last", "_layouts", "_moves", "_place", "_prospects", "_root", "_starts")

    def __init__(self, moves: FollowerTable, root: int, layouts: list[int], last: int, place: Place) -> None:
        self._moves, self._root, self._layouts, self._last, self._place = moves, root, layouts, last, place
        words = _WORDS.match(place.original.text, place.offset)
        assert words  # every part of the pattern may be empty
        self._starts = place.offset, words.start(2), words.start(3), words.start(4)  # one for each of _COPIES
        copying, word = place.matched > 0, words[1]
        self._prospects = [
            hash((root, last, copying, word[:1].isalnum(), word[1:2].isupper(), word[:1] == b" ")),
            hash((root, last, copying, word)),
            hash((layouts[min(2, len(layouts) - 1)], copying, word)),
        ]

    def guess(self, allows: Allows) -> Iterator[Guess]:
        place = self._place
        if place.matched:
            matched = min(place.matched, 6)
            yield Guess(self._token(-1), "suffix", matched / (matched + 2), ("copy", matched))
        for name, contexts in ("layout", self._layouts), ("prospect", self._prospects):
            if found := self._moves.likeliest(contexts, lambda move: allows(move if move >= 0 else self._token(move))):
                index, move, support = found
                token = move if move >= 0 else self._token(move)
                yield Guess(
                    token,
                    "suffix",
                    0.15 + 0.12 * support,
                    (name, index // 2 if name == "layout" else index, support, move < 0),
                )

    def after(self, token: int) -> "LayoutCursor":
        last = _BLANK if self._place.original.spelling.wordy[token] else token
        same = last == self._last == _BLANK
        layouts = self._layouts if same else rolled(self._layouts, self._root, last, _LAYOUT)
        return LayoutCursor(self._moves, self._root, layouts, last, self._place.after(token))

    def learn(self, token: int) -> None:
        original = self._place.original
        piece, move = original.spelling.pieces[token], token
        if original.spelling.wordy[token] or self._place.matched:
            copies = (
                copy
                for copy, start in zip(_COPIES, self._starts, strict=True)
                if original.text.startswith(piece, start)
            )
            move = next(copies, token)
        self._moves.add(self._layouts + self._prospects, move)

    def _token(self, copy: int) -> int:
        return self._place.original.token_at(self._starts[~copy])
