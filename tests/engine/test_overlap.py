"""The host's work against a device with a clock of its own: what overlaps, and that the answer stays the same."""

import pytest
from msgspec.structs import replace

from asyncspec.decoding.choice import Choice, make_choices
from asyncspec.drafters.speculator import Speculator
from asyncspec.scheduling.costs import RunSize
from asyncspec.types.request import Request, SamplingParams
from tests.simulation import CURVES, TOKENIZER, SimulatedRunner, Simulation, truth

LAUNCH, MASKS, REPORT, LEARN = 0.0015, 0.001, 0.0005, 0.0005  # seconds of the host's time


class Device(SimulatedRunner):
    """Runs its steps in turn. The host's clock moves only while it works or waits."""

    def __init__(self, clock, curve, chains):
        super().__init__(clock, curve)
        self.info = replace(self.info, queues=True, chains=chains)
        self.free_at, self.launches, self.log = 0.0, 0, []

    def forward(self, plan):
        self.clock.now += LAUNCH
        self.plan, seconds = plan, self.curve(sum(len(run.tokens) for run in plan))
        self.free_at = max(self.free_at, self.clock.now) + seconds
        self.seconds += seconds
        self.launches += 1
        self.note(f"launch {self.launches}")

    def pick(self, masks):
        picks, done, number = super().pick(masks)(), self.free_at, self.launches

        def read():
            self.clock.now = max(self.clock.now, done)
            self.note(f"read {number}")
            return picks

        return read

    def note(self, what):
        self.log.append((what, self.clock.now < self.free_at))


@pytest.fixture
def simulate(monkeypatch):
    def simulate(chains=True, **settings):
        simulation = Simulation(monkeypatch, "gpu", at_start=lambda rows: CURVES["gpu"](rows) + LAUNCH, **settings)
        device = simulation.runner = simulation.core.runner = Device(simulation, CURVES["gpu"], chains)
        simulation.go_on = True
        current[:] = [simulation]
        return simulation, device

    def charged(name, seconds, work):
        def charge(*arguments):
            current[0].runner.note(name)
            current[0].now += seconds / max(1, len(current[0].runner.plan))
            return work(*arguments)

        return charge

    current = []
    monkeypatch.setattr(Choice, "event", charged("report", REPORT, Choice.event))
    monkeypatch.setattr(Speculator, "learn", charged("learn", LEARN, Speculator.learn))
    monkeypatch.setattr("asyncspec.drafters.draft.Draft.masks", charged("masks", MASKS, lambda draft: None))
    return simulate


def steps(simulation, count):
    return [simulation.core.step(lambda: True) for _ in range(count)]


def test_plain_steps_are_launched_before_the_last_tokens_are_read(simulate):
    simulation, device = simulate(speculation="off")
    simulation.add(tokens=3)
    steps(simulation, 3)
    order = ["launch 1", "launch 2", "read 1", "report", "launch 3", "read 2", "report", "read 3", "report"]
    assert [what for what, _ in device.log] == order
    assert not simulation.core.busy


def test_masks_reports_and_learning_happen_while_the_device_runs_drafts(simulate):
    simulation, device = simulate(speculation="fixed", accuracy=0.7, num_speculative_tokens=2)
    simulation.add()
    steps(simulation, 2)
    busy = [("launch 1", True), ("masks", True), ("read 1", False), ("launch 2", True), ("learn", True)]
    assert device.log[:8] == [*busy, ("report", True), ("masks", True), ("read 2", False)]


def test_nothing_is_launched_unless_the_caller_lets_it(simulate):
    simulation, device = simulate(speculation="off")
    simulation.add()
    simulation.core.step(lambda: False)
    assert device.log == [("launch 1", True), ("read 1", False), ("report", False)]


