"""A small model that guesses with the target's guide, sampler and noise. It has pages of its own."""

import math
import time
from collections import abc

from msgspec.structs import replace

from asyncspec.decoding.choice import Choice
from asyncspec.drafters.draft import Draft
from asyncspec.drafters.protocol import Guess
from asyncspec.models.tokenizer import Tokenizer
from asyncspec.scheduling.costs import CostModel, Shape
from asyncspec.scheduling.pages import PagePool
from asyncspec.scheduling.sequence import Sequence
from asyncspec.types.errors import StartupError
from asyncspec.types.plan import PAGE_SIZE, Run, pages_for
from asyncspec.types.runner import Runner


def check_same_tokenizer(target: Tokenizer, draft: Tokenizer, name: str) -> None:
    for token in range(max(target.vocab_size, draft.vocab_size)):
        if target.pieces[token : token + 1] != draft.pieces[token : token + 1]:
            ours, theirs = (
                repr(tokenizer.decode([token])) if token < tokenizer.vocab_size else "missing"
                for tokenizer in (target, draft)
            )
            raise StartupError(
                f"The draft model {name} has a different tokenizer: "
                f"token {token} is {theirs} there and {ours} in the target."
            )


class DraftModel:
    """Each choice has a shadow: the tokens that this model has seen of it. A shadow lags until a guess is wanted."""

    def __init__(self, runner: Runner, pool: PagePool, costs: CostModel, max_rows: int) -> None:
        self.runner = runner
        self.pool = pool
        self.costs = costs
        self._max_rows = max_rows
        self._shadows: dict[Choice, Sequence] = {}
        self._settled: dict[Choice, int] = {}  # how many of a shadow's tokens are known to be committed

    def lag(self, draft: Draft) -> Shape | None:
        """The run that a guess for this draft takes, or None if the sequence is too long for this model."""
        length = draft.context + len(draft.tokens)
        if length > self.runner.info.max_positions:
            return None
        shadow = self._shadows.get(draft.choice)
        computed = shadow.computed if shadow else 0
        return Shape(length - computed, 1, computed)

    def guess(self, drafts: abc.Sequence[Draft]) -> dict[Draft, Guess]:
        """One batched pass. A shadow that lags by more than a pass can hold catches up in part, and gives no guess."""
        started = time.perf_counter()
        runs: dict[Draft, Run] = {}
        rows = self._max_rows
        for draft in drafts:
            if run := self._run(draft, rows):
                runs[draft] = run
                rows -= len(run.tokens)
        if not runs:
            return {}

        self.runner.forward(list(runs.values()))
        all_picks = self.runner.pick([[draft.mask(len(draft.tokens)) for _ in run.rows] for draft, run in runs.items()])
        guesses = {}
        for (draft, run), picks in zip(runs.items(), all_picks, strict=True):
            self._shadows[draft.choice].computed += len(run.tokens)
            if picks.tokens:
                confidence = math.exp(picks.logprobs[0].logprob)
                guesses[draft] = Guess(picks.tokens[0], "draft_model", 0.3 + 0.65 * confidence, int(confidence * 7.99))
        self.costs.observe([Shape.of(run) for run in runs.values()], time.perf_counter() - started)
        return guesses

    def learn(self, choice: Choice) -> None:
        """Cuts the shadow back to what was committed."""
        if not (shadow := self._shadows.get(choice)):
            return
        since = agreed = self._settled[choice]
        end = min(shadow.computed, len(choice.tokens) - 1)
        while agreed < end and shadow.tokens[agreed] == choice.tokens[agreed]:
            agreed += 1
        del shadow.tokens[agreed:], shadow.digests[agreed // PAGE_SIZE :]
        self.pool.shrink(shadow, agreed)
        self.pool.publish(shadow, since)
        self._settled[choice] = agreed

    def forget(self, choice: Choice) -> None:
        if shadow := self._shadows.pop(choice, None):
            self.pool.shrink(shadow, 0)
            del self._settled[choice]

    def _run(self, draft: Draft, max_rows: int) -> Run | None:
        choice = draft.choice
        if choice not in self._shadows:
            self._shadows[choice], self._settled[choice] = Sequence(list(choice.tokens), choice.salt), 0
            self._settled[choice] = self.pool.reuse(self._shadows[choice])
        shadow = self._shadows[choice]
        shadow.tokens += choice.tokens[len(shadow.tokens) :]
        shadow.tokens[draft.context :] = draft.tokens

        start = shadow.computed
        end = self.pool.grow(shadow, min(len(shadow.tokens), start + max_rows))
        if end <= start:
            return None
        rows = [choice.row(len(draft.tokens), None)] if end == len(shadow.tokens) else []
        sampling = replace(choice.rules.sampling, logprobs=0)  # its own logprob is the best sign of a good guess
        history = choice.history(draft.tokens)
        return Run(shadow.tokens[start:end], start, shadow.pages[: pages_for(end)], rows, sampling, *history)
