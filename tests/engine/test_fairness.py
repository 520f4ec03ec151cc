"""Requests share a real core. Every rule is held in steps, rows and pages."""

import random
from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncspec.scheduling.pacing import Pacer
from asyncspec.scheduling.sequence import Group
from asyncspec.types.constraint import Constraint
from asyncspec.types.plan import PAGE_SIZE
from tests.cores import Reply, open_rig
from tests.models import save_tiny_model

LONG = {"ignore_eos": True, "temperature": 1}


class Room:
    """A core, and the clients in it. A client is a list of requests with one group, as a completion's prompts are."""

    def __init__(self, rig, speculation="off", **limits):
        self.rig, self.core = rig, rig.core(speculation=speculation, **limits)
        self.replies = defaultdict(Reply)
        self.clients = []

    def join(self, *requests, priority=0):
        group = Group(priority)
        choices = [choice for request in requests for choice in self.rig.choices(request, group)]
        for choice in choices:
            self.core.add(choice)
        self.clients.append((requests, choices))
        return choices

    def step(self, count=1):
        for _ in range(count):
            for choice, event in self.core.step().items() if self.core.busy else ():
                self.replies[choice].add(event)

    def steps_until_done(self, choices):
        steps = 0
        while not all(choice.finish_reason for choice in choices):
            self.step()
            steps += 1
            assert steps < 5000
        return steps

    def seats(self, choices):
        return len({*choices} & {*self.core.scheduler.running})

    def finish(self):
        """Everyone must get what they would get alone."""
        self.steps_until_done([choice for _, choices in self.clients for choice in choices])
        for requests, choices in self.clients:
            assert [self.replies[choice] for choice in choices] == self.rig.baseline(*requests)
        assert self.core.scheduler.pool.used == 0


def prompt(length, seed=0):
    return random.Random(seed).choices(range(3, 250), k=length)


def small(rig):
    return rig.request(prompt(20, "small"), max_tokens=3, **LONG)


def many_choices(rig):
    return [rig.request(n=32, max_tokens=40, **LONG)]


def many_prompts(rig):
    return [rig.request(prompt(10, seed), max_tokens=40, **LONG) for seed in range(32)]


def long_prompts(rig):
    return [rig.request(prompt(200, seed), max_tokens=2, **LONG) for seed in range(32)]


def one_long_reply(rig):
    return [rig.request(prompt(100), max_tokens=150, **LONG)]


@pytest.mark.parametrize("speculation", ["off", "fixed"])
@pytest.mark.parametrize(
    ("greedy", "limits"),
    [
        (many_choices, {"sequences": 8}),
        (many_choices, {"pages": 16}),
        (many_prompts, {"sequences": 8}),
        (many_prompts, {"pages": 16}),
        (long_prompts, {"rows": 64}),
    ],
)
def test_a_newcomer_is_answered_within_a_few_steps_and_no_answer_changes(rig, greedy, limits, speculation):
    room = Room(rig, speculation, **limits)
    hoarder = room.join(*greedy(rig))
    room.step(10)
    assert room.steps_until_done(room.join(small(rig))) <= 6
    assert not all(choice.finish_reason for choice in hoarder)
    room.finish()


def test_one_sequence_that_holds_most_pages_gives_way_too(rig):
    room = Room(rig, pages=16)
    room.join(*one_long_reply(rig))
    room.step(125)
    assert room.steps_until_done(room.join(small(rig))) == 3
    room.finish()


def test_seats_are_divided_evenly_between_requests(rig):
    room = Room(rig, sequences=12)
    clients = []
    for seats in (12, 6, 4):
        clients.append(room.join(*many_choices(rig)))
        room.step(2)
        assert [room.seats(client) for client in clients] == [seats] * len(clients)
    room.finish()


def test_single_requests_are_served_in_order_and_preempt_nobody(rig):
    room = Room(rig, sequences=2)
    clients = [room.join(rig.request(max_tokens=10, **LONG)) for _ in range(6)]
    assert [room.steps_until_done(client) for client in clients] == [10, 0, 10, 0, 10, 0]
    assert room.core.scheduler.preemptions == 0


def test_the_least_priority_goes_first_and_takes_a_seat(rig):
    room = Room(rig, sequences=1)
    running, later, urgent = (rig.request(max_tokens=20, seed=seed, **LONG) for seed in range(3))
    running = room.join(running)
    room.step(5)
    later, urgent = room.join(later, priority=1), room.join(urgent, priority=-1)
    assert [room.steps_until_done(client) for client in (urgent, running, later)] == [20, 15, 20]
    room.finish()


def test_a_request_that_is_preempted_again_and_again_progresses_with_nothing_cached(rig):
    room = Room(rig, sequences=1, rows=32, idle=0)
    [victim] = room.join(*one_long_reply(rig))
    written = []
    while not victim.finish_reason:
        room.steps_until_done(room.join(rig.request(prompt(240, len(written)), max_tokens=1), priority=-1))
        written.append(victim.written)
        room.step()
        assert written[-1] >= min(150, 16 * (len(written) - 2))
    assert room.core.scheduler.preemptions > 5
    room.finish()