@pytest.mark.parametrize("speculation", ["off", "auto"])
@pytest.mark.parametrize("clients", [1, 64])
def test_the_device_is_kept_busy_where_guesses_do_not_pay(simulate, speculation, clients):
    simulation, device = simulate(speculation=speculation, accuracy=0.0)
    simulation.throughput(clients)
    started, before = simulation.now, device.seconds
    simulation.throughput(clients, max(20, 3 * clients))
    assert device.seconds - before > 0.97 * (simulation.now - started)


@pytest.mark.parametrize("accuracy", [0.05, 0.15, 0.25, 0.7])
@pytest.mark.parametrize("clients", [1, 32])
def test_speculation_is_as_fast_as_the_better_of_drafting_and_launching_ahead(simulate, accuracy, clients):
    def rate(**settings):
        return simulate(accuracy=accuracy, **settings)[0].throughput(clients, 20 + 4 * clients)

    assert rate() > 0.97 * max(rate(speculation="off"), rate(chains=False))


def test_drafting_soon_returns_when_guesses_become_right(simulate):
    def rate(chains):
        simulation, _ = simulate(chains, accuracy=0.0)
        simulation.throughput(1)
        simulation.drafter.accuracy = 0.9
        return simulation.throughput(1)

    assert rate(chains=True) > 0.85 * rate(chains=False)


@pytest.mark.parametrize("chains", [True, False])
def test_the_curve_learns_a_steps_own_cost_however_it_overlaps(simulate, chains):
    simulation, device = simulate(chains, speculation="off")
    device.curve = lambda rows: 2 * CURVES["gpu"](rows)
    simulation.throughput(4)
    forecast = simulation.core.scheduler.costs.seconds([RunSize(1, 1, 50)] * 4)
    assert forecast == pytest.approx(device.curve(4) + LAUNCH, rel=0.03)


@pytest.mark.parametrize("chains", [True, False])
def test_the_curve_does_not_learn_the_time_that_the_host_was_away(simulate, chains):
    simulation, device = simulate(chains, speculation="off")
    simulation.add(tokens=300)
    while simulation.core.busy:
        steps(simulation, 2)
        simulation.now += 0.03
    forecast = simulation.core.scheduler.costs.seconds([RunSize(1, 1, 50)])
    assert forecast == pytest.approx(device.curve(1) + LAUNCH, rel=0.1)


def test_a_choice_that_leaves_between_two_steps_gets_its_own_tokens_on_its_return(simulate):
    simulation, _ = simulate(speculation="off")
    paused, other = simulation.add(tokens=12), simulation.add(tokens=12)
    outcomes = steps(simulation, 3)
    simulation.core.remove(paused)
    outcomes += steps(simulation, 2)
    assert paused.written == 3
    simulation.core.add(paused)
    outcomes += steps(simulation, 12)
    for choice in paused, other:
        [fresh] = make_choices(choice.rules.request, None, TOKENIZER, 100)
        reply = [token for step in outcomes if choice in step for token in step[choice].tokens]
        assert reply == [truth(fresh.row(position, None).key) for position in range(12)]
    assert simulation.core.scheduler.pool.used == 0


def test_a_failed_launch_spares_the_picks_before_it(simulate, monkeypatch):
    simulation, device = simulate(speculation="off")
    choice, forward = simulation.add(), device.forward
    monkeypatch.setattr(device, "forward", lambda plan: 1 / 0 if plan[0].start == 21 else forward(plan))
    first, second, failed = (step[choice] for step in steps(simulation, 3))
    assert len(first.tokens + second.tokens) == 2
    assert isinstance(failed, ZeroDivisionError)
    assert not simulation.core.busy


def test_a_plan_does_not_grow_with_the_context(simulate):
    simulation, device = simulate(speculation="off")
    request = Request([1] * 8000, SamplingParams(max_tokens=100, seed=0, repetition_penalty=1.1))
    [choice] = make_choices(request, None, TOKENIZER, 1 << 20)
    simulation.core.add(choice)
    while choice.written < 3:
        steps(simulation, 1)
    for _ in range(40):
        [run] = device.plan
        assert len(run.tokens + run.pages + run.prompt + run.output) <= 3
        steps(simulation, 1)
