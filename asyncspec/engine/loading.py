"""Loads the models, sizes the cache, and puts the core together."""

from contextlib import ExitStack
from typing import get_args

from msgspec import Struct

from asyncspec.decoding.choice import Choice
from asyncspec.drafters.drafter import Drafter
from asyncspec.drafters.sources.layout import LayoutDrafter
from asyncspec.drafters.sources.model import ModelDrafter
from asyncspec.drafters.sources.model_passes import DraftModel, check_same_tokenizer
from asyncspec.drafters.sources.prediction import PredictionDrafter
from asyncspec.drafters.sources.reference import TokenBytes
from asyncspec.drafters.sources.suffix import SuffixDrafter
from asyncspec.drafters.speculator import Speculator
from asyncspec.engine.core import Core
from asyncspec.engine.profiling import measure_costs
from asyncspec.models.files import ModelFiles
from asyncspec.models.tokenizer import Tokenizer
from asyncspec.runners.load import load_runner
from asyncspec.scheduling.pages import PagePool
from asyncspec.scheduling.scheduler import Scheduler
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import StartupError
from asyncspec.types.events import Source
from asyncspec.types.plan import PAGE_SIZE, pages_for
from asyncspec.types.runner import Runner, RunnerInfo

_IDLE_CACHE_BYTES = 256 << 20


class EngineInfo(Struct, frozen=True):
    model: str
    runner: RunnerInfo
    max_model_len: int
    cache_tokens: int
    drafters: list[Source]  # empty with speculation off


def load_core(config: EngineConfig, files: ModelFiles, cleanup: ExitStack) -> tuple[Core, EngineInfo]:
    """`cleanup` gets the closing of each runner."""
    checkpoint, tokenizer = files.checkpoint, files.tokenizer
    speculating = config.speculation != "off"
    checkpoints = [checkpoint]
    if speculating and config.speculative_model:
        draft = ModelFiles(config.speculative_model, trust_remote_code=config.trust_remote_code)
        check_same_tokenizer(tokenizer, draft.tokenizer, config.speculative_model)
        checkpoints.append(draft.checkpoint)
    runners = []
    for model in checkpoints:
        runners.append(load_runner(model, config, tokenizer.vocab_size, draft=model is not checkpoint))
        cleanup.callback(runners[-1].close)

    target = runners[0]
    pages, max_model_len = _size_cache(config, runners)
    keep_idle = _idle_pages(config, runners, max_model_len)
    max_rows = config.max_num_batched_tokens
    for runner in runners:
        runner.allocate(pages)
    costs = [measure_costs(runner, pages, max_rows) for runner in runners]

    drafters = _default_drafters(config, tokenizer)
    if runners[1:]:
        drafters.append(ModelDrafter(DraftModel(runners[1], PagePool(pages, keep_idle), costs[1], max_rows)))
    scheduler = Scheduler[Choice](PagePool(pages, keep_idle), costs[0], config.max_num_seqs, max_rows)

    in_use = {"forced", *(drafter.source for drafter in drafters)} if speculating else set()
    sources = [source for source in get_args(Source) if source in in_use]
    info = EngineInfo(config.model, target.info, max_model_len, pages * PAGE_SIZE, sources)
    return Core(target, scheduler, Speculator(config, drafters)), info


def _default_drafters(config: EngineConfig, tokenizer: Tokenizer) -> list[Drafter]:
    token_bytes = TokenBytes(tokenizer.pieces)
    return [
        PredictionDrafter(token_bytes),
        SuffixDrafter(tokenizer.pieces, config.ngram_prompt_lookup_min, config.ngram_prompt_lookup_max),
        LayoutDrafter(token_bytes),
    ]


def _size_cache(config: EngineConfig, runners: list[Runner]) -> tuple[int, int]:
    """The number of pages, which every runner gets, and the longest sequence. One such sequence always fits."""
    positions = runners[0].info.max_positions
    wanted = config.max_model_len or positions
    if wanted > positions:
        raise StartupError(f"max_model_len is {wanted}, but {config.model} has a context of {positions} tokens.")

    affordable = runners[0].cache_bytes() // sum(runner.info.page_bytes for runner in runners)
    if config.kv_cache_tokens is None:
        pages = min(affordable, 2 * config.max_num_seqs * pages_for(wanted))
    elif (pages := pages_for(config.kv_cache_tokens)) > affordable:
        raise StartupError(
            f"There is memory for a cache of {max(0, affordable) * PAGE_SIZE} tokens, "
            f"not the {config.kv_cache_tokens} of kv_cache_tokens."
        )
    if pages < 1:
        raise StartupError(f"There is too little memory: the weights of {config.model} leave none for the cache.")
    if config.max_model_len and pages < pages_for(wanted):
        raise StartupError(f"The cache holds {pages * PAGE_SIZE} tokens, fewer than max_model_len, {wanted}.")
    return pages, min(wanted, pages * PAGE_SIZE)


def _idle_pages(config: EngineConfig, runners: list[Runner], max_model_len: int) -> int | None:
    """How far the prefix cache may grow beyond what live sequences have needed.

    A page takes host memory only once it is written, and other programs need that memory too, so idle pages are
    limited. There is no limit on a GPU, or where the user has set the cache's size.
    """
    if config.kv_cache_tokens or runners[0].info.on_gpu:
        return None
    return max(pages_for(max_model_len), _IDLE_CACHE_BYTES // runners[0].info.page_bytes)
