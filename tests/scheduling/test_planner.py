import pytest

from tests.simulation import CURVES, Simulation


@pytest.fixture
def simulate(monkeypatch):
    return lambda *args, **settings: Simulation(monkeypatch, *args, **settings)


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("clients", [1, 4, 16, pytest.param(64, marks=pytest.mark.slow)])
def test_speculation_is_never_slower_and_near_the_best_fixed_length(simulate, curve, clients):
    plain = simulate(curve, speculation="off").throughput(clients)
    assert simulate(curve, accuracy=0.05).throughput(clients) >= 0.97 * plain

    fixed = [
        simulate(curve, accuracy=0.7, speculation="fixed", num_speculative_tokens=length).throughput(clients)
        for length in (1, 3, 7)
    ]
    assert simulate(curve, accuracy=0.7).throughput(clients) >= 0.97 * max(plain, *fixed)


def test_a_mixture_gets_long_drafts_where_a_single_guess_gains_nothing(simulate, monkeypatch):
    monkeypatch.setitem(CURVES, "steep", lambda rows: max(0.03 * (1 - 0.92**rows), 0.0001 * rows))
    plain = simulate("steep", speculation="off").throughput(1)
    one, sixteen = (
        simulate("steep", accuracy=1.0, speculation="fixed", num_speculative_tokens=length).throughput(1)
        for length in (1, 16)
    )
    assert one < 1.05 * plain < 0.8 * sixteen
    assert simulate("steep", accuracy=1.0).throughput(1) > 0.95 * sixteen  # it first has to learn its odds


def test_a_fixed_length_is_slower_under_load(simulate):
    fixed = simulate("cpu", accuracy=0.5, speculation="fixed", num_speculative_tokens=5).throughput(16)
    assert fixed < 0.6 * simulate("cpu", speculation="off").throughput(16)


def test_throughput_has_no_dip_where_the_draft_length_changes(simulate):
    rates = [simulate("cpu", accuracy=0.6).throughput(clients, 6 * clients) for clients in range(1, 9)]
    assert all(rate >= 0.97 * max(rates[: index + 1]) for index, rate in enumerate(rates))


@pytest.mark.parametrize("model", [(1.0, 1.0), (0.3, 0.0)], ids=["perfect but as costly", "junk"])
@pytest.mark.parametrize("clients", [1, 16])
def test_a_draft_model_that_does_not_pay_settles_at_no_work(simulate, model, clients):
    plain = simulate("cpu", speculation="off").throughput(clients)
    simulation = simulate("cpu", model=model)
    assert simulation.throughput(clients) >= 0.97 * plain

    drafting, target = simulation.small.seconds, simulation.runner.seconds
    simulation.throughput(clients)
    assert simulation.small.seconds - drafting < 0.01 * (simulation.runner.seconds - target)


@pytest.mark.parametrize("curve", ["cpu", "gpu"])
def test_a_good_cheap_draft_model_pays(simulate, curve):
    assert simulate(curve, model=(0.1, 0.8)).throughput(1) > 2 * simulate(curve, speculation="off").throughput(1)


def test_a_first_token_does_not_wait_for_the_draft_model_to_read_the_prompt(simulate):
    simulation = simulate("gpu", model=(0.1, 0.9))
    choice, before = simulation.add(prompt=400), simulation.small.seconds
    while not choice.written:
        simulation.core.step()
    assert simulation.small.seconds == before
    simulation.core.step()
    assert choice.speculation.drafted["draft_model"]


@pytest.mark.slow
def test_a_draft_model_that_pays_only_for_a_whole_batch_is_run(simulate):
    assert simulate("gpu", model=(0.2, 0.8)).throughput(32, 96) > 1.4 * simulate("gpu", speculation="off").throughput(
        32, 96
    )


@pytest.mark.slow
def test_a_draft_model_does_not_start_other_drafters_that_bring_nothing(simulate, monkeypatch):
    def starts(**settings):
        simulation, choices = simulate("gpu", **settings), []
        start = simulation.drafter.start
        monkeypatch.setattr(simulation.drafter, "start", lambda choice: choices.append(choice) or start(choice))
        simulation.throughput(64, 192)
        return len(choices)

    assert starts(model=(0.9, 0.0)) <= 1.1 * starts() < 96


def test_a_draft_model_is_tried_again_after_doing_badly(simulate):
    simulation = simulate("cpu", model=(0.1, 0.0))
    useless = simulation.throughput(1)
    simulation.small.accuracy = 0.9
    simulation.throughput(1)
    assert simulation.throughput(1) > 2 * useless


def test_drafting_returns_after_a_busy_spell(simulate):
    simulation = simulate("cpu", accuracy=0.7)
    quiet = simulation.throughput(1)
    simulation.throughput(64)
    assert simulation.throughput(1) >= 0.95 * quiet


def test_the_curve_follows_a_machine_that_changes(simulate):
    simulation = simulate("cpu", accuracy=0.7)
    simulation.runner.curve = lambda rows: 0.014 * rows  # no row is free any more
    simulation.throughput(1)
    assert simulation.throughput(1) >= 0.97 * 60 / (79 * 0.014)


def test_a_curve_that_was_measured_too_steep_is_corrected(simulate):
    simulation = simulate("cpu", accuracy=0.7, at_start=lambda rows: CURVES["cpu"](rows) * (1 if rows == 1 else 3))
    simulation.throughput(1, 60)
    assert simulation.throughput(1) >= 0.9 * simulate("cpu", accuracy=0.7).throughput(1)


def test_a_long_prompt_does_not_freeze_a_running_stream(simulate):
    simulation = simulate("cpu", speculation="off")
    stream = simulation.add(tokens=1000)
    simulation.core.step()
    long = simulation.add(prompt=4000)
    started = simulation.now
    while not long.written:
        before = simulation.now
        assert stream in simulation.core.step()
        assert simulation.now - before < 5 * CURVES["cpu"](1)
    assert simulation.now - started < 1.2 * CURVES["cpu"](4000)


def test_neither_long_nor_short_prompts_starve(simulate):
    simulation = simulate("cpu", speculation="off", max_num_batched_tokens=64)
    long = simulation.add(prompt=640)
    first_short = simulation.add(prompt=60, tokens=1)
    for step in range(22):
        simulation.add(prompt=60, tokens=1)
        simulation.core.step()
        assert first_short.finish_reason or step < 2
    assert long.written
