"""Times a runner on steps of several shapes, for the first cost model."""

import time

from asyncspec.runners.protocol import Plan, Row, Run, Runner, Sampling
from asyncspec.scheduling.costs import CostModel, Shape
from asyncspec.scheduling.pages import pages_for

# Runs, rows in each, and how many of those need logits; in rising order of cost.
_STEPS = [(1, 1, 1), (1, 2, 2), (1, 4, 4), (4, 1, 1), (1, 8, 8), (1, 16, 16), (1, 16, 1), (8, 4, 4)]
_STEPS += [(1, 64, 1), (1, 128, 1), (64, 4, 4), (1, 512, 1)]
_REPEATS = 3
_SECONDS_A_SHAPE = 0.1  # a shape is not repeated beyond this
_ALWAYS_ROWS = 32  # larger steps are timed only while they stay that quick; the curve learns the rest when serving


def measure_costs(runner: Runner, pages: int, max_rows: int) -> CostModel:
    """Overwrites pages, so it comes before any request."""
    probes: list[tuple[list[Shape], float]] = []
    for runs, rows, logits in _STEPS:
        if runs * pages_for(rows) > pages or runs * rows > max_rows or rows > runner.info.max_positions:
            continue
        if runs * rows > _ALWAYS_ROWS and probes[-1][1] > _SECONDS_A_SHAPE:
            break
        plan = _plan(runs, rows, logits)
        times = [_time(runner, plan)]
        while len(times) < _REPEATS and (sum(times) < _SECONDS_A_SHAPE or not probes):
            times.append(_time(runner, plan))
        probes.append(([Shape.of(run) for run in plan], min(times)))
    return CostModel(probes)


def try_step(runner: Runner, page: int) -> None:
    """Raises if the runner cannot run even one token."""
    _time(runner, [Run([0], 0, [page], [Row(0)], Sampling())])


def _plan(runs: int, rows: int, logits: int) -> Plan:
    each = pages_for(rows)
    tables = [list(range(run * each, (run + 1) * each)) for run in range(runs)]
    return [Run([0] * rows, 0, table, [Row(0)] * logits, Sampling()) for table in tables]


def _time(runner: Runner, plan: Plan) -> float:
    started = time.perf_counter()
    runner.forward(plan)
    runner.pick([[None] * len(run.rows) for run in plan])
    return time.perf_counter() - started