@pytest.mark.parametrize("greedy", [many_choices, many_prompts, long_prompts])
def test_one_request_holds_and_touches_no_more_pages_than_its_limit(rig, greedy):
    room = Room(rig, request_limit=32)
    pool = room.core.scheduler.pool
    room.join(*greedy(rig))
    while room.core.busy:
        room.step()
        assert (
            len({page for choice in room.core.scheduler.running for page in choice.pages[: -(-choice.computed // 16)]})
            <= 32
        )
    assert 24 < pool._store.touched <= 32 + 1
    room.finish()


def test_a_request_at_its_limit_holds_up_nobody_and_shared_pages_count_once(rig):
    room = Room(rig, request_limit=32)
    first, second = room.join(*long_prompts(rig)), room.join(rig.request(prompt(200, "own"), n=8, **LONG))
    room.step(3)
    assert (room.seats(first), room.seats(second)) == (1, 8)


def test_a_prompt_is_scored_once_for_all_its_choices(rig, monkeypatch):
    room, rows, forward = Room(rig, rows=64), [], rig.loaded.runner.forward
    monkeypatch.setattr(rig.loaded.runner, "forward", lambda runs: rows.extend(runs) or forward(runs))
    choices = room.join(rig.request(prompt(200), n=16, max_tokens=1, prompt_logprobs=2))
    room.steps_until_done(choices)
    assert sum(len(run.rows) for run in rows) == 199 + 16
    assert sum(len(run.tokens) for run in rows) <= 200 + 16 * PAGE_SIZE
    assert len({id(room.replies[choice].prompt_logprobs) for choice in choices}) == 1
    room.finish()


class GuideClock:
    """A step takes 10 ms, and a mask of a slow request takes `seconds`."""

    def __init__(self, room, monkeypatch):
        self.now, self.monkeypatch = 0.0, monkeypatch
        room.core.pacer = Pacer(lambda: self.now)
        self.charge(room.core.runner, "forward", 0.01)

    def charge(self, owner, name, seconds):
        function = getattr(owner, name)

        def charged(*arguments):
            self.now += seconds
            return function(*arguments)

        self.monkeypatch.setattr(owner, name, charged)


@pytest.mark.parametrize("seconds", [0.02, 0.4])
@pytest.mark.parametrize(("requests", "n"), [(1, 24), (3, 4)])
def test_slow_guides_take_half_of_the_time_and_no_answer_changes(rig, monkeypatch, seconds, requests, n):
    room = Room(rig, "auto")
    clock = GuideClock(room, monkeypatch)
    guided = rig.request(n=n, max_tokens=30, temperature=1, structured_outputs=Constraint(regex="[a-z ]{300}"))
    slow = [room.join(guided) for _ in range(requests)]
    for client in slow:
        clock.charge(client[0].rules, "mask", seconds)
    room.join(rig.request(max_tokens=200, speculation="off", **LONG))
    room.step()
    assert clock.now <= 0.01 + requests * (0.25 + 6 * seconds)  # nothing is known of them yet, so they have drafts

    room.step(130)
    started, steps = clock.now, []
    for _ in range(60):
        before = clock.now
        room.step()
        steps.append(clock.now - before)
    assert max(steps) <= 0.01 + 0.05 + seconds + 1e-9
    assert (clock.now - started) <= 2 * 60 * 0.01 + 0.05 + seconds
    written = [sum(choice.written for choice in client) for client in slow]
    assert min(written) > 0.5 * max(written) - 1
    room.finish()


@pytest.fixture(scope="module")
def windowed_rig(tmp_path_factory):
    with open_rig(save_tiny_model(tmp_path_factory.mktemp("windowed"), "mistral", sliding_window=24)) as rig:
        yield rig


clients = st.tuples(*(st.integers(*span) for span in [(1, 3), (1, 5), (1, 80), (1, 40), (-1, 1), (0, 12)]))


@settings(max_examples=25)
@given(st.lists(clients, min_size=2, max_size=5), st.integers(1, 6), st.integers(9, 24), st.booleans(), st.booleans())
def test_any_mix_of_clients_finishes_with_the_same_answers(rig, windowed_rig, mix, seats, pages, limited, windowed):
    rig = windowed_rig if windowed else rig
    room = Room(rig, "fixed", sequences=seats, pages=pages, rows=32, idle=2, request_limit=8 if limited else None)
    for prompts, n, length, max_tokens, priority, wait in mix:
        options = {"n": n, "max_tokens": max_tokens, "prompt_logprobs": 1 if length % 3 == 0 else None} | LONG
        room.join(*(rig.request(prompt(length, seed), **options) for seed in range(prompts)), priority=priority)
        room.step(wait)
    room.finish()
