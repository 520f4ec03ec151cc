"""Guesses what followed the recent tokens before: in this request, and in earlier outputs with the same salt."""

from collections.abc import Iterator

from asyncspec.decoding.choice import Choice
from asyncspec.drafters.protocol import Guess, Tip

Followers = tuple[int, ...]  # the tokens that came after a context, latest first
Index = dict[int, Followers]  # by the context's hash

_FOLLOWERS = 6
_SHARED_CONTEXTS = 150_000  # in each of two generations; about 20 MB in all


class SuffixDrafter:
    def __init__(self, pieces: list[bytes], shortest: int, longest: int) -> None:
        self._shortest, self._longest = shortest, longest
        self._own: dict[Choice, tuple[Index, int]] = {}
        self._young: Index = {}
        self._old: Index = {}

    def guess(self, tip: Tip) -> Iterator[Guess]:
        choice = tip.choice
        if choice not in self._own:
            self.learn(choice)
        own, _ = self._own[choice]
        keys = self._keys(choice, (choice.tokens[-self._longest :] + tip.tokens)[-self._longest :])
        for name, lookup in ("own", own.get), ("shared", self._shared):
            for length in range(len(keys), self._shortest - 1, -1):
                followers = lookup(keys[length - 1])
                token = followers and next(
                    filter(tip.allows, sorted(followers, key=followers.count, reverse=True)), None
                )
                if followers and token is not None:
                    count = followers.count(token)
                    yield Guess(
                        token, "suffix", length / (length + 2), (name, length, min(count, 3), count == len(followers))
                    )
                    break

    def learn(self, choice: Choice) -> None:
        own, indexed = self._own.get(choice) or ({}, 1)
        tokens = choice.tokens
        for position in range(indexed, len(tokens)):
            token = (tokens[position],)
            for key in self._keys(choice, tokens[max(0, position - self._longest) : position]):
                own[key] = token + own.get(key, ())[: _FOLLOWERS - 1]
                if position >= choice.prompt_length:
                    self._young[key] = token + self._shared(key)[: _FOLLOWERS - 1]
        self._own[choice] = own, len(tokens)
        if len(self._young) > _SHARED_CONTEXTS:
            self._young, self._old = {}, self._young

    def forget(self, choice: Choice) -> None:
        self._own.pop(choice, None)

    def _shared(self, key: int) -> Followers:
        return self._young.get(key) or self._old.get(key, ())

    def _keys(self, choice: Choice, recent: list[int]) -> list[int]:
        key = hash(choice.salt)
        return [key := hash((key, token)) for token in reversed(recent)]
