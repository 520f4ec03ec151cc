import pytest

from asyncspec.scheduling.costs import CostModel, Shape


def seconds(shapes):
    rows = sum(shape.rows for shape in shapes)
    return max(0.01, 0.001 * rows) + sum(1e-6 * shape.rows * shape.context for shape in shapes)


def test_it_forecasts_steps_that_were_not_probed():
    steps = [[Shape(rows, rows, context)] for rows in (1, 2, 4, 8, 16, 32, 64) for context in (0, 1024)]
    costs = CostModel([(shapes, seconds(shapes)) for shapes in steps])
    for shapes in [Shape(3, 3, 4000)], [Shape(400, 1, 500)]:
        assert costs.seconds(shapes) == pytest.approx(seconds(shapes), rel=0.25)


def test_no_step_is_free_even_if_logits_explain_every_probe():
    costs = CostModel([([Shape(rows, logits, 0)], 0.01 * logits) for rows, logits in [(1, 1), (4, 4), (16, 1)]])
    assert costs.seconds([Shape(1, 0, 0)]) >= 0.001
