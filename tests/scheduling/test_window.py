import random

import pytest

from asyncspec.scheduling.sequence import Sequence
from asyncspec.scheduling.window import WindowPool
from asyncspec.types.plan import PAGE_SIZE, pages_for
from tests.ledger import LedgerEngine, LedgerRunner, text

WINDOW = 64
ROWS = 48


def touched(runner):
    return len({page for page, _ in runner.window_pages})


@pytest.fixture
def engine(monkeypatch):
    """Its limit of 256 MiB is 32 idle pages, and earlier requests have filled that."""
    runner = LedgerRunner(WINDOW, window_page_bytes=(8 << 20) - 1)
    engine = LedgerEngine(monkeypatch, runner, max_num_batched_tokens=ROWS)
    for seed in range(100, 112):
        engine.run(text(seed, 100))
    return engine


@pytest.mark.parametrize("seed", range(30))
def test_every_row_sees_its_whole_window_whatever_happens(monkeypatch, seed):
    chance = random.Random(seed)
    windows = [1, 2, 16, 17, 18, 40, 64, 100]
    target = LedgerRunner(chance.choice(windows), page_bytes=chance.choice([0, 1]), window_page_bytes=4)
    draft = LedgerRunner(chance.choice([None, *windows]), accuracy=0.7) if seed % 2 else None
    if draft and seed % 5 == 0:
        target = LedgerRunner(None)
    target.memory = chance.choice([100, 130, 200, 1000])
    engine = LedgerEngine(
        monkeypatch,
        target,
        draft,
        max_model_len=320,
        kv_cache_tokens=chance.choice([None, 320]),
        max_num_batched_tokens=chance.choice([5, 16, 40, 64]),
        max_num_seqs=chance.choice([2, 8]),
        num_speculative_tokens=chance.choice([3, 20]),
    )
    engine.run_at_random(chance, seed)


@pytest.mark.parametrize("window", [1, 16, 17, 50])
def test_a_sequence_holds_only_its_window_and_the_steps_rows(monkeypatch, window):
    runners = LedgerRunner(window), LedgerRunner(window, accuracy=0.7)
    engine = LedgerEngine(monkeypatch, *runners, max_num_batched_tokens=ROWS, num_speculative_tokens=4)
    [choice] = engine.add(text(0, 600), 150)
    while engine.core.busy:
        engine.step()
        [run] = runners[0].plans[-1]
        assert len(run.window_pages) <= pages_for(window - 1) + pages_for(run.start % PAGE_SIZE + len(run.tokens))
        assert engine.pools[0].window_store.used <= pages_for(window - 1) + 1
        assert engine.pools[1].window_store.used <= pages_for(window - 1) + pages_for(ROWS + 4) + 1
    assert 0 < choice.speculation.accepted["draft_model"] < choice.speculation.drafted["draft_model"]


def test_idle_window_pages_are_bounded_in_bytes(engine):
    engine.run(text(0, 2000), 100)
    assert touched(engine.runners[0]) <= 32 + 1 + pages_for(WINDOW + ROWS) + 1


def test_the_gauge_follows_the_kind_of_page_that_is_running_out():
    pool, sequence = WindowPool(1000, None, WINDOW, 10), Sequence(text(0, 80), "")
    pool.grow(sequence, 80)
    assert (pool.used, pool.pressure) == (5, 500)


def test_a_conversations_next_turn_hits_even_after_a_long_prompt(engine):
    first = engine.run(text(0, 300), 200)
    engine.run(text(1, 1500))
    assert engine.run(first.tokens + text(2, 30)).cached_tokens == 496


@pytest.mark.parametrize(("kept", "cached"), [(320, 304), (310, 304), (290, 288)])
def test_a_prompt_hits_again_after_a_long_reply_even_with_another_end(engine, kept, cached):
    prompt = text(0, 320)
    engine.run(prompt, 700)
    assert engine.run(prompt[:kept] + text(1, 320 - kept)).cached_tokens == cached


def test_choices_that_arrive_together_prefill_their_prompt_once(engine):
    choices = engine.add(text(0, 1000), 20, n=4)
    engine.finish()
    assert sum(1000 - choice.cached_tokens for choice in choices) == 1000 + 3 * (1000 % PAGE_SIZE)


def test_prompts_that_arrive_together_share_their_beginning(engine):
    choices = [engine.add(text(0, 500) + text(seed, 300))[0] for seed in (1, 2, 3)]
    engine.finish()
    assert sum(choice.cached_tokens for choice in choices) == 2 * 496


@pytest.mark.parametrize(("rest", "second"), [(30, 400), (900, 0)])
def test_a_system_prompt_hits_once_prompts_have_been_seen_to_part_there(engine, rest, second):
    cached = [engine.run(text(0, 400) + text(seed, rest), 10).cached_tokens for seed in range(1, 7)]
    assert cached == [0, second, 400, 400, 400, 400]


def test_a_hit_falls_back_to_the_longest_prefix_that_has_its_window(engine):
    first = engine.run(text(0, 200), 900)
    assert engine.run(first.tokens[:500]).cached_tokens == 192


def test_a_preempted_sequence_resumes_near_where_it_was(monkeypatch):
    runner = LedgerRunner(WINDOW)
    engine = LedgerEngine(monkeypatch, runner, kv_cache_tokens=1024, max_num_seqs=2, speculation="off")
    runner.plans.clear()
    engine.add(text(0, 300), 240)
    engine.add(text(1, 300), 240)
    engine.finish()
    assert engine.core.scheduler.preemptions
    assert sum(len(run.tokens) for plan in runner.plans for run in plan) <= 2 * 540 + 4 * PAGE_SIZE


def test_sequences_that_outgrow_the_window_pages_are_preempted(monkeypatch):
    runner = LedgerRunner(WINDOW, page_bytes=0, memory=8)
    engine = LedgerEngine(monkeypatch, runner, max_num_batched_tokens=ROWS)
    for seed in range(4):
        engine.add(text(seed, 5), 200)
    engine.finish()
    assert engine.core.scheduler.preemptions


@pytest.mark.parametrize("page_bytes", [0, 1])
@pytest.mark.parametrize("memory", [6, 20, 45])
def test_the_longest_sequence_runs_in_the_least_memory(monkeypatch, page_bytes, memory):
    runner = LedgerRunner(WINDOW, page_bytes=page_bytes, window_page_bytes=3, memory=memory)
    engine = LedgerEngine(monkeypatch, runner, max_num_batched_tokens=PAGE_SIZE)
    length = min(engine.info.max_model_len, 600)
    assert len(engine.run(text(0, length // 2), length).tokens) >= length


def test_the_engine_goes_on_after_a_step_has_failed(engine, monkeypatch):
    [runner] = engine.runners
    forward = runner.forward
    monkeypatch.setattr(runner, "forward", lambda plan: 1 / 0 if plan[0].start == 2 * ROWS else forward(plan))
    [choice] = engine.add(text(0, 300))
    outcomes = [engine.core.step() for _ in range(3)]
    assert isinstance(outcomes[-1][choice], ZeroDivisionError)
    assert runner.plans[-1][0].tokens == [0]
    engine.run(text(0, 90), 5)


def test_the_start_up_profile_varies_its_tokens(monkeypatch):
    runner = LedgerRunner(WINDOW)
    LedgerEngine(monkeypatch, runner)
    for plan in runner.plans:
        tokens = [token for run in plan for token in run.tokens]
        assert len(set(tokens)) > len(tokens) / 2
