"""Sizes steps by the device, and divides the cache's memory among the runners and between the kinds of page."""

import sys
from bisect import bisect_right
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from asyncspec.scheduling.pages import PagePool
from asyncspec.scheduling.window import WindowPool, least_idle, window_span
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import StartupError
from asyncspec.types.plan import PAGE_SIZE, pages_for
from asyncspec.types.runner import RunnerInfo

_IDLE_CACHE_BYTES = 256 << 20
_IDLE_SHARE = 0.2  # of the weights' bytes, beside those: a larger model has larger pages
_REQUEST_SHARE = 0.75  # of the idle pages
_GPU_STEPS = ((56 << 30, 1024, 8192), (16 << 30, 256, 2048))  # from so many bytes on: sequences, rows


class CacheSize(Struct, frozen=True):
    pages: int  # which every runner gets
    window_pages: list[int]  # for each runner
    max_model_len: int  # one such sequence always fits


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
    if pages < 1 and memory == config.kv_cache_memory_bytes:
        raise StartupError(f"kv_cache_memory_bytes is {memory}, which is too little for one page.")
    if pages < 1:
        raise StartupError(f"There is too little memory: the weights of {config.model} leave none for the cache.")
    if config.max_model_len and pages < pages_for(wanted):
        raise StartupError(f"The cache holds {pages * PAGE_SIZE} tokens, fewer than max_model_len, {wanted}.")

    spare = _most(lambda spare: cache_bytes(pages, spare), memory)
    window_pages = [_window_pages(config, runner, pages, spare) for runner in runners]
    return CacheSize(pages, window_pages, min(wanted, pages * PAGE_SIZE))


def make_pools(config: EngineConfig, runners: list[RunnerInfo], size: CacheSize) -> list[PagePool]:
    """One for each runner, with a limit on how far the prefix cache may grow beyond what live sequences have needed.

    A page takes host memory only once it is written, and other programs need that memory too, so idle pages are
    limited. One request may hold nearly as many, or a whole context. Neither limit holds on a GPU, or where the user
    has set the cache's size.
    """
    idle = size.pages
    if not (config.kv_cache_tokens or runners[0].on_gpu):
        room = _IDLE_CACHE_BYTES + int(_IDLE_SHARE * runners[0].weight_bytes)
        idle = room // sum(runner.page_bytes + runner.window_page_bytes for runner in runners)
    request = size.pages if idle >= size.pages else max(int(_REQUEST_SHARE * idle), pages_for(size.max_model_len))
    return [
        WindowPool(size.pages, idle, runner.window, window_pages, request)
        if runner.window
        else PagePool(size.pages, idle, request)
        for runner, window_pages in zip(runners, size.window_pages, strict=True)
    ]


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
