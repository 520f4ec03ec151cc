"""The tokens that a request rules out: all but `allowed_token_ids`, and each that would complete a bad word."""

from asyncspec.models.tokenizer import Tokenizer
from asyncspec.types.mask import Mask, all_but, mask_of
from asyncspec.types.request import SamplingParams


class _Ending:
    """Some last tokens of a reply, in a tree that is read from the latest backwards."""

    def __init__(self) -> None:
        self.banned: list[int] = []  # the tokens that would complete a word after these
        self.earlier: dict[int, _Ending] = {}


class Bans:
    def __init__(self, params: SamplingParams, tokenizer: Tokenizer) -> None:
        self._size = size = tokenizer.vocab_size
        self._root = _Ending()
        self.reach = 0  # how many tokens of output `after` needs
        for word in params.bad_words or ():
            for spelling in word.lstrip(), f" {word.lstrip()}":  # at the start of a text, and inside one
                if (tokens := tokenizer.encode(spelling)) and tokens[-1] < size:
                    self._add(tokens)
        self._always = [mask_of(params.allowed_token_ids, size)] if params.allowed_token_ids else []
        if self._root.banned:
            self._always.append(all_but(self._root.banned, size))

    def after(self, output: list[int]) -> list[Mask]:
        """The masks for the next token, the most binding first."""
        ending, banned = self._root, []
        for token in reversed(output):
            if token not in ending.earlier:
                break
            ending = ending.earlier[token]
            banned += ending.banned
        return [*self._always, all_but(banned, self._size)] if banned else self._always

    def _add(self, tokens: list[int]) -> None:
        ending = self._root
        for token in reversed(tokens[:-1]):
            ending = ending.earlier.setdefault(token, _Ending())
        ending.banned.append(tokens[-1])
        self.reach = max(self.reach, len(tokens) - 1)
