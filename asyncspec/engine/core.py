"""The step: admit, draft, plan, run, verify and commit. No I/O and no asyncio: choices go in and events come out."""

import logging
import time
from collections.abc import Callable, Iterator

from asyncspec.decoding.choice import Choice
from asyncspec.drafters.draft import NO_GUESSES, Guesses
from asyncspec.drafters.speculator import Speculator
from asyncspec.engine.profiling import try_step
from asyncspec.engine.step import Commit, Step, run_of
from asyncspec.scheduling.costs import RunSize
from asyncspec.scheduling.overlap import Overlap, Timing
from asyncspec.scheduling.pacing import Pacer
from asyncspec.scheduling.planner import Planner
from asyncspec.scheduling.scheduler import Scheduler
from asyncspec.scheduling.sequence import Sequence
from asyncspec.types.errors import GuideError
from asyncspec.types.events import Event, Stats
from asyncspec.types.plan import Picks, Row, Sampling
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
        self._overlap = Overlap(scheduler.costs)
        self._next: Step | None = None  # launched already

    @property
    def busy(self) -> bool:
        return bool(self._next or self.scheduler.running or self.scheduler.waiting)

    def add(self, choice: Choice) -> None:
        self.scheduler.add(choice)

    def remove(self, choice: Choice) -> None:
        self._unseat(choice)
        self.speculator.forget(choice)

    def step(self, go_on: Callable[[], bool] = lambda: False) -> Outcomes:
        """Ends one step. If `go_on()`, it launches the next as early as it can, and a choice added later misses that.

        Raises only if the runner cannot run any step.
        """
        step, self._next = self._next or self._launch(), None
        if not step:
            return {}
        try:
            read = self._pick(step)
            if step.passable and go_on():
                with step.presumed(self.scheduler):
                    self._next = self._launch(ahead=True)
            picks = read()
        except Exception as error:
            return self._fail(step, error)

        commits = self._commit_all(step, picks)
        if not self._next and self.runner.info.queues and go_on():
            self._next = self._launch()
        outcomes = {choice: self._report(choice, commit) for choice, commit in commits.items()}
        self._overlap.leave()
        return outcomes

    def _launch(self, *, ahead: bool = False) -> Step | None:
        """Plans a step, if there is work, and starts its forward pass. `ahead` says that the last picks are unread."""
        timing = Timing(time.perf_counter())
        chunks = self.pacer.select(self.scheduler.schedule(on_preempt=self.speculator.forget))
        if ahead:
            chunks = {choice: count for choice, count in chunks.items() if choice.written < choice.rules.budget}
        if not chunks:
            return None
        picking = [choice for choice, count in chunks.items() if count == len(choice.tokens) - choice.computed]
        plain = self.runner.info.chains and not any(choice.rules.guide or choice.scoring_prompt for choice in chunks)
        passable = plain and (self.speculator.off or (not self.speculator.fixed and self._overlap.rests()))
        if ahead or passable or self.speculator.off or not picking:
            drafts = self.speculator.without_guesses(picking)
        else:
            drafts = self._draft(chunks, picking, timing, plain)
        if drafts:
            length = sum([len(draft.tokens) for draft in drafts.values()]) / len(drafts)
            self.totals.draft_length += (length - self.totals.draft_length) / 16

        plan = {choice: run_of(choice, count, drafts.get(choice)) for choice, count in chunks.items()}
        step = Step(plan, chunks, drafts, timing, passable)
        try:
            self.runner.forward(self.scheduler.pool.plan(plan))
        except Exception as error:
            step.error = error
        timing.launched = time.perf_counter()
        return step

    def _draft(
        self, chunks: dict[Choice, int], picking: list[Choice], timing: Timing, plain: bool
    ) -> dict[Choice, Guesses]:
        """A draft, perhaps empty, for each choice that picks a token in this step."""
        scheduler = self.scheduler
        sizes = [RunSize(count, count == choice.pending, choice.computed) for choice, count in chunks.items()]
        backlog = len(picking) < len(scheduler.running)
        planner = Planner(scheduler.costs, sizes, scheduler.max_rows, backlog=backlog, fixed=self.speculator.fixed)
        rate = planner.rate
        drafts = self.speculator.draft(picking, planner)
        for draft in drafts.values():  # a draft gets only free pages, so it never causes a preemption
            room = scheduler.pool.grow(draft.choice, draft.context + len(draft.tokens)) - draft.context
            while len(draft.tokens) > room:
                draft.retract()
        timing.drafting, timing.gain = planner.spent, planner.rate / rate if plain else None
        return self.speculator.without_guesses(picking, drafts)

    def _pick(self, step: Step) -> Callable[[], list[Picks]]:
        """Builds the masks while the forward pass runs, and has the runner pick. Returns what waits for the picks."""
        if step.error:
            raise step.error
        drafts, timing = step.drafts, step.timing
        timing.resumed = time.perf_counter()
        masked = {choice: draft for choice, draft in drafts.items() if draft is not NO_GUESSES}
        masks = {choice: masked.pop(choice).masks() for choice in self._paced(dict(masked))}
        for choice in masked:  # the pacer left it out, so its pick does not count
            del drafts[choice]
        started = time.perf_counter()
        read = self.runner.pick([masks.get(choice) or [None] * len(run.rows) for choice, run in step.plan.items()])
        timing.waited = time.perf_counter() - started

        def timed_read() -> list[Picks]:
            started = time.perf_counter()
            picks = read()
            timing.read = time.perf_counter()
            timing.waited += timing.read - started
            return picks

        return timed_read

    def _paced(self, drafts: dict[Choice, Guesses]) -> Iterator[Choice]:
        yield from [choice for choice in drafts if not choice.rules.guide]
        yield from self.pacer.timed(
            {choice: len(draft.slots) for choice, draft in drafts.items() if choice.rules.guide}
        )

    def _commit_all(self, step: Step, all_picks: list[Picks]) -> dict[Choice, Commit | Exception]:
        picks, drafts = dict(zip(step.plan, all_picks, strict=True)), step.drafts
        commits = {choice: self._commit(choice, drafts[choice], picks[choice], step) for choice in self._paced(drafts)}
        for choice, count in () if step.passed or len(commits) == len(step.plan) else step.chunks.items():
            if choice not in commits:  # a part of a prompt, or a pick that the pacer left out
                if choice.scoring_prompt:
                    choice.score_prompt(picks[choice].logprobs)
                self.scheduler.advance(choice, min(choice.computed + count, len(choice.tokens) - 1))

        self.totals.steps += 1
        self.pacer.end_step()
        sizes = [RunSize.of(run) for run in step.plan.values()]
        self._overlap.observe(step.timing, sizes, self.pacer.spent, step.surprise(picks))
        return commits

    def _commit(self, choice: Choice, draft: Guesses, picks: Picks, step: Step) -> Commit | Exception:
        """The picks end at the first that differs from the draft, so all of them are the target's own."""
        before = len(choice.tokens)
        try:
            picked = draft.picks_before_error(picks.tokens)
            choice.commit(picked, draft.guides)
        except Exception as error:
            if not isinstance(error, GuideError):  # its message may quote the user's text, so it is not logged
                logger.exception("A commit failed.")
            self.remove(choice)
            return error

        tokens = choice.tokens[before:]
        accepted = sum(map(int.__eq__, tokens, draft.tokens)) if draft.tokens else 0
        if not step.passed:
            self.scheduler.advance(choice, min(before + accepted, len(choice.tokens) - 1))
        if choice.finish_reason:
            self._unseat(choice)
        return Commit(draft, picks, len(picked), tokens, accepted, self.speculator.follow(choice, tokens))

    def _report(self, choice: Choice, commit: Commit | Exception) -> Event | Exception:
        """All that the next launch need not wait for: counting, learning and detokenizing."""
        if isinstance(commit, Exception):
            return commit
        commit.count(choice, self.totals)
        if commit.cursors is not None:
            self.speculator.learn(choice, commit.cursors, commit.draft, commit.tokens, commit.picks.likeliest)
        if choice.finish_reason:
            self.speculator.forget(choice)
        return commit.event(choice)

    def _unseat(self, choice: Choice) -> None:
        self.scheduler.remove(choice)
        if self._next:
            self._next.drop(choice)

    def _fail(self, step: Step, error: Exception) -> Outcomes:
        """A step that was launched ahead fails with the one whose picks it reads."""
        choices, self._next = step.chunks | (self._next.chunks if self._next else {}), None
        logger.error("A step failed, and so do its %d sequences.", len(choices), exc_info=error)
        for choice in choices:
            self.remove(choice)
        pool, scratch = self.scheduler.pool, Sequence([0], "")
        if pool.grow(scratch, 1):
            try_step(self.runner, *pool.plan({scratch: scratch.run([0], [Row(0)], Sampling())}))
        pool.shrink(scratch, 0)
        return dict.fromkeys(choices, error)
