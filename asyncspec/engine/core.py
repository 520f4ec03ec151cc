"""The step: admit, draft, plan, run, verify and commit. No I/O and no asyncio: choices go in and events come out."""

import logging
import time
from collections.abc import Collection, Iterator
from itertools import filterfalse

from asyncspec.decoding.choice import Choice
from asyncspec.drafters.draft import Draft
from asyncspec.drafters.speculator import Speculator
from asyncspec.engine.profiling import try_step
from asyncspec.scheduling.costs import RunSize
from asyncspec.scheduling.pacing import Pacer
from asyncspec.scheduling.planner import Planner
from asyncspec.scheduling.scheduler import Scheduler
from asyncspec.scheduling.sequence import Sequence
from asyncspec.types.errors import GuideError
from asyncspec.types.events import Event, Source, Stats
from asyncspec.types.mask import Mask
from asyncspec.types.plan import Picks, Row, Run, Sampling
from asyncspec.types.runner import Runner

logger = logging.getLogger(__name__)

Outcomes = dict[Choice, Event | Exception]  # an exception ends its choice


class Core:
    def __init__(self, runner: Runner, scheduler: Scheduler[Choice], speculator: Speculator) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self.speculator = speculator
        self.pacer = Pacer()
        self.totals = Stats(pages_total=scheduler.pool.total)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, choice: Choice) -> None:
        self.scheduler.add(choice)

    def remove(self, choice: Choice) -> None:
        self.scheduler.remove(choice)
        self.speculator.forget(choice)

    def step(self) -> Outcomes:
        """Raises only if the runner cannot run any step."""
        started = time.perf_counter()
        chunks = self.pacer.select(self.scheduler.schedule(on_preempt=self.speculator.forget))
        drafts, planner = self._draft(chunks)
        plan = {choice: _run(choice, count, drafts.get(choice)) for choice, count in chunks.items()}
        try:
            self.runner.forward(list(plan.values()))
            masks = {choice: _masks(plan[choice], drafts[choice]) for choice in self._paced(drafts, drafts)}
            picks = self.runner.pick([masks.get(choice) or [None] * len(run.rows) for choice, run in plan.items()])
        except Exception as error:
            return self._fail(list(plan), error)

        picked = dict(zip(plan, picks, strict=True))
        outcomes = {choice: self._commit(drafts[choice], picked[choice]) for choice in self._paced(masks, drafts)}
        for choice in filterfalse(outcomes.__contains__, plan):  # a part of a prompt, or a pick that the pacer left out
            if choice not in drafts:
                choice.score_prompt(picked[choice].logprobs)
            self.scheduler.advance(choice, min(choice.computed + chunks[choice], len(choice.tokens) - 1))

        self.totals.steps += 1
        self.pacer.end_step()
        sizes = [RunSize.of(run) for run in plan.values()]
        self.scheduler.costs.observe(sizes, time.perf_counter() - started - planner.spent - self.pacer.spent)
        return outcomes

    def _paced(self, choices: Collection[Choice], drafts: dict[Choice, Draft]) -> Iterator[Choice]:
        yield from (choice for choice in choices if not choice.rules.guide)
        yield from self.pacer.timed({choice: len(drafts[choice].slots) for choice in choices if choice.rules.guide})

    def _draft(self, chunks: dict[Choice, int]) -> tuple[dict[Choice, Draft], Planner]:
        """A draft, perhaps empty, for each choice that picks a token in this step."""
        scheduler = self.scheduler
        picking = [choice for choice, count in chunks.items() if count == choice.pending]
        sizes = [RunSize(count, count == choice.pending, choice.computed) for choice, count in chunks.items()]
        backlog = len(picking) < len(scheduler.running)
        planner = Planner(scheduler.costs, sizes, scheduler.max_rows, backlog=backlog, fixed=self.speculator.fixed)
        drafts = self.speculator.draft(picking, planner)

        for choice, draft in drafts.items():  # a draft gets only free pages, so it never causes a preemption
            room = scheduler.pool.grow(choice, draft.context + len(draft.tokens)) - draft.context
            while len(draft.tokens) > room:
                draft.retract()
        if drafts:
            length = sum(len(draft.tokens) for draft in drafts.values()) / len(drafts)
            self.totals.draft_length += (length - self.totals.draft_length) / 16
        return drafts, planner

    def _commit(self, draft: Draft, picks: Picks) -> Event | Exception:
        """The picks end at the first that differs from the draft, so all of them are the target's own."""
        choice = draft.choice
        before = len(choice.tokens)
        try:
            tokens = draft.picks_before_error(picks.tokens)
            choice.commit(tokens, [slot.guide for slot in draft.slots])
        except Exception as error:
            if not isinstance(error, GuideError):  # its message may quote the user's text, so it is not logged
                logger.exception("A commit failed.")
            self.remove(choice)
            return error

        committed = choice.tokens[before:]
        accepted = sum(map(int.__eq__, committed, draft.tokens))
        sources: list[Source] = draft.sources[:accepted]
        sources += ["sampled" if slot.forced is None else "forced" for slot in draft.slots[accepted : len(tokens)]]
        sources = [*sources, "forced"][: len(committed)]  # an EOS that needed no row
        self._count(draft, accepted, before)

        self.scheduler.advance(choice, min(before + accepted, len(choice.tokens) - 1))
        self.speculator.learn(draft, committed)
        if choice.finish_reason:
            self.remove(choice)
        return choice.event(sources, len(draft.tokens) - accepted, picks.logprobs)

    def _count(self, draft: Draft, accepted: int, before: int) -> None:
        choice, totals = draft.choice, self.totals
        totals.generation_tokens += len(choice.tokens) - before
        if before == choice.prompt_length and choice.index == 0:
            totals.prompt_tokens += before
            totals.prefix_cache_queries += before
            totals.prefix_cache_hits += min(choice.cached_tokens, before)
        if draft.tokens:
            choice.speculation.record(draft.sources, accepted)
            totals.speculation.record(draft.sources, accepted)

    def _fail(self, choices: list[Choice], error: Exception) -> Outcomes:
        logger.error("A step failed, and so do its %d sequences.", len(choices), exc_info=error)
        for choice in choices:
            self.remove(choice)
        scratch = Sequence([0], "")
        if self.scheduler.pool.grow(scratch, 1):
            try_step(self.runner, *scratch.pages_to(1))
        self.scheduler.pool.shrink(scratch, 0)
        return dict.fromkeys(choices, error)


def _run(choice: Choice, count: int, draft: Draft | None) -> Run:
    start, end = choice.computed, choice.computed + count
    tokens = choice.tokens[start:end]
    if draft:
        rows = [choice.row(index, slot.forced) for index, slot in enumerate(draft.slots)]
        pages, window_pages = choice.pages_to(end + len(draft.tokens))
        prompt, output = choice.history([])
        return Run(tokens + draft.tokens, start, pages, rows, choice.rules.sampling, prompt, output, window_pages)
    pages, window_pages = choice.pages_to(end)
    if choice.scoring_prompt:
        rows = [Row(0, token) for token in choice.tokens[start + 1 : end + 1]]
        sampling = Sampling(logprobs=choice.rules.request.params.prompt_logprobs)
        return Run(tokens, start, pages, rows, sampling, window_pages=window_pages)
    return Run(tokens, start, pages, [], Sampling(), window_pages=window_pages)


def _masks(run: Run, draft: Draft) -> list[Mask | None]:
    return [draft.mask(index) if row.forced is None else None for index, row in enumerate(run.rows)]
