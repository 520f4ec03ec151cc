"""A step's records: what each choice runs and waits for, and what it has committed until that is reported."""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct
from msgspec.structs import replace

from asyncspec.decoding.choice import Choice
from asyncspec.drafters.cursors import CursorSet
from asyncspec.drafters.draft import Guesses
from asyncspec.scheduling.overlap import Timing
from asyncspec.scheduling.scheduler import Scheduler
from asyncspec.types.events import Event, Source, Stats
from asyncspec.types.plan import Picks, Row, Run, Sampling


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

    def surprise(self, picks: dict[Choice, Picks]) -> float:
        """The mean by which first guesses, verified or not, beat their chances. 0 unless drafts were optional."""
        if self.timing.gain is None:
            return 0.0
        errors = [
            (picks[choice].tokens[0] == slot.token) - slot.chance
            for choice, draft in self.drafts.items()
            if (slot := draft.slots[0]).forecast
        ]
        return sum(errors) / max(1, len(errors))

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


class Commit(Struct, gc=False):
    """What one choice took from a step."""

    draft: Guesses
    picks: Picks
    picked: int  # how many of the picks were offered to the choice
    tokens: list[int]  # that it took
    accepted: int
    cursors: CursorSet | None  # before the tokens

    def count(self, choice: Choice, totals: Stats) -> None:
        totals.generation_tokens += len(self.tokens)
        if not choice.reported and choice.index == 0 and choice.written == len(self.tokens):
            totals.prompt_tokens += choice.prompt_length
            totals.prefix_cache_queries += choice.prompt_length
            totals.prefix_cache_hits += min(choice.cached_tokens, choice.prompt_length)
        if self.draft.tokens:
            choice.speculation.record(self.draft.sources, self.accepted)
            totals.speculation.record(self.draft.sources, self.accepted)

    def event(self, choice: Choice) -> Event:
        draft, accepted = self.draft, self.accepted
        sources: list[Source] = draft.sources[:accepted]
        for slot in draft.slots[accepted : self.picked]:
            sources.append("sampled" if slot.forced is None else "forced")
        if len(sources) != len(self.tokens):  # the reply ended early, or with an EOS that needed no row
            sources = [*sources, "forced"][: len(self.tokens)]
        return choice.event(sources, len(draft.tokens) - accepted, self.picks.logprobs)


def run_of(choice: Choice, count: int, draft: Guesses | None) -> Run:
    start = choice.computed
    tokens = choice.tokens[start : start + count]
    if draft:
        rows = [choice.row(index, slot.forced) for index, slot in enumerate(draft.slots)]
        run = choice.run(tokens + draft.tokens, rows, choice.rules.sampling)
        return replace(run, teaches=True) if draft.teaches else run
    if choice.scoring_prompt:
        rows = [Row(0, token) for token in choice.tokens[start + 1 : start + count + 1]]
        return choice.run(tokens, rows, Sampling(logprobs=choice.rules.request.params.prompt_logprobs))
    return choice.run(tokens, [], Sampling())
