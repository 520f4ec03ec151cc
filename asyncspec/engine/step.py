"""One step between its launch and its commit: what each choice runs, and what it waits for."""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct

from asyncspec.decoding.choice import Choice
from asyncspec.drafters.draft import Guesses
from asyncspec.scheduling.overlap import Timing
from asyncspec.scheduling.scheduler import Scheduler
from asyncspec.types.plan import Row, Run, Sampling


class Step(Struct):
    plan: dict[Choice, Run]
    chunks: dict[Choice, int]  # pending tokens that each runs; these two lose a choice that is removed meanwhile
    drafts: dict[Choice, Guesses]  # of the choices that pick
    timing: Timing
    passable: bool  # whether the next step may start before this one's picks are read
    passed: bool = False  # whether it did
    error: Exception | None = None  # from the launch

    def drop(self, choice: Choice) -> None:
        self.chunks.pop(choice, None)
        self.drafts.pop(choice, None)

    @contextmanager
    def presumed(self, scheduler: Scheduler[Choice]) -> Iterator[None]:
        """Advances the choices as the commit would. Inside the block, each pick is a reference to its run."""
        self.passed = True
        for index, choice in enumerate(self.plan):
            if choice in self.drafts:
                choice.tokens.append(~index)
            if count := self.chunks.get(choice):
                scheduler.advance(choice, choice.computed + count)
        yield
        for choice in self.drafts:
            choice.tokens.pop()


def run_of(choice: Choice, count: int, draft: Guesses | None) -> Run:
    start = choice.computed
    tokens = choice.tokens[start : start + count]
    if draft:
        rows = [choice.row(index, slot.forced) for index, slot in enumerate(draft.slots)]
        return choice.run(tokens + draft.tokens, rows, choice.rules.sampling)
    if choice.scoring_prompt:
        rows = [Row(0, token) for token in choice.tokens[start + 1 : start + count + 1]]
        return choice.run(tokens, rows, Sampling(logprobs=choice.rules.request.params.prompt_logprobs))
    return choice.run(tokens, [], Sampling())
