"""Guesses what followed the recent tokens before: in this request, and in earlier outputs with the same salt."""

from collections.abc import Iterator
from typing import NamedTuple

from asyncspec.decoding.choice import Choice
from asyncspec.drafters.followers import FollowerTable, rolled
from asyncspec.drafters.protocol import Allows, Guess


class SuffixDrafter:
    def __init__(self, pieces: list[bytes], shortest: int, longest: int) -> None:
        self.shortest, self.longest = shortest, longest
        self.shared = FollowerTable()
        # In a context, " The" and "the" are one word.
        first: dict[bytes, int] = {}
        self.words = [first.setdefault(piece.lower().strip() or piece, token) for token, piece in enumerate(pieces)]

    def start(self, choice: Choice) -> "SuffixCursor":
        own, root = FollowerTable(), hash(choice.salt)
        contexts: list[int] = []
        for token in choice.tokens:
            own.add(contexts, token)
            contexts = rolled(contexts, root, self.words[token], self.longest)
        return SuffixCursor(self, own, root, contexts)


class SuffixCursor(NamedTuple):
    drafter: SuffixDrafter
    own: FollowerTable
    root: int
    contexts: list[int]  # of the last 1, 2, 3... tokens

    def guess(self, allows: Allows) -> Iterator[Guess]:
        contexts = self.contexts[self.drafter.shortest - 1 :]
        for own, table in (True, self.own), (False, self.drafter.shared):
            if found := table.likeliest(contexts, allows):
                index, token, support = found
                length = index + self.drafter.shortest
                yield Guess(token, "suffix", (length + support - 0.5) / (length + support + 6), (own, length, support))

    def after(self, token: int) -> "SuffixCursor":
        drafter = self.drafter
        contexts = rolled(self.contexts, self.root, drafter.words[token], drafter.longest)
        return SuffixCursor(drafter, self.own, self.root, contexts)

    def learn(self, token: int) -> None:
        self.own.add(self.contexts, token)
        self.drafter.shared.add(self.contexts, token)
