"""Both comparisons run end to end on tiny models. Their speeds are not judged."""

import pytest

from loadtest import gpu_speed, torch_speed
from loadtest.gpu_speed import Load
from loadtest.workload import ask
from tests.loadtest.tables import rows_of


def test_the_decode_rate_leaves_out_all_that_came_with_the_prompts_step():
    timing = torch_speed.Timing()
    timing.started, timing.arrivals = 0.0, [3.0, 3.0, 4.0, 5.0, 5.0]
    assert (torch_speed.decode_rate([timing]), torch_speed.overall_rate([timing])) == (1.5, 1.0)


async def test_all_three_contenders_write_the_same_number_of_tokens(tiny_model):
    report = await torch_speed.compare(tiny_model, [ask("How are you?", max_tokens=6)], threads=1)
    assert [row[:2] for row in rows_of(report)] == [
        ["generate", "6"],
        ["speculation off", "6"],
        ["speculation on", "6"],
    ]


def test_the_gpu_report_times_every_load_and_counts_weights_and_context_in_the_limit(monkeypatch):
    loads = [Load("greedy", 1), Load("sampled", 2, 20), Load("guided", 1, 20)]
    monkeypatch.setattr(gpu_speed, "LOADS", loads)
    monkeypatch.setattr(gpu_speed, "OUTPUT_TOKENS", 64)
    sizes = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    _, figures, targets = gpu_speed.compare(sizes | {"num_attention_heads": 2}, "cpu", 1e9, lambda: 1.0).split("\n\n")
    for load, row in zip(loads, rows_of(figures), strict=True):
        if load.sequences > 1 and "-" in (row[3], row[6]):  # on a busy machine, one may end before the other starts
            continue
        step_bytes = 2 * (7 * 32 * 32 + 3 * 32 + 300 * 32) + load.sequences * (load.prompt + 32) * 2 * 32 * 4
        rate, share, gain = (float(row[column].replace(",", "")) for column in (3, 4, 6))
        assert share == pytest.approx(rate / load.sequences * step_bytes / 1e9, rel=0.02) and gain > 0
    assert rows_of(targets)[2][1:] == ["-", "no"]  # no load was crowded


def test_only_the_time_in_which_all_sequences_decode_counts():
    first, second = torch_speed.Timing(), torch_speed.Timing()
    first.arrivals, second.arrivals = [0.0, 2.0, 3.0, 6.0], [2.0, 4.0, 4.0, 9.0]
    result = gpu_speed._steady([first, second], {2.5: 0.1, 3.5: 0.8, 5.0: 1.0, 7.0: 0.1})
    assert (result.rate, result.busy) == (1.0, 0.9)
