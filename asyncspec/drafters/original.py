"""Keeps a reply's place in a text that it copies from, across edits.

It works on bytes, because a copied word is seldom the same tokens: " Paris" in a prompt is "Par" "is" after a quote.
"""

import re
from itertools import accumulate, pairwise
from typing import NamedTuple

_REACH = 8192  # bytes either side of the place that are searched, so that the cost does not grow with the text
_CLUES = 4  # recent tokens that are compared to find the place
_WORD = re.compile(rb"[A-Za-z\x80-\xff]{1,16}|\s{1,16}|.")


class Spelling:
    """Tokens and their bytes, both ways."""

    def __init__(self, pieces: list[bytes]) -> None:
        self.pieces = pieces
        self.tokens = {piece: token for token, piece in enumerate(pieces)}
        self.wordy = [piece.lstrip()[:1].isalnum() or not piece.isascii() for piece in pieces]

    def first_token(self, word: bytes) -> int:
        """By byte-pair encoding, taking the lower id for the earlier merge, as vocabularies are ordered."""
        tokens, unknown = self.tokens, len(self.pieces)
        parts = [word[index : index + 1] for index in range(len(word))]
        while ranks := [tokens.get(left + right, unknown) for left, right in pairwise(parts)]:
            if (rank := min(ranks)) == unknown:
                break
            index = ranks.index(rank)
            parts[index : index + 2] = [self.pieces[rank]]
        return tokens.get(parts[0], -1)


class Original:
    def __init__(self, spelling: Spelling, tokens: list[int]) -> None:
        self.spelling = spelling
        pieces = [spelling.pieces[token] for token in tokens]
        self.text = b"".join(pieces)
        self._tokens = dict(zip(accumulate(map(len, pieces), initial=0), tokens, strict=False))  # by offset

    def token_at(self, offset: int) -> int:
        """The text's own token; or within one, how a word that began there would begin. -1 at the end."""
        if offset not in self._tokens:
            word = _WORD.match(self.text, offset)
            self._tokens[offset] = self.spelling.first_token(word[0]) if word else -1
        return self._tokens[offset]


class Place(NamedTuple):
    original: Original
    offset: int  # of what would be copied next
    matched: int = 0  # tokens in a row, just before it
    recent: tuple[bytes, ...] = ()  # the reply's last tokens

    def after(self, token: int) -> "Place":
        original, offset, matched, recent = self
        piece = original.spelling.pieces[token]
        recent = (*recent[1 - _CLUES :], piece)
        if original.text.startswith(piece, offset):
            return Place(original, offset + len(piece), matched + 1, recent)

        matched = 0
        for count in range(1 if original.spelling.wordy[token] else 3, len(recent) + 1):
            end = self._find(b"".join(recent[-count:]), alone=count == 1)
            if end >= 0:
                offset, matched = end, count
            elif count > 1:
                break
        return Place(original, offset, matched, recent)

    def _find(self, clue: bytes, *, alone: bool) -> int:
        """Where the clue ends: its first occurrence after the place, or else its last before."""
        text, start = self.original.text, self.offset
        ahead, behind = start + _REACH, max(0, start - _REACH)
        for wanted in (b" " + clue.lstrip(), clue) if alone else (clue,):  # a lone token most likely starts a word
            found = text.find(wanted, start, ahead)
            if found >= 0 or (found := text.rfind(wanted, behind, start + len(wanted))) >= 0:
                return found + len(wanted)
        return -1
