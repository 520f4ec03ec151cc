import random

import pytest

from asyncspec.types.plan import PAGE_SIZE
from tests.ledger import LedgerEngine, LedgerRunner, text
from tests.simulation import TOKENIZER

ROWS = 48
STATE = 16 << 20  # bytes, so that the limit of 256 MiB is 16 idle states
[END_OF_TURN] = TOKENIZER.eos_ids


def hybrid(**settings):
    return LedgerRunner(None, **{"state_bytes": STATE} | settings)


def rows_run(runner):
    return sum(len(run.tokens) for plan in runner.plans for run in plan)


@pytest.fixture
def engine(monkeypatch):
    """Earlier requests have filled its limit of idle states."""
    engine = LedgerEngine(monkeypatch, hybrid(), max_num_batched_tokens=ROWS)
    for seed in range(100, 120):
        engine.run(text(seed, 50), 20)
    engine.runners[0].plans.clear()
    return engine


@pytest.mark.parametrize("seed", range(40))
def test_every_row_begins_with_the_state_of_the_tokens_before_it_whatever_happens(monkeypatch, seed):
    chance = random.Random(seed)
    target = hybrid(page_bytes=chance.choice([0, 1, 1]), state_bytes=8)
    draft = hybrid(state_bytes=chance.choice([0, 4, 4]), accuracy=0.7) if seed % 2 else None
    if draft and seed % 5 == 0:
        target = LedgerRunner(chance.choice([None, 40]))
    target.memory = chance.choice([100, 150, 250, 1000])
    engine = LedgerEngine(
        monkeypatch,
        target,
        draft,
        max_model_len=320,
        kv_cache_tokens=chance.choice([None, 320]),
        max_num_batched_tokens=chance.choice([5, 16, 40, 512]),
        max_num_seqs=chance.choice([2, 8]),
        num_speculative_tokens=chance.choice([3, 20]),
    )
    engine.run_at_random(chance, seed)


def test_a_rejected_guess_costs_no_row_and_no_copy(engine):
    [runner] = engine.runners
    choice = engine.run(text(0, 20), 400)
    drafted, accepted = choice.speculation.drafted["suffix"], choice.speculation.accepted["suffix"]
    assert 0 < accepted < drafted
    assert rows_run(runner) == 20 + 400 - 1 + drafted - accepted
    assert sum(len(run.state.saves) for [run] in runner.plans) <= 420 // PAGE_SIZE


def test_a_conversations_next_turn_hits_even_after_a_long_request(engine):
    first = engine.run(text(0, 300), 200, speculation="off")
    engine.run(text(1, 1500), 1500)
    assert engine.run(first.tokens + text(2, 30)).cached_tokens == 496


@pytest.mark.parametrize("length", range(320, 320 + PAGE_SIZE, 3))
def test_a_next_turn_hits_when_the_template_has_dropped_the_reasoning_and_its_opening(engine, length):
    prompt = text(0, length)
    engine.run(prompt, 700)
    assert length - 8 - PAGE_SIZE < engine.run(prompt[:-8] + text(1, 50)).cached_tokens


@pytest.mark.parametrize("length", [20, 40, 990, 993, 1000])
def test_choices_prefill_their_prompt_once(engine, length):
    choices = engine.add(text(0, length), 20, n=4)
    engine.finish()
    assert choices[0].cached_tokens == 0
    assert all(length - 8 - PAGE_SIZE < choice.cached_tokens > 0 for choice in choices[1:])


@pytest.mark.parametrize("head_start", [0, 3])
def test_prompts_that_are_read_at_one_time_share_their_beginning(engine, head_start):
    choices = engine.add(text(0, 500) + text(1, 300))
    for _ in range(head_start):
        engine.step()
    choices += [engine.add(text(0, 500) + text(seed, rest))[0] for seed, rest in ((2, 300), (3, 10))]
    engine.finish()
    assert sum(choice.cached_tokens for choice in choices) == 2 * 496


def test_a_system_prompt_hits_on_its_second_use(engine):
    system = [*text(0, 400), END_OF_TURN]
    cached = [engine.run([*system, *text(seed, 90), END_OF_TURN], 40).cached_tokens for seed in range(1, 30)]
    assert cached == [0] + [400] * 28


def test_any_other_beginning_hits_once_prompts_have_been_seen_to_part_there(engine):
    cached = [engine.run(text(0, 400) + text(seed, 90), 40).cached_tokens for seed in range(1, 30)]
    assert cached == [0, 0] + [400] * 27


def test_many_running_replies_do_not_push_out_a_saved_state(engine):
    prompt = text(0, 300)
    engine.run(prompt)
    for seed in range(1, 41):
        engine.add(text(seed, 5), 100, speculation="off")
    for _ in range(80):
        engine.step()
    [choice] = engine.add(prompt)
    engine.finish()
    assert choice.cached_tokens == 288


