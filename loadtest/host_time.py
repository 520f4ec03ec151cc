"""Times the engine's own work in a step, over a runner that costs nothing. Exits with 1 if any load is over the limit.

The limit is 2.5 times `[x + 1 for x in range(50_000)]`. The two are timed in turns.

Random tokens cannot be guessed, so with speculation on the planner drafts next to nothing. The last row, which has no
limit, shows what drafting costs: every sequence repeats itself, and gets one guess in every step.
"""

import argparse
import random
import statistics
import sys
import time
import timeit
from collections.abc import Callable, Sequence
from typing import Any

from asyncspec.decoding.choice import make_choices
from asyncspec.drafters.speculator import Speculator
from asyncspec.engine.core import Core
from asyncspec.engine.loading import calm_collector, default_drafters
from asyncspec.engine.profiling import measure_costs
from asyncspec.models.files import ModelFiles
from asyncspec.models.tokenizer import Tokenizer
from asyncspec.scheduling.pages import PagePool
from asyncspec.scheduling.scheduler import Scheduler
from asyncspec.types.config import EngineConfig
from asyncspec.types.mask import Mask
from asyncspec.types.plan import Picks, Plan, Run, pages_for
from asyncspec.types.request import Request, SamplingParams
from asyncspec.types.runner import RunnerInfo
from gateway.commands.spelling import positive
from gateway.settings import DEFAULT_MODEL
from loadtest.table import table

_LIMIT = 2.5
_YARDSTICK = "[x + 1 for x in range(50_000)]"
_ROWS = 1 << 16  # so that the prompts are soon read
_STEPS = 32  # in a round; every sequence fills two pages
_CYCLE = 37  # tokens
_SAMPLINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "sampled, with penalties": {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.1},
}


class FreeRunner:
    """Picks random tokens, or those of a cycle, and counts the time that this takes."""

    healthy = True

    def __init__(self, tokenizer: Tokenizer, cycle: bool) -> None:
        self.info = RunnerInfo("free", "none", "none", 1 << 20, 1, queues=True, chains=True)
        self.seconds = 0.0
        self._words = [token for token in range(tokenizer.vocab_size) if token not in tokenizer.special_ids]
        self._chance = random.Random(0)
        self._cycle = self._chance.sample(self._words, _CYCLE) if cycle else None
        self._plan: Plan = []

    def words(self, start: int, count: int) -> list[int]:
        if self._cycle:
            return [self._cycle[position % _CYCLE] for position in range(start, start + count)]
        return self._chance.choices(self._words, k=count)

    def _picks(self, run: Run) -> Picks:
        first = len(run.tokens) - len(run.rows) + 1
        words = self.words(run.start + first, len(run.rows))
        wrong = (index for index, guess in enumerate(run.tokens[first:]) if guess != words[index])
        return Picks(words[: next(wrong, len(words)) + 1], [])

    def forward(self, plan: Plan) -> None:
        self._plan = plan

    def pick(self, masks: Sequence[Sequence[Mask | None]]) -> Callable[[], list[Picks]]:
        started = time.thread_time()
        picks = [self._picks(run) for run in self._plan]
        self.seconds += time.thread_time() - started
        return lambda: picks

    def cache_bytes(self) -> int:
        return sys.maxsize

    def allocate(self, pages: int, window_pages: int = 0, live_states: int = 0, saved_states: int = 0) -> None: ...

    def abort(self, reason: str) -> None: ...

    def close(self) -> None: ...


def measure(
    tokenizer: Tokenizer, config: EngineConfig, context: int, sampling: dict[str, Any], rounds: int
) -> tuple[float, float]:
    """A step's seconds, and its time over the yardstick's. Both are medians of the rounds."""
    runner, count, tokens = FreeRunner(tokenizer, config.speculation == "fixed"), config.max_sequences, 1 << 16
    calm_collector(count)
    pool = PagePool(count * pages_for(context + tokens))
    costs = measure_costs(runner, pool.total, 0, _ROWS, tokenizer.vocab_size)
    core = Core(runner, Scheduler(pool, costs, count, _ROWS), Speculator(config, default_drafters(config, tokenizer)))
    for seed in range(count):
        request = Request(runner.words(0, context), SamplingParams(max_tokens=tokens, seed=seed, **sampling))
        core.add(*make_choices(request, None, tokenizer, runner.info.max_positions))
    while core.scheduler.waiting or not all(choice.written > _STEPS for choice in core.scheduler.running):
        core.step(lambda: True)

    steps, yardsticks = [], []
    for _ in range(rounds):
        yardsticks.append(timeit.timeit(_YARDSTICK, timer=time.thread_time, number=10) / 10)
        started = time.thread_time() - runner.seconds
        for _ in range(_STEPS):
            core.step(lambda: True)
        steps.append((time.thread_time() - runner.seconds - started) / _STEPS)
    return statistics.median(steps), statistics.median(map(float.__truediv__, steps, yardsticks))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.host_time", description=__doc__)
    parser.add_argument("tokenizer", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--sequences", type=positive, default=256)
    parser.add_argument("--contexts", type=positive, nargs="+", default=[128, 8192])
    parser.add_argument("--rounds", type=positive, default=9)
    options = parser.parse_args(argv)

    tokenizer = ModelFiles(options.tokenizer).tokenizer
    rows, worst = [["Sampling", "Context", "Speculation", "ms a step", "Yardsticks"]], 0.0
    for name, sampling in _SAMPLINGS.items():
        for context in options.contexts:
            for off in True, False:
                config = EngineConfig(model="", max_num_seqs=options.sequences, speculation="off" if off else "auto")
                seconds, ratio = measure(tokenizer, config, context, sampling, options.rounds)
                rows.append([name, f"{context:,}", "off" if off else "on", f"{1000 * seconds:.2f}", f"{ratio:.2f}"])
                worst = max(worst, ratio)
    config = EngineConfig(model="", max_num_seqs=options.sequences, speculation="fixed", num_speculative_tokens=1)
    seconds, ratio = measure(tokenizer, config, options.contexts[0], _SAMPLINGS["greedy"], options.rounds)
    rows.append(["greedy", f"{options.contexts[0]:,}", "fixed, one guess", f"{1000 * seconds:.2f}", f"{ratio:.2f}"])
    print(table(rows))
    sys.exit(worst > _LIMIT)


if __name__ == "__main__":
    main()
