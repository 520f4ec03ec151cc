from asyncspec.scheduling.pages import PagePool
from asyncspec.scheduling.sequence import Sequence
from tests.simulation import Simulation


def compute(pool, tokens, salt=""):
    """Runs a sequence to its end and frees it. Returns how many tokens were cached, and the pages it had."""
    sequence = Sequence(list(tokens), salt)
    cached = pool.reuse(sequence)
    pool.grow(sequence, len(tokens))
    pages, sequence.computed = list(sequence.pages), len(tokens) - 1
    pool.publish(sequence, cached)
    pool.shrink(sequence, 0)
    return cached, pages


def test_whole_pages_of_a_common_prefix_are_reused():
    pool = PagePool(16)
    compute(pool, range(50))
    assert compute(pool, [*range(40), 0, 0])[0] == 32
    assert compute(pool, range(48))[0] == 32  # the last token must run, to pick the next
    assert compute(pool, [*[0] * 16, *range(16, 50)])[0] == 0
    assert pool.used == 0


def test_salts_share_nothing():
    pool = PagePool(16)
    compute(pool, range(50), "a")
    assert [compute(pool, range(50), salt)[0] for salt in ("b", "", "a")] == [0, 0, 48]


def test_a_prefix_outlives_its_continuation():
    pool = PagePool(4)
    compute(pool, range(49))
    compute(pool, range(100, 133))
    assert compute(pool, range(49))[0] == 16


def test_idle_pages_are_evicted_before_more_memory_is_touched():
    pool = PagePool(1000, keep_idle=8)
    assert max(page for salt in range(50) for page in compute(pool, range(65), str(salt))[1]) < 8 + 5 + 1


def test_a_sequences_own_pages_are_no_cache_hit(monkeypatch):
    simulation = Simulation(monkeypatch, "cpu", max_num_batched_tokens=64)
    choice = simulation.add(prompt=200)
    simulation.core.step()
    simulation.core.remove(choice)
    simulation.core.add(choice)
    simulation.core.step()
    assert (choice.computed, choice.cached_tokens) == (128, 0)


def test_choices_that_arrive_together_prefill_their_prompt_once(monkeypatch):
    simulation = Simulation(monkeypatch, "cpu", speculation="off")
    choices = [simulation.add(prompt=100, tokens=1) for _ in range(3)]
    for choice in choices:
        choice.salt = ""
    while simulation.core.busy:
        simulation.core.step()
    assert [choice.cached_tokens for choice in choices] == [0, 96, 96]
