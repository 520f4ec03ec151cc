import pytest

from asyncspec.scheduling.costs import CostModel, RunSize


def seconds(sizes):
    rows = sum(size.rows for size in sizes)
    return max(0.01, 0.001 * rows) + sum(1e-6 * size.rows * size.context for size in sizes)


def test_it_forecasts_steps_that_were_not_profiled():
    steps = [[RunSize(rows, rows, context)] for rows in (1, 2, 4, 8, 16, 32, 64) for context in (0, 1024)]
    costs = CostModel([(sizes, seconds(sizes)) for sizes in steps])
    for sizes in [RunSize(3, 3, 4000)], [RunSize(400, 1, 500)]:
        assert costs.seconds(sizes) == pytest.approx(seconds(sizes), rel=0.25)


def test_no_step_is_free_even_if_logits_explain_every_profiled_step():
    costs = CostModel([([RunSize(rows, logits, 0)], 0.01 * logits) for rows, logits in [(1, 1), (4, 4), (16, 1)]])
    assert costs.seconds([RunSize(1, 0, 0)]) >= 0.001
