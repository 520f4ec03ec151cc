"""Loads the models, sizes the cache, and puts the core together."""

import gc
import sys
from contextlib import ExitStack
from typing import get_args

from msgspec import Struct
from msgspec.structs import replace

from asyncspec.decoding.choice import Choice
from asyncspec.drafters.drafter import Drafter
from asyncspec.drafters.sources.layout import LayoutDrafter
from asyncspec.drafters.sources.learning import LearningDrafter
from asyncspec.drafters.sources.likeliest import LikeliestTable
from asyncspec.drafters.sources.model import ModelDrafter
from asyncspec.drafters.sources.model_passes import DraftModel, check_same_tokenizer
from asyncspec.drafters.sources.prediction import PredictionDrafter
from asyncspec.drafters.sources.reference import TokenBytes
from asyncspec.drafters.sources.suffix import SuffixDrafter
from asyncspec.drafters.speculator import Speculator
from asyncspec.drafters.stored import StoredTable
from asyncspec.engine.core import Core
from asyncspec.engine.profiling import measure_costs
from asyncspec.engine.sizing import make_pools, size_cache, size_steps
from asyncspec.models.files import ModelFiles
from asyncspec.models.tokenizer import Tokenizer
from asyncspec.runners.load import gpu_bytes, load_runner
from asyncspec.scheduling.scheduler import Scheduler
from asyncspec.types.config import EngineConfig
from asyncspec.types.events import Source
from asyncspec.types.plan import PAGE_SIZE
from asyncspec.types.runner import RunnerInfo

_OBJECTS_FOR_A_SEQUENCE = 32


class EngineInfo(Struct, frozen=True):
    model: str
    runner: RunnerInfo
    max_model_len: int
    cache_tokens: int
    max_sequences: int  # these two are of one step
    max_rows: int
    drafters: list[Source]  # empty with speculation off
    live_states: int = 0  # these three only if the model or its draft model has states
    saved_states: int = 0
    state_bytes: int = 0
    learnt: str = ""  # describes the table of `asyncspec learn`, if one is in use


def load_core(config: EngineConfig, files: ModelFiles, cleanup: ExitStack) -> tuple[Core, EngineInfo]:
    """`cleanup` gets the closing of each runner."""
    config = size_steps(config, gpu_bytes(config))
    calm_collector(config.max_sequences)
    checkpoint, tokenizer = files.checkpoint, files.tokenizer
    speculating = config.speculation != "off"
    checkpoints = [checkpoint]
    if speculating and config.speculative_model:
        own = replace(config, model=config.speculative_model, revision=None, hf_overrides=None)
        draft = ModelFiles.of(own if config.tokenizer else replace(own, tokenizer_revision=None))
        check_same_tokenizer(tokenizer, draft.tokenizer, config.speculative_model)
        checkpoints.append(draft.checkpoint)
    runners = []
    for model in checkpoints:
        runners.append(load_runner(model, config, tokenizer.vocab_size, draft=model is not checkpoint))
        cleanup.callback(runners[-1].close)

    target, infos = runners[0], [runner.info for runner in runners]
    size = size_cache(config, infos, min(target.cache_bytes(), config.kv_cache_memory_bytes or sys.maxsize))
    pools = make_pools(config, infos, size)
    max_rows = config.max_rows
    for runner, window_pages in zip(runners, size.window_pages, strict=True):
        states = (size.live_states, size.saved_states) if runner.info.state_bytes else ()
        runner.allocate(size.pages, window_pages, *states)
    costs = [
        measure_costs(runner, size.pages, window_pages, max_rows, tokenizer.vocab_size, size.live_states)
        for runner, window_pages in zip(runners, size.window_pages, strict=True)
    ]

    stored = StoredTable(files) if speculating else None
    drafters = default_drafters(config, tokenizer, stored.table if stored else None)
    if runners[1:]:
        drafters.append(ModelDrafter(DraftModel(runners[1], pools[1], costs[1], max_rows)))
    scheduler = Scheduler[Choice](pools[0], costs[0], config.max_sequences, max_rows)

    in_use = {"forced", *(drafter.source for drafter in drafters)} if speculating else set()
    info = EngineInfo(
        model=config.model,
        runner=target.info,
        max_model_len=size.max_model_len,
        cache_tokens=size.pages * PAGE_SIZE,
        max_sequences=min(config.max_sequences, pools[0].seats),
        max_rows=max_rows,
        drafters=[source for source in get_args(Source) if source in in_use],
        live_states=size.live_states,
        saved_states=size.saved_states,
        state_bytes=size.state_bytes,
        learnt=f"{stored.tokens:,} tokens, in {stored.path}" if stored and stored.table else "",
    )
    return Core(target, scheduler, Speculator(config, drafters)), info


def calm_collector(sequences: int) -> None:
    """Raises the garbage collector's first threshold above the objects that steps create and free.

    Below that, every few steps set off a full collection, which walks every token of every sequence.
    """
    first, *others = gc.get_threshold()
    if first:  # 0 means that the program has turned collection off
        gc.set_threshold(max(first, _OBJECTS_FOR_A_SEQUENCE * sequences), *others)


def default_drafters(config: EngineConfig, tokenizer: Tokenizer, stored: LikeliestTable | None = None) -> list[Drafter]:
    token_bytes = TokenBytes(tokenizer.pieces)
    return [
        PredictionDrafter(token_bytes),
        SuffixDrafter(tokenizer.pieces, config.ngram_prompt_lookup_min, config.ngram_prompt_lookup_max),
        LayoutDrafter(token_bytes),
        LearningDrafter(stored),
    ]
