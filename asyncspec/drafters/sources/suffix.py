"""Guesses what followed the recent tokens before: in this request, and in earlier outputs with the same salt."""

from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

from asyncspec.decoding.choice import Choice
from asyncspec.decoding.rules import Rules
from asyncspec.drafters.cursors import Allows, Guess
from asyncspec.drafters.drafter import Drafter
from asyncspec.drafters.sources.ngrams import NgramTable, next_contexts

_READ = 8192  # the most tokens that are indexed at once, since a step waits for it


class SuffixDrafter(Drafter):
    source = "suffix"

    def __init__(self, pieces: list[bytes], shortest: int, longest: int) -> None:
        self.shortest, self.longest = shortest, longest
        self.shared = NgramTable()
        self._after_prompts: WeakKeyDictionary[Rules, SuffixCursor] = WeakKeyDictionary()  # for their other choices
        # Contexts ignore case and spaces, so " The" and "the" get one id here.
        first: dict[bytes, int] = {}
        self.words = [first.setdefault(piece.lower().strip() or piece, token) for token, piece in enumerate(pieces)]

    def start(self, choice: Choice) -> "SuffixCursor":
        rules = choice.rules
        if rules not in self._after_prompts:
            self._after_prompts[rules] = SuffixCursor(self, NgramTable(), hash(choice.salt), []).read(
                rules.request.prompt
            )
        prompt = self._after_prompts[rules]
        return prompt._replace(own=prompt.own.branch()).read(choice.tokens[choice.prompt_length :])


class SuffixCursor(NamedTuple):
    drafter: SuffixDrafter
    own: NgramTable
    root: int
    contexts: list[int]  # of the last 1, 2, 3... tokens

    def guess(self, allows: Allows) -> Iterator[Guess]:
        contexts = self.contexts[self.drafter.shortest - 1 :]
        for own, table in (True, self.own), (False, self.drafter.shared):
            if found := table.likeliest(contexts, allows):
                index, token, support = found
                length = index + self.drafter.shortest
                yield Guess(token, (length + support - 0.5) / (length + support + 6), (own, length, support))

    def after(self, token: int) -> "SuffixCursor":
        drafter = self.drafter
        contexts = next_contexts(self.contexts, self.root, drafter.words[token], drafter.longest)
        return SuffixCursor(drafter, self.own, self.root, contexts)

    def read(self, tokens: list[int]) -> "SuffixCursor":
        """The position after tokens that only this request learns from."""
        drafter, own, root, contexts = self
        for token in tokens[-_READ:]:
            own.add(contexts, token)
            contexts = next_contexts(contexts, root, drafter.words[token], drafter.longest)
        return SuffixCursor(drafter, own, root, contexts)

    def learn(self, token: int) -> None:
        self.own.add(self.contexts, token)
        self.drafter.shared.add(self.contexts, token)
