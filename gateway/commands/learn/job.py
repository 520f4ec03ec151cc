"""Runs a lesson at full batch for its minutes, saving as it goes, and reports what it has gained."""

import asyncio
import gc
import os
import signal
import sys
import time

import uvloop
from msgspec.structs import replace
from tqdm import tqdm

from asyncspec.decoding.choice import make_choices
from asyncspec.drafters.replay import tokens_a_step
from asyncspec.drafters.sources.likeliest import LikeliestTable
from asyncspec.drafters.stored import StoredTable, opened_to_learn
from asyncspec.engine.loading import default_drafters
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import EngineError, StartupError
from asyncspec.types.plan import LIKELIEST
from gateway.commands.learn.flags import LearnConfig
from gateway.commands.learn.lesson import Lesson
from gateway.commands.loading import loaded
from gateway.http.service import Service
from gateway.settings import GatewayConfig

_SAVE_SECONDS = 120
_GUESSES = 7  # in each step of the report


def learn(config: LearnConfig, engine: EngineConfig, gateway: GatewayConfig) -> None:
    engine = replace(engine, speculation="off", max_logprobs=LIKELIEST, max_waiting_requests=None)
    with (
        asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner,
        loaded(engine, gateway, f"learn-{os.getpid()}", runner) as (service, files),
    ):
        try:
            with opened_to_learn(files) as stored:
                before, lesson = stored.tokens, Lesson(service, stored, config.prompts)
                if before:
                    print(f"Going on from {before:,} tokens.", file=sys.stderr)
                gc.freeze()  # as in a server
                writers = service.engine.info.max_sequences * (gateway.replicas or 1)
                stopped_by = runner.run(_run(lesson, stored, writers, 60 * config.minutes))
        except EngineError as error:
            raise StartupError(f"{error} What was learnt until then is saved.") from None
        finally:
            runner.run(service.engine.close())
    if lesson.refused:
        reason = next(iter(lesson.refused.values()))
        print(f"Prompts that were left out: {len(lesson.refused):,}. The first: {reason}", file=sys.stderr)
    print(f"Learnt from {stored.tokens - before:,} tokens, {stored.tokens:,} in all. Saved in {stored.path}")
    print(_gain(service, lesson, stored))
    if stopped_by:
        sys.exit(128 + stopped_by)


async def _run(lesson: Lesson, stored: StoredTable, writers: int, seconds: float) -> int | None:
    """Returns the signal that ended it early, if one did."""
    signals: list[int] = []
    for number in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(number, signals.append, number)
    tasks = [asyncio.create_task(lesson.write()) for _ in range(writers)]
    started = saved = time.monotonic()
    interval = 1 if sys.stderr.isatty() else 10  # a log keeps every drawing
    form = "Learning: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    try:
        with tqdm(total=seconds, mininterval=interval, smoothing=0, bar_format=form) as bar:
            while not signals and (left := started + seconds - time.monotonic()) > 0:
                done, _ = await asyncio.wait(tasks, timeout=min(left, 0.5), return_when="FIRST_EXCEPTION")
                for task in done:
                    task.result()
                bar.set_postfix_str(f"{stored.tokens:,} tokens", refresh=False)
                bar.update(min(time.monotonic() - started, seconds) - bar.n)
                if time.monotonic() - saved > _SAVE_SECONDS:
                    stored.save()
                    saved = time.monotonic()
        return signals[0] if signals else None
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        stored.save()


def _gain(service: Service, lesson: Lesson, stored: StoredTable) -> str:
    if not lesson.held_out:
        return "No reply was held out to test the table on: that takes more time, or more prompts."
    tokenizer, engine = service.tokenizer, service.engine

    def replayed(table: LikeliestTable | None) -> float:
        replies = [
            (make_choices(request, None, tokenizer, engine.info.max_model_len)[0], tokens)
            for request, tokens in lesson.held_out
        ]
        return tokens_a_step(replies, default_drafters(engine.config, tokenizer, table), _GUESSES)

    return (
        f"On {len(lesson.held_out)} held-out replies, with up to {_GUESSES} guesses: "
        f"{replayed(stored.table):.2f} tokens a step, against {replayed(None):.2f} without the table."
    )
