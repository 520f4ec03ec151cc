"""One run of a job: check the files, load the model, answer what is left."""

import asyncio
import gc
import os
import signal
import sqlite3
import sys
from contextlib import closing

import uvloop
from msgspec import Struct
from msgspec.structs import replace

from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import StartupError
from gateway.commands.batch.backlog import Backlog
from gateway.commands.batch.flags import BatchConfig
from gateway.commands.batch.lines import read_lines
from gateway.commands.batch.output import Output
from gateway.commands.batch.progress import Progress, counts
from gateway.settings import GatewayConfig

_FOREVER = 10**7  # seconds


class _Start(Struct, frozen=True):
    """What is known before the model loads."""

    total: int
    done: int
    errors: int  # among those that are done
    foreign_model: str | None


def run_batch(batch: BatchConfig, engine: EngineConfig, gateway: GatewayConfig) -> None:
    """Returns once every line has its output line. Raises StartupError."""
    # The job is the only client, and limits itself.
    engine = replace(engine, max_waiting_requests=None)
    gateway = replace(gateway, api_key=None, stall_seconds=_FOREVER, max_request_seconds=None)
    try:
        with closing(Backlog()) as backlog:
            for line in read_lines(batch.input_file, engine.model, gateway.max_body_bytes):
                backlog.add(line)
            if (total := len(backlog)) and not backlog.has_custom_ids():
                line = next(iter(backlog))
                raise StartupError(f"{batch.input_file} holds no request. Line {line.number}: {line.fault}")
            foreign_model = backlog.foreign_model([engine.model, *filter(None, gateway.served_model_names)])
            with closing(Output(batch.output_file)) as output:
                errors = output.resume(backlog)
                if not len(backlog):
                    _say(f"Nothing to do: {batch.output_file} is complete. {counts(total, errors)}")
                    return
                start = _Start(total, total - len(backlog), errors, foreign_model)
                _answer(batch, engine, gateway, backlog, output, start)
    except sqlite3.OperationalError as error:
        raise StartupError(f"The job's scratch file has failed ({error}); set TMPDIR to a folder with room.") from None


def _answer(
    batch: BatchConfig, engine: EngineConfig, gateway: GatewayConfig, backlog: Backlog, output: Output, start: _Start
) -> None:
    from gateway.commands.batch.answering import Answering  # these two are slow to import
    from gateway.commands.loading import loaded

    if start.foreign_model:
        _say(f"The lines that name the model {start.foreign_model[:200]!r} are answered by {engine.model}.")
    if start.done:
        _say(f"Resuming after {start.done:,} of {start.total:,} lines.")
    with (
        asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner,
        loaded(engine, gateway, f"batch-{os.getpid()}", runner) as (service, _),
    ):
        gc.freeze()  # as in a server
        at_once = batch.max_inflight or 2 * service.engine.info.max_sequences * (gateway.replicas or 1)
        progress = Progress(start.total, start.done, start.errors)

        async def run() -> None:
            task = asyncio.create_task(Answering(service, backlog, progress, start.foreign_model).run(output, at_once))
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
            try:
                await task
            finally:
                progress.close()
                await service.engine.close()

        advice = " The same command goes on from here." if output.resumable else ""
        try:
            runner.run(run())
        except StartupError as error:
            raise StartupError(f"{error}{advice}") from None
        except (KeyboardInterrupt, asyncio.CancelledError) as stop:
            _say(f"Stopped.{advice}")
            sys.exit(128 + (signal.SIGINT if isinstance(stop, KeyboardInterrupt) else signal.SIGTERM))
        output.sync()
        _say(progress.summary())
    if progress.left:
        raise StartupError(f"Lines without an answer: {progress.left:,}. The same command tries them again.")


def _say(text: str) -> None:
    print(text, file=sys.stderr)
