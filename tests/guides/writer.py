"""Writes replies under a guide as the engine would, with random numbers for logits."""

from dataclasses import dataclass

import numpy as np

from asyncspec.types.constraint import Constraint
from asyncspec.types.errors import GuideError


@dataclass
class Reply:
    tokens: list[int]
    text: str
    ended: bool
    steered: list


class Writer:
    def __init__(self, tokenizer, compiler):
        self.tokenizer = tokenizer
        self.compiler = compiler

    async def compile(self, **fields):
        return await self.compiler.compile(Constraint(**fields))

    def token(self, text):
        return self.tokenizer.pieces.index(text.encode())

    def allowed(self, guide):
        mask = guide.mask()
        if mask is None:
            return np.arange(self.tokenizer.vocab_size)
        return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))

    def write(self, compiled, *, budget=200, seed=0, bias=None, junk=None):
        """`bias` is by token id. `junk` is a generator for drafts, which are walked before each token and dropped."""
        random, tokens, steered = np.random.default_rng(seed), [], {}
        guide, ended = compiled.start(budget), False
        while len(tokens) < budget and not ended:
            if junk is not None:
                self._walk_aside(guide, junk)
            logits = random.gumbel(size=self.tokenizer.vocab_size)
            for token, amount in (bias or {}).items():
                logits[token] += amount
            while True:
                steered |= dict.fromkeys(guide.steered)
                token = guide.forced()
                if token is None:
                    allowed = self.allowed(guide)
                    token = int(allowed[logits[allowed].argmax()])
                if (ended := token in self.tokenizer.eos_ids) or not (moved := guide.after(token)).retry:
                    break
                guide = moved.retry
            if not ended:
                tokens.append(token)
                guide = moved
        text = self.tokenizer.decode(tokens)
        if ended:
            compiled.check(text)
        return Reply(tokens, text, ended, list(steered))

    def follow(self, compiled, *parts, budget=1000):
        """The position after some text, or None. A part that is one token is written as that token."""
        guide = compiled.start(budget)
        for part in parts:
            data = part.encode()
            while data:
                pieces = self.tokenizer.pieces
                fitting = [int(token) for token in self.allowed(guide) if data.startswith(pieces[token])]
                if not fitting:
                    return None
                token = max(fitting, key=lambda token: (len(pieces[token]), token))
                guide, data = guide.after(token), data[len(pieces[token]) :]
                if guide.retry:
                    return None
        return guide

    def accepts(self, compiled, *parts):
        """Whether the guide lets a reply be this text. The final check must agree with it."""
        guide = self.follow(compiled, *parts)
        accepted = guide is not None and set(self.tokenizer.eos_ids) <= set(self.allowed(guide))
        if accepted:
            compiled.check("".join(parts))
        return accepted

    def _walk_aside(self, guide, random):
        for _ in range(random.integers(4)):
            token = guide.forced()
            if token is None:
                guide.allows(int(random.integers(self.tokenizer.vocab_size)))
                token = int(random.choice(self.allowed(guide)))
            if token in self.tokenizer.eos_ids:
                return
            guide = guide.after(token)


def passes_check(compiled, text):
    try:
        compiled.check(text)
    except GuideError:
        return False
    return True
