"""Times a runner on steps of several shapes, for the first cost model."""

import time

from asyncspec.scheduling.costs import CostModel, Shape
from asyncspec.types.plan import PAGE_SIZE, Plan, Row, Run, Sampling, pages_for
from asyncspec.types.runner import Runner

_LONG_CONTEXT = 1024
_PASSES = 3  # over all the steps, so that one slow spell cannot spoil any of them
_QUICK = 0.1  # seconds; a large step is tried only after a quick one, and the curve learns the rest when serving
_LARGE = 32  # rows


def measure_costs(runner: Runner, pages: int, max_rows: int) -> CostModel:
    """Overwrites pages, so it comes before any request."""
    probes: list[tuple[Plan, float]] = []
    for shapes in _steps(runner, pages, max_rows):
        if sum(shape.rows for shape in shapes) > _LARGE and probes[-1][1] > _QUICK:
            break
        plan = _plan(shapes)
        probes.append((plan, _time(runner, plan)))
    for _ in range(_PASSES - 1):
        slow = max(_QUICK, 4 * min(best for _, best in probes))  # such steps are too long to repeat
        probes = [(plan, min(best, _time(runner, plan)) if best < slow else best) for plan, best in probes]
    return CostModel([([Shape.of(run) for run in plan], seconds) for plan, seconds in probes])


def try_step(runner: Runner, page: int) -> None:
    """Raises if the runner cannot run even one token."""
    _time(runner, [Run([0], 0, [page], [Row(0)], Sampling())])


def _steps(runner: Runner, pages: int, max_rows: int) -> list[list[Shape]]:
    """Those that fit, in rising order of cost."""
    positions = min(runner.info.max_positions, pages * PAGE_SIZE)
    context = max(0, min(_LONG_CONTEXT, positions) // PAGE_SIZE - 1) * PAGE_SIZE if max_rows >= PAGE_SIZE else 0
    steps = [[Shape(rows, rows, 0)] for rows in (1, 2, 4, 8, 16)]
    steps += [[Shape(1, 1, 0)] * 4, [Shape(1, 1, context)], [Shape(8, 8, context)], [Shape(16, 1, 0)]]
    steps += [[Shape(4, 4, 0)] * 8, [Shape(64, 1, 0)], [Shape(128, 1, 0)], [Shape(4, 4, 0)] * 64, [Shape(512, 1, 0)]]
    return [
        shapes
        for shapes in steps
        if len(shapes) * shapes[0].rows <= max_rows
        and len(shapes) * pages_for(shapes[0].context + shapes[0].rows) <= pages
        and shapes[0].context + shapes[0].rows <= positions
    ]


def _plan(shapes: list[Shape]) -> Plan:
    """A context repeats page 0, which an earlier step has filled. A page that was never written may hold NaN."""
    plan = []
    for index, (rows, logits, context) in enumerate(shapes):
        each = pages_for(rows)
        first = index * each + bool(context)
        pages = [0] * pages_for(context) + list(range(first, first + each))
        plan.append(Run([0] * rows, context, pages, [Row(0)] * logits, Sampling()))
    return plan


def _time(runner: Runner, plan: Plan) -> float:
    started = time.perf_counter()
    runner.forward(plan)
    runner.pick([[None] * len(run.rows) for run in plan])
    return time.perf_counter() - started
