"""Sizes steps by the device, and divides the cache's memory among the runners and between pages and states."""

import sys
from bisect import bisect_right
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from asyncspec.scheduling.pages import PagePool
from asyncspec.scheduling.states import StatePool
from asyncspec.scheduling.window import WindowPool, least_idle, window_span
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import StartupError
from asyncspec.types.plan import PAGE_SIZE, pages_for
from asyncspec.types.runner import RunnerInfo

_IDLE_CACHE_BYTES = 256 << 20
_IDLE_SHARE = 0.2  # of the weights' bytes, beside those: a larger model has larger pages
_REQUEST_SHARE = 0.75  # of the idle pages
_LEAST_IDLE_STATES = 8
_LEAST_SAVED = 3  # states, where memory is short: those of one chat request
_LIVE_SHARE = 0.75  # of the states' memory, at most
_GPU_STEPS = ((56 << 30, 1024, 8192), (16 << 30, 256, 2048))  # from so many bytes on: sequences, rows


class CacheSize(Struct, frozen=True):
    pages: int  # which every runner gets
    window_pages: list[int]  # for each runner
    max_model_len: int  # one such sequence always fits
    live_states: int  # these two for every runner that has states
    saved_states: int
    state_bytes: int  # of all those, and their logs


def size_steps(config: EngineConfig, gpu_bytes: int) -> EngineConfig:
    """Fills in the limits that were not given. A GPU with little memory keeps a CPU's."""
    for least, sequences, rows in _GPU_STEPS:
        if gpu_bytes * config.gpu_memory_utilization >= least:
            return replace(
                config,
                max_num_seqs=config.max_num_seqs or sequences,
                max_num_batched_tokens=config.max_num_batched_tokens or rows,
            )
    return config


def size_cache(config: EngineConfig, runners: list[RunnerInfo], memory: int) -> CacheSize:
    """The target's runner comes first. `memory` is in bytes."""
    positions = runners[0].max_positions
    wanted = config.max_model_len or positions
    if wanted > positions:
        raise StartupError(f"max_model_len is {wanted}, but {config.model} has a context of {positions} tokens.")

    def cache_bytes(pages: int, spare: int) -> int:
        return sum(
            pages * runner.page_bytes + _window_pages(config, runner, pages, spare) * runner.window_page_bytes
            for runner in runners
        )

    given = memory == config.kv_cache_memory_bytes
    asked = pages_for(config.kv_cache_tokens or config.max_model_len or 0)
    left = memory - cache_bytes(asked, 0)
    live, saved = _size_states(config, runners, left if config.kv_cache_tokens else min(left, memory // 2))
    states = sum((live + saved) * runner.state_bytes + live * runner.log_bytes for runner in runners)
    memory -= states

    affordable = _most(lambda pages: cache_bytes(pages, 0), memory)
    if config.kv_cache_tokens is None:
        # Short sequences need as many window pages as pages, and long ones far fewer. Where memory cannot serve both,
        # pages get half of it, or what a given max_model_len takes.
        even = _most(lambda pages: cache_bytes(pages, pages), memory)
        pages = max(even, affordable // 2, pages_for(config.max_model_len or 0))
        pages = min(pages, affordable, 2 * config.max_sequences * pages_for(wanted))
    elif (pages := pages_for(config.kv_cache_tokens)) > affordable:
        raise StartupError(
            f"There is memory for a cache of {max(0, affordable) * PAGE_SIZE} tokens, "
            f"not the {config.kv_cache_tokens} of kv_cache_tokens."
        )
    if pages < 1 and given:
        least = f"one page and {states} bytes of states" if states else "one page"
        raise StartupError(f"kv_cache_memory_bytes is {config.kv_cache_memory_bytes}, which is too little for {least}.")
    if pages < 1:
        raise StartupError(f"There is too little memory: the weights of {config.model} leave none for the cache.")
    if config.max_model_len and pages < pages_for(wanted):
        raise StartupError(f"The cache holds {pages * PAGE_SIZE} tokens, fewer than max_model_len, {wanted}.")

    spare = _most(lambda spare: cache_bytes(pages, spare), memory)
    window_pages = [_window_pages(config, runner, pages, spare) for runner in runners]
    return CacheSize(pages, window_pages, min(wanted, pages * PAGE_SIZE), live, saved, states)


def make_pools(config: EngineConfig, runners: list[RunnerInfo], size: CacheSize) -> list[PagePool]:
    """One for each runner, with a limit on how far the prefix cache may grow beyond what live sequences have needed.

    A page takes host memory only once it is written, and other programs need that memory too, so idle pages are
    limited. One request may hold nearly as many, or a whole context. Neither limit holds on a GPU, or where the user
    has set the cache's size.
    """
    idle = size.pages
    if not (config.kv_cache_tokens or runners[0].on_gpu):
        idle = _idle_bytes(runners) // max(1, sum(runner.page_bytes + runner.window_page_bytes for runner in runners))
    request = size.pages if idle >= size.pages else max(int(_REQUEST_SHARE * idle), pages_for(size.max_model_len))

    def pool(runner: RunnerInfo, window_pages: int) -> PagePool:
        if runner.state_bytes:
            keep_saved = _idle_states(config, runners)
            return StatePool(size.pages, idle, size.live_states, size.saved_states, keep_saved, request)
        if runner.window:
            return WindowPool(size.pages, idle, runner.window, window_pages, request)
        return PagePool(size.pages, idle, request)

    return list(map(pool, runners, size.window_pages))


def _idle_bytes(runners: list[RunnerInfo]) -> int:
    return _IDLE_CACHE_BYTES + int(_IDLE_SHARE * runners[0].weight_bytes)


def _size_states(config: EngineConfig, runners: list[RunnerInfo], memory: int) -> tuple[int, int]:
    """Live states and saved ones. Where memory is short, fewer sequences run at once."""
    if not (state_bytes := sum(runner.state_bytes for runner in runners)):
        return 0, 0
    live_bytes = state_bytes + sum(runner.log_bytes for runner in runners)
    room = min(int(_LIVE_SHARE * memory), memory - _LEAST_SAVED * state_bytes)
    live = max(1, min(config.max_sequences, config.max_rows, room // live_bytes))
    affordable = (memory - live * live_bytes) // state_bytes
    return live, max(_LEAST_SAVED, min(affordable, live + _idle_states(config, runners)))


def _idle_states(config: EngineConfig, runners: list[RunnerInfo]) -> int:
    """They may take as much memory as idle pages may."""
    room = sys.maxsize if runners[0].on_gpu else _idle_bytes(runners)
    if config.kv_cache_tokens:
        room = pages_for(config.kv_cache_tokens) * sum(runner.page_bytes for runner in runners)
    return max(_LEAST_IDLE_STATES, room // sum(runner.state_bytes for runner in runners))


def _window_pages(config: EngineConfig, runner: RunnerInfo, pages: int, spare: int) -> int:
    """Those of one sequence in the largest step, and `spare` more, as far as they can be of use."""
    if not runner.window:
        return 0
    span = window_span(runner.window)
    useful = 2 * config.max_sequences * span + least_idle(runner.window)
    return min(pages, span + pages_for(config.max_rows) + min(spare, useful))


def _most(cache_bytes: Callable[[int], int], memory: int) -> int:
    """The largest count that fits, or -1. A search, because a count may cost nothing, or nothing beyond some point."""
    return bisect_right(range(sys.maxsize), memory, key=cache_bytes) - 1
