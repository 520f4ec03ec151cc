"""Guesses what the target found likeliest after the same few tokens: in earlier rows, and in `asyncspec learn`."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from asyncspec.decoding.choice import Choice
from asyncspec.decoding.noise import gumbel
from asyncspec.drafters.cursors import Allows, Guess
from asyncspec.drafters.draft import Draft
from asyncspec.drafters.drafter import Drafter
from asyncspec.drafters.sources.likeliest import Contexts, LikeliestTable, contexts_after, contexts_of
from asyncspec.types.plan import Likeliest

_PLACES = 1 << 18  # 9 MB
_DOUBT = 0.7  # a context that was seen n times leaves a share of _DOUBT / (n + _DOUBT) to the shorter ones
_FAMILIAR = 2.5  # a token that is already in the request is so much likelier than a table of other texts says
_READ = 1024  # tokens of the prompt that count for that
_GUESSES = 2
_LEAST_CHANCE = 0.02
_HOTTEST = 2.0  # temperature; above it, the table knows little of the pick anyway


class LearningDrafter(Drafter):
    source = "suffix"
    learns_rows = True

    def __init__(self, stored: LikeliestTable | None = None) -> None:
        self.stored = stored  # for every salt, and never added to
        self.served = LikeliestTable(_PLACES)  # whose contexts include the salt

    def start(self, choice: Choice) -> "LearningCursor | None":
        if not choice.rules.has_free_text:
            return None
        position, familiar = len(choice.tokens), set(choice.tokens[-_READ:])
        return LearningCursor(self, choice, _salt(choice), familiar, position, _contexts(choice, position))

    def learn_rows(self, draft: Draft, rows: list[Likeliest]) -> None:
        choice = draft.choice
        salt, contexts = _salt(choice), _contexts(choice, draft.context)
        for index, row in enumerate(rows):
            if index:
                contexts = contexts_after(contexts, draft.tokens[index - 1])
            if row and draft.context + index > choice.prompt_length:  # else it is the prompt's last row
                for context in contexts:
                    self.served.add(context ^ salt, row)


class LearningCursor(NamedTuple):
    drafter: LearningDrafter
    choice: Choice
    salt: int
    familiar: set[int]
    position: int  # in the choice's tokens
    contexts: Contexts

    def guess(self, allows: Allows) -> Iterator[Guess]:
        weights, longest = self._probabilities()
        rest = 1 - sum(weights.values())
        for token in self.familiar.intersection(weights):
            weights[token] *= _FAMILIAR
        if temperature := min(self.choice.rules.sampling.temperature, _HOTTEST):  # the pick's own noise is known
            key = self.choice.row(self.position - len(self.choice.tokens), None).key
            for token, weight in weights.items():
                weights[token] = weight * math.exp(temperature * gumbel(key, token))
        total = max(rest, 0.0) + sum(weights.values())
        for token in sorted(weights, key=weights.__getitem__, reverse=True)[:_GUESSES]:
            if (chance := weights[token] / total) > _LEAST_CHANCE:
                yield Guess(token, chance, ("likeliest", longest, int(8 * math.sqrt(chance))))

    def after(self, token: int) -> "LearningCursor":
        drafter, choice, salt, familiar, position, contexts = self
        return LearningCursor(drafter, choice, salt, familiar, position + 1, contexts_after(contexts, token))

    def learn(self, token: int) -> None:
        self.familiar.add(token)

    def _probabilities(self) -> tuple[dict[int, float], int]:
        """Also the length of the longest context that is known."""
        drafter, left, longest = self.drafter, 1.0, 0
        weights: dict[int, float] = {}
        for length in range(len(self.contexts), 0, -1):
            context = self.contexts[length - 1]
            found = drafter.served.get(context ^ self.salt), drafter.stored.get(context) if drafter.stored else (0, ())
            if seen := found[0][0] + found[1][0]:
                longest, share = longest or length, left / (seen + _DOUBT)
                left = share * _DOUBT
                for count, tokens in found:
                    for token, probability in tokens:
                        weights[token] = weights.get(token, 0.0) + share * count * probability
        return weights, longest


def _salt(choice: Choice) -> int:
    return hash(choice.salt) % 2**64


def _contexts(choice: Choice, position: int) -> Contexts:
    return contexts_of(choice.tokens[max(choice.prompt_length, position - 3) : position])
