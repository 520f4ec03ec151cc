"""Both comparisons run end to end on tiny models. Their speeds are not judged."""

import pytest

from loadtest import gpu_speed, torch_speed
from loadtest.workload import ask


def cells(report):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in report.splitlines() if "|" in line][2:]


def test_the_decode_rate_leaves_out_all_that_came_with_the_prompts_step():
    timing = torch_speed.Timing()
    timing.started, timing.arrivals = 0.0, [3.0, 3.0, 4.0, 5.0, 5.0]
    assert (torch_speed.decode_rate([timing]), torch_speed.overall_rate([timing])) == (1.5, 1.0)


async def test_all_three_contenders_write_the_same_number_of_tokens(tiny_model):
    report = await torch_speed.compare(tiny_model, [ask("How are you?", max_tokens=6)], threads=1)
    assert [row[:2] for row in cells(report)] == [["generate", "6"], ["speculation off", "6"], ["speculation on", "6"]]


def test_the_bandwidth_limit_counts_weights_and_context(monkeypatch):
    monkeypatch.setattr(gpu_speed, "SEQUENCES", (1, 2))
    monkeypatch.setattr(gpu_speed, "OUTPUT_TOKENS", 8)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    report = gpu_speed.compare(sizes | {"num_attention_heads": 2}, "cpu", 1e9)
    weights, context = 2 * (7 * 32 * 32 + 3 * 32 + 64 * 32), 132 * 2 * 32 * 4
    limits = [float(row[3].replace(",", "")) for row in cells(report)]
    assert limits == pytest.approx([1e9 / (weights + context), 2e9 / (weights + 2 * context)], abs=1)
