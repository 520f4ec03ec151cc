import random

import pytest

from asyncspec.engine.sizing import size_cache, size_steps
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import StartupError
from asyncspec.types.plan import PAGE_SIZE, pages_for
from asyncspec.types.runner import RunnerInfo

GIB = 1 << 30
LAYER = 64 << 10  # bytes of one page


def runner(full, sliding=0, window=None):
    return RunnerInfo("none", "none", "none", 1 << 17, full * LAYER, False, window, sliding * LAYER)


def hybrid(on_gpu=False):
    """Of Qwen3.5-0.8B's sizes."""
    return RunnerInfo("none", "none", "none", 1 << 17, 3 * LAYER, on_gpu, state_bytes=19 << 20, log_bytes=8 << 20)


def size(runners, memory, **settings):
    return size_cache(EngineConfig(model="model", **settings), runners, memory)


@pytest.mark.parametrize(
    ("gpu_gib", "settings", "limits"),
    [
        (0, {}, (64, 512)),
        (15, {}, (64, 512)),
        (22, {}, (256, 2048)),
        (79, {}, (1024, 8192)),
        (79, {"gpu_memory_utilization": 0.3}, (256, 2048)),
        (79, {"max_num_seqs": 64}, (64, 8192)),
        (79, {"max_num_batched_tokens": 512}, (1024, 512)),
    ],
)
def test_the_device_sizes_the_limits_that_were_not_given(gpu_gib, settings, limits):
    config = size_steps(EngineConfig(model="model", **settings), gpu_gib * GIB)
    assert (config.max_sequences, config.max_rows) == limits


def test_without_a_window_pages_take_all_the_memory_that_they_can_use():
    assert size([runner(24), runner(8)], GIB).pages == GIB // (32 * LAYER)
    assert size([runner(32)], GIB, max_model_len=160, max_num_seqs=4).pages == 2 * 4 * 10
    assert size([runner(32)], GIB, kv_cache_tokens=100).pages == 7
    assert size([runner(32)], GIB).window_pages == [0]


def test_the_same_memory_holds_longer_contexts():
    assert size([runner(5, 29, 1024)], 2 * GIB).max_model_len > 3 * size([runner(34)], 2 * GIB).max_model_len
    assert size([runner(0, 32, 4096)], GIB).max_model_len == 1 << 17


def test_window_pages_leave_room_for_several_sequences_unless_a_longer_context_is_asked_for():
    runners = [runner(5, 29, 1024)]
    usual = size(runners, 2 * GIB)
    assert usual.window_pages[0] * PAGE_SIZE > 8 * 1024
    assert usual.max_model_len < size(runners, 2 * GIB, max_model_len=90_000).max_model_len == 90_000
    with pytest.raises(StartupError, match="fewer than max_model_len"):
        size(runners, 2 * GIB, max_model_len=100_000)


def test_window_pages_do_not_grow_with_the_context():
    sizes = [size([runner(12, 12, 128)], 64 * GIB, max_model_len=length) for length in (4096, 1 << 17)]
    assert sizes[0].window_pages == sizes[1].window_pages


def test_too_little_memory_is_refused():
    with pytest.raises(StartupError, match="too little memory"):
        size([runner(0, 32, 4096)], LAYER)


def test_states_take_what_the_seats_and_the_idle_limit_need():
    cache = size([hybrid()], 64 * GIB)
    assert (cache.live_states, cache.saved_states) == (64, 64 + 256 // 19)
    assert size([hybrid()], 64 * GIB, kv_cache_tokens=1024).saved_states == 64 + 8
    assert size([hybrid(on_gpu=True)], 64 * GIB).saved_states > 1000


@pytest.mark.parametrize(
    ("settings", "tokens", "live"),
    [({}, GIB // 2 // (12 << 10), 14), ({"max_model_len": 70_000}, 70_000, 5), ({"kv_cache_tokens": 1024}, 1024, 28)],
)
def test_states_leave_pages_half_of_the_memory_or_what_was_asked_for(settings, tokens, live):
    cache = size([hybrid()], GIB, **settings)
    assert tokens <= cache.pages * PAGE_SIZE <= 1.1 * tokens
    assert cache.live_states == live


def test_memory_that_cannot_hold_the_states_of_one_sequence_is_refused():
    with pytest.raises(StartupError, match=f"too little for one page and {84 << 20} bytes of states"):
        size([hybrid()], 60 << 20, kv_cache_memory_bytes=60 << 20)


def test_pages_and_states_together_fit_their_memory():
    chance = random.Random(0)
    for _ in range(200):
        runners = [hybrid(chance.random() < 0.5), *chance.choice([[], [hybrid()], [runner(8)]])]
        chance.shuffle(runners)
        memory = int(2 ** chance.uniform(28, 36))
        cache = size(runners, memory, max_num_seqs=chance.choice([1, 64]))
        states = cache.live_states + cache.saved_states
        assert min(cache.pages, cache.live_states, cache.saved_states) > 0
        assert memory >= sum(
            cache.pages * info.page_bytes + states * info.state_bytes + cache.live_states * info.log_bytes
            for info in runners
        )


def test_the_cache_fits_its_memory_and_holds_the_longest_sequence():
    chance = random.Random(0)
    kinds = [runner(8), runner(5, 29, 1024), runner(0, 32, 4096), runner(12, 12, 128)]
    for _ in range(200):
        runners, memory = chance.choices(kinds, k=chance.choice([1, 2])), int(2 ** chance.uniform(23, 36))
        cache = size(runners, memory, max_num_seqs=chance.choice([1, 64]))
        used = 0
        for info, window_pages in zip(runners, cache.window_pages, strict=True):
            used += cache.pages * info.page_bytes + window_pages * info.window_page_bytes
            if info.window:
                assert window_pages >= pages_for(min(cache.max_model_len, info.window + PAGE_SIZE - 1))
        assert used <= memory
        without_windows = memory // sum(info.page_bytes + info.window_page_bytes for info in runners)
        assert cache.pages * PAGE_SIZE >= cache.max_model_len >= min(1 << 17, without_windows * PAGE_SIZE)
