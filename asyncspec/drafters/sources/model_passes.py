"""The forward passes of a draft model. It picks with the target's guide, sampler and noise, on pages of its own."""

import math
import time
from collections import abc

from msgspec.structs import replace

from asyncspec.decoding.choice import Choice
from asyncspec.drafters.cursors import Guess
from asyncspec.drafters.draft import Draft
from asyncspec.models.tokenizer import Tokenizer
from asyncspec.scheduling.costs import CostModel, RunSize
from asyncspec.scheduling.pages import PagePool
from asyncspec.scheduling.sequence import Sequence
from asyncspec.types.errors import StartupError
from asyncspec.types.plan import PAGE_SIZE, Run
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


class _DraftSequence(Sequence):
    """The tokens of a choice that the draft model has been given. It catches up only when a guess is wanted."""

    committed = 0  # how many of the computed tokens are known to be the choice's own, not guesses
    context = 0  # how many of all its tokens are

    @property
    def settled(self) -> int:
        return self.context - 1


class DraftModel:
    def __init__(self, runner: Runner, pool: PagePool, costs: CostModel, max_rows: int) -> None:
        self.runner = runner
        self.pool = pool
        self.costs = costs
        self._max_rows = max_rows
        self._sequences: dict[Choice, _DraftSequence] = {}

    def next_run(self, draft: Draft) -> RunSize | None:
        """The run that a guess for this draft takes, or None if the sequence is too long for this model."""
        length = draft.context + len(draft.tokens)
        if length > self.runner.info.max_positions:
            return None
        sequence = self._sequences.get(draft.choice)
        computed = sequence.computed if sequence else 0
        return RunSize(length - computed, 1, computed)

    def guess(self, drafts: abc.Sequence[Draft]) -> dict[Draft, Guess]:
        """One batched pass. A sequence with more unread tokens than fit reads some of them, and gives no guess."""
        started = time.perf_counter()
        runs: dict[Draft, Run] = {}
        rows = self._max_rows
        for draft in drafts:
            if run := self._run(draft, rows):
                runs[draft] = run
                rows -= len(run.tokens)
        if not runs:
            return {}

        try:
            self.runner.forward(self.pool.plan({self._sequences[draft.choice]: run for draft, run in runs.items()}))
            all_picks = self.runner.pick(
                [[draft.mask(len(draft.tokens)) for _ in run.rows] for draft, run in runs.items()]
            )()
        except Exception:  # what the runner remembers of them is now unknown
            for draft in runs:
                self.pool.shrink(self._sequences.pop(draft.choice), 0)
            raise
        guesses = {}
        for (draft, run), picks in zip(runs.items(), all_picks, strict=True):
            self._sequences[draft.choice].computed += len(run.tokens)
            if picks.tokens:
                confidence = math.exp(picks.logprobs[0].logprob)
                guesses[draft] = Guess(picks.tokens[0], 0.3 + 0.65 * confidence, int(confidence * 7.99))
        self.costs.observe([RunSize.of(run) for run in runs.values()], time.perf_counter() - started)
        return guesses

    def rewind(self, choice: Choice) -> None:
        """Drops the guesses that were not committed. Call it before a step's first pass."""
        if not (sequence := self._sequences.get(choice)):
            return
        agreed = sequence.committed
        end = min(sequence.computed, len(choice.tokens) - 1)
        while agreed < end and sequence.tokens[agreed] == choice.tokens[agreed]:
            agreed += 1
        del sequence.tokens[agreed:], sequence.digests[agreed // PAGE_SIZE :]
        self.pool.shrink(sequence, agreed)
        self.pool.publish(sequence, sequence.committed)  # only here does a window move on, so no rewind goes behind it
        sequence.committed = agreed

    def forget(self, choice: Choice) -> None:
        self.rewind(choice)  # which offers its last pages to the prefix cache
        if sequence := self._sequences.pop(choice, None):
            self.pool.shrink(sequence, 0)

    def _run(self, draft: Draft, max_rows: int) -> Run | None:
        choice = draft.choice
        if not (sequence := self._sequences.get(choice)):
            sequence = self._sequences[choice] = _DraftSequence(list(choice.tokens), choice.salt)
            sequence.prompt_length, sequence.preamble = choice.prompt_length, choice.preamble
            sequence.committed = self.pool.reuse(sequence)
        sequence.tokens += choice.tokens[len(sequence.tokens) :]
        sequence.tokens[draft.context :] = draft.tokens
        sequence.context = draft.context

        start = sequence.computed
        end = self.pool.grow(sequence, min(len(sequence.tokens), start + max_rows))
        if end <= start:
            return None
        rows = [choice.row(len(draft.tokens), None)] if end == len(sequence.tokens) else []
        sampling = replace(choice.rules.sampling, logprobs=0)  # its own logprob is the best sign of a good guess
        return sequence.run(sequence.tokens[start:end], rows, sampling)
