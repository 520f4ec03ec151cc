"""Keeps a reply aligned with a reference, a text that it copies from with edits: a prompt or a prediction.

It works on bytes, because a copied word is seldom the same tokens: " Paris" in a prompt is "Par" "is" after a quote.
"""

import re
from array import array
from itertools import accumulate, pairwise
from typing import NamedTuple

_REACH = 8192  # bytes either side of the offset that are searched, so that the cost does not grow with the text
_RECENT = 4  # tokens that are searched for in the reference, to align again after an edit
_UNKNOWN = -2
_WORD = re.compile(rb"[A-Za-z\x80-\xff]{1,16}|\s{1,16}|.")


class TokenBytes:
    """Tokens and their bytes, both ways."""

    def __init__(self, pieces: list[bytes]) -> None:
        self.pieces = pieces
        self.tokens = {piece: token for token, piece in enumerate(pieces)}
        self.starts_word = [piece.lstrip()[:1].isalnum() or not piece.isascii() for piece in pieces]

    def first_token(self, word: bytes) -> int:
        """The word's first token under byte-pair encoding. Ids stand in for merge ranks, which they usually follow."""
        tokens, unknown = self.tokens, len(self.pieces)
        parts = [word[index : index + 1] for index in range(len(word))]
        while ranks := [tokens.get(left + right, unknown) for left, right in pairwise(parts)]:
            if (rank := min(ranks)) == unknown:
                break
            index = ranks.index(rank)
            parts[index : index + 2] = [self.pieces[rank]]
        return tokens.get(parts[0], -1)


class Reference:
    def __init__(self, token_bytes: TokenBytes, tokens: list[int]) -> None:
        self.token_bytes = token_bytes
        pieces = [token_bytes.pieces[token] for token in tokens]
        self.text = b"".join(pieces)
        self._tokens = array("i", [_UNKNOWN]) * (len(self.text) + 1)  # by offset
        for offset, token in zip(accumulate(map(len, pieces), initial=0), tokens, strict=False):
            self._tokens[offset] = token

    def token_at(self, offset: int) -> int:
        """The token that starts here, or -1 at the end. Inside a token, the rest of the word is tokenized afresh."""
        if self._tokens[offset] == _UNKNOWN:
            word = _WORD.match(self.text, offset)
            self._tokens[offset] = self.token_bytes.first_token(word[0]) if word else -1
        return self._tokens[offset]


class Alignment(NamedTuple):
    reference: Reference
    offset: int  # of what would be copied next
    matched: int = 0  # how many of the reply's last tokens match the reference
    recent: tuple[bytes, ...] = ()  # the reply's last tokens

    def after(self, token: int) -> "Alignment":
        reference, offset, matched, recent = self
        piece = reference.token_bytes.pieces[token]
        recent = (*recent[1 - _RECENT :], piece)
        if reference.text.startswith(piece, offset):
            return Alignment(reference, offset + len(piece), matched + 1, recent)

        matched = 0
        for count in range(1 if reference.token_bytes.starts_word[token] else 3, len(recent) + 1):
            end = self._find(b"".join(recent[-count:]), alone=count == 1)
            if end >= 0:
                offset, matched = end, count
            elif count > 1:
                break
        return Alignment(reference, offset, matched, recent)

    def _find(self, recent: bytes, *, alone: bool) -> int:
        """Where `recent` ends in the reference: its first occurrence after the offset, or else its last before."""
        text, start = self.reference.text, self.offset
        ahead, behind = start + _REACH, max(0, start - _REACH)
        for wanted in (b" " + recent.lstrip(), recent) if alone else (recent,):  # one token likely starts a word
            found = text.find(wanted, start, ahead)
            if found >= 0 or (found := text.rfind(wanted, behind, start + len(wanted))) >= 0:
                return found + len(wanted)
        return -1