@pytest.mark.parametrize("n", [32, 48, 64])
def test_choices_that_renew_their_states_in_one_step_do_not_push_out_a_saved_one(engine, n):
    prompt = text(0, 300)
    engine.run(prompt)
    engine.add(text(1, 5), 60, n=n, speculation="off")
    while any(choice.written < 40 for choice in engine.core.scheduler.running) or not engine.core.scheduler.running:
        engine.step()
    [choice] = engine.add(prompt)
    engine.finish()
    assert choice.cached_tokens == 288


def test_a_system_prompt_hits_with_the_least_memory_for_states(monkeypatch):
    engine = LedgerEngine(monkeypatch, hybrid(memory=10 * STATE))
    assert engine.info.saved_states == 3
    system = [*text(0, 400), END_OF_TURN]
    assert [engine.run([*system, *text(seed, 90)], 40).cached_tokens for seed in range(1, 5)] == [0, 400, 400, 400]


def test_a_next_turn_saves_no_state_where_the_last_prompt_ended(engine):
    [runner], prompt = engine.runners, text(0, 324)
    engine.run(prompt, 100)
    runner.plans.clear()
    assert engine.run(prompt[:-2] + text(1, 200), 1).cached_tokens == 304
    assert 320 not in [position for [run] in runner.plans for position, _ in run.state.saves]


def test_the_states_of_a_draft_model_are_counted(monkeypatch):
    info = LedgerEngine(monkeypatch, LedgerRunner(None), hybrid()).info
    assert info.state_bytes == (1.25 * info.live_states + info.saved_states) * STATE > 0


def test_a_state_stays_within_its_salt(engine):
    prompt = text(0, 300)
    together = [engine.add(prompt, cache_salt=salt)[0] for salt in "ab"]
    engine.finish()
    assert [choice.cached_tokens for choice in together] == [0, 0]
    assert [engine.run(prompt, cache_salt=salt).cached_tokens for salt in "ca"] == [0, 288]


def test_a_prompt_that_was_given_up_goes_on_from_where_it_was(engine):
    [choice] = engine.add(text(0, 1000))
    for _ in range(10):
        engine.step()
    engine.core.remove(choice)
    assert engine.run(text(0, 1000)).cached_tokens == 10 * ROWS


def test_a_preempted_sequence_that_has_lost_a_page_resumes_from_its_prompts_end(monkeypatch):
    runner = hybrid()
    engine = LedgerEngine(monkeypatch, runner, kv_cache_tokens=1024, max_num_seqs=2, speculation="off")
    engine.add(text(0, 300), 240)
    engine.add(text(1, 300), 240)
    while not engine.core.scheduler.preemptions:
        engine.step()
    runner.plans.clear()
    engine.finish()
    assert min(run.start for plan in runner.plans for run in plan) == 288


def test_idle_states_are_bounded_in_bytes(engine):
    for seed in range(30):
        engine.run(text(seed, 100), 100)
    assert len(engine.runners[0].saved) <= 16 + 3


def test_a_saved_state_is_evicted_with_its_last_page(monkeypatch):
    engine = LedgerEngine(monkeypatch, hybrid(), kv_cache_tokens=320)
    engine.run(text(0, 300))
    assert engine.pools[0].filled_bytes(engine.info.runner) == (18, STATE)
    engine.run(text(1, 300))
    assert engine.pools[0].filled_bytes(engine.info.runner)[1] == STATE


def test_where_memory_is_short_fewer_sequences_run_and_the_gauge_says_so(monkeypatch):
    engine = LedgerEngine(monkeypatch, hybrid(memory=14 * STATE))
    [pool] = engine.pools
    assert (engine.info.max_sequences, engine.info.live_states, engine.info.saved_states) == (3, 3, 3)
    for seed in range(5):
        engine.add(text(seed, 5), 50)
    engine.step()
    assert len(engine.core.scheduler.running) == 3
    assert pool.pressure == pool.total
    assert pool.filled_bytes(engine.info.runner) == (3, 3 * 1.25 * STATE)
    engine.finish()


@pytest.mark.parametrize("failing", [0, 1], ids=["target", "draft model"])
def test_a_failed_step_leaves_no_state_behind(monkeypatch, failing):
    engine = LedgerEngine(monkeypatch, hybrid(), hybrid(accuracy=0.7), max_num_batched_tokens=ROWS)
    runner, prompt = engine.runners[failing], text(0, 2 * ROWS + 30)
    forward, faults = runner.forward, [ZeroDivisionError()]

    def fail_once(plan):
        if plan[0].start == 2 * ROWS and faults:
            assert plan[0].state.saves
            raise faults.pop()
        forward(plan)

    monkeypatch.setattr(runner, "forward", fail_once)
    engine.add(prompt, 30)
    while engine.core.busy:
        engine.core.step()
    assert not faults
    assert engine.run(prompt, 30).speculation.accepted["draft_model"]
