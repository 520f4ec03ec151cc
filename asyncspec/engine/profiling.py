"""Times a runner on steps of several sizes at start-up, for the first cost model."""

import random
import time

from msgspec.structs import astuple

from asyncspec.scheduling.costs import CostModel, RunSize
from asyncspec.types.plan import PAGE_SIZE, Plan, Row, Run, Sampling, StateUse, pages_for
from asyncspec.types.runner import Runner, RunnerInfo

_LONG_CONTEXT = 1024
_PASSES = 3  # each step's best time counts, so that a slow spell of the machine does not bend the curve
_QUICK = 0.1  # seconds; large steps are tried only while the last took less, and the rest is learnt when serving
_LARGE = 32  # rows
_PATIENCE = 2.0  # seconds; after them, a large model starts with the first few steps alone
_NEEDED = 6


def measure_costs(
    runner: Runner, pages: int, window_pages: int, max_rows: int, vocab_size: int, live_states: int = 0
) -> CostModel:
    """Overwrites pages, so it comes before any request."""
    deadline = time.perf_counter() + _PATIENCE
    profile: list[tuple[Plan, float]] = []
    for sizes in _steps(runner, pages, window_pages, max_rows, live_states):
        large = sum(size.rows for size in sizes) > _LARGE
        if (large and profile[-1][1] > _QUICK) or (len(profile) >= _NEEDED and time.perf_counter() > deadline):
            break
        plan = _plan(sizes, vocab_size, runner.info)
        profile.append((plan, _time(runner, plan)))
    for _ in range(_PASSES - 1):
        slow = max(_QUICK, 4 * min(best for _, best in profile))  # such steps are too long to repeat
        for index, (plan, best) in enumerate(profile):
            if best < slow and time.perf_counter() < deadline:
                profile[index] = plan, min(best, _time(runner, plan))
    return CostModel([([RunSize.of(run) for run in plan], seconds) for plan, seconds in profile])


def try_step(runner: Runner, run: Run) -> None:
    """Raises if the runner cannot run even this."""
    _time(runner, [run])


def _steps(runner: Runner, pages: int, window_pages: int, max_rows: int, live_states: int) -> list[list[RunSize]]:
    """Those that fit, the most telling first, and then in rising order of cost."""
    positions = min(runner.info.max_positions, pages * PAGE_SIZE)
    context = max(0, min(_LONG_CONTEXT, positions) // PAGE_SIZE - 1) * PAGE_SIZE if max_rows >= PAGE_SIZE else 0
    steps = [[RunSize(rows, rows, 0)] for rows in (1, 2, 4, 8)]
    steps += [[RunSize(16, 1, 0)], [RunSize(1, 1, context)], [RunSize(8, 8, context)], [RunSize(1, 1, 0)] * 4]
    steps += [
        [RunSize(16, 16, 0)],
        [RunSize(4, 4, 0)] * 8,
        [RunSize(64, 1, 0)],
        [RunSize(128, 1, 0)],
        [RunSize(4, 4, 0)] * 64,
        [RunSize(512, 1, 0)],
    ]
    return [
        sizes
        for sizes in steps
        if len(sizes) * sizes[0].rows <= max_rows
        and len(sizes) * pages_for(sizes[0].context + sizes[0].rows) <= pages
        and sizes[0].context + sizes[0].rows <= positions
        and (not runner.info.window or len(sizes) * pages_for(sizes[0].rows) + bool(sizes[0].context) <= window_pages)
        and (not runner.info.state_bytes or len(sizes) <= live_states)
    ]


def _plan(sizes: list[RunSize], vocab_size: int, info: RunnerInfo) -> Plan:
    """A context repeats page 0, which an earlier step has filled. A page that was never written may hold NaN."""
    plan = []
    seeded = random.Random(0)
    for index, (rows, logits, context) in enumerate(map(astuple, sizes)):
        each = pages_for(rows)
        first = index * each + bool(context)
        pages = [0] * pages_for(context) + list(range(first, first + each))
        tokens = seeded.choices(range(vocab_size), k=rows)  # equal tokens would all wake the same experts
        state = StateUse(index, context, context + rows) if info.state_bytes else None
        window_pages = pages if info.window else []
        plan.append(Run(tokens, context, pages, [Row(0)] * logits, Sampling(), window_pages=window_pages, state=state))
    return plan


def _time(runner: Runner, plan: Plan) -> float:
    started = time.perf_counter()
    runner.forward(plan)
    runner.pick([[None] * len(run.rows) for run in plan])()
    return time.perf_counter() - started
