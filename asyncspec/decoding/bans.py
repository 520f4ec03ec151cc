"""The tokens that a request rules out: all but `allowed_token_ids`, and each that would complete a bad word."""

from collections import defaultdict

from asyncspec.models.tokenizer import Tokenizer
from asyncspec.types.mask import Mask, all_but, mask_of
from asyncspec.types.request import SamplingParams


class Bans:
    def __init__(self, params: SamplingParams, tokenizer: Tokenizer) -> None:
        self._size = size = tokenizer.vocab_size
        self._last_tokens: dict[tuple[int, ...], list[int]] = defaultdict(list)  # of the words, by those before
        for word in params.bad_words or ():
            for spelling in word.lstrip(), f" {word.lstrip()}":  # at the start of a text, and inside one
                if (tokens := tokenizer.encode(spelling)) and tokens[-1] < size:
                    self._last_tokens[tuple(tokens[:-1])].append(tokens[-1])
        self._always = [mask_of(params.allowed_token_ids, size)] if params.allowed_token_ids else []
        if single := self._last_tokens.pop((), None):
            self._always.append(all_but(single, size))
        self._lengths = {*map(len, self._last_tokens)}
        self.reach = max(self._lengths, default=0)  # how many tokens of output `after` needs

    def after(self, output: list[int]) -> list[Mask]:
        """The masks for the next token, the most binding first."""
        ends = {tuple(output[-length:]) for length in self._lengths}
        banned = [token for end in ends for token in self._last_tokens.get(end, ())]
        return [*self._always, all_but(banned, self._size)] if banned else self._always
