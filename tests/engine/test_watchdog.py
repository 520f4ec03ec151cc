"""A step that never returns. tests/runners/torch/test_sharding.py has a rank that hangs."""

import asyncio
import subprocess
import sys
import threading
import time

import httpx2
import pytest

from asyncspec.engine.driver import Engine
from asyncspec.engine.watchdog import Watchdog
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import UnavailableError
from asyncspec.types.request import Request, SamplingParams
from tests.server import PATIENCE

REQUEST = Request([5, 6, 7], SamplingParams(max_tokens=30, ignore_eos=True, speculation="off"))
HUNG_SERVER = """
import os, signal, threading
from asyncspec.engine import core, driver
from gateway.commands.cli import main

def hang(*_):
    os.kill(os.getpid(), signal.SIGTERM)
    threading.Event().wait()

core.Core.step, driver._ABORT_SECONDS = hang, 0.05
main()
"""


async def test_a_step_that_never_returns_fails_the_requests_and_the_health_check(tiny_model):
    engine = Engine(EngineConfig(model=tiny_model, threads=1, max_num_seqs=1, hung_step_seconds=0.5))
    released, step = threading.Event(), engine._core.step
    engine._core.step = lambda _: released.wait(PATIENCE) and step()
    try:
        for reply in asyncio.as_completed([first_event(engine), first_event(engine)], timeout=PATIENCE):
            with pytest.raises(UnavailableError, match=r"a step has hung for 0\.5 s"):
                await reply
        assert not engine.healthy
        with pytest.raises(UnavailableError, match="hung"):
            await engine.submit(REQUEST)
    finally:
        released.set()
        await engine.close()


async def first_event(engine):
    return await anext(await engine.submit(REQUEST))


async def test_slow_steps_are_no_hang_however_long_they_take_together(tiny_model):
    engine = Engine(EngineConfig(model=tiny_model, threads=1, hung_step_seconds=600))
    loop, step, watchdog = asyncio.get_running_loop(), engine._core.step, engine._watchdog

    async def pass_half_the_limit():
        for _ in range(10):
            watchdog._timer.cancel()
            watchdog._tick()

    engine._core.step = lambda _: asyncio.run_coroutine_threadsafe(pass_half_the_limit(), loop).result() or step()
    try:
        assert len([event async for event in await engine.submit(REQUEST)]) == 30
        assert engine.healthy
    finally:
        await engine.close()


async def test_a_pause_of_the_whole_process_is_no_hang():
    hangs = []
    with Watchdog(0.02, hangs.append):
        time.sleep(0.1)  # noqa: ASYNC251
        for _ in range(3):
            await asyncio.sleep(0)
    assert not hangs


def test_a_server_that_is_told_to_stop_during_a_hung_step_exits(tiny_model):
    flags = "--port", "0", "--threads", "1", "--hung-step-seconds", "1", "--drain-seconds", "0"
    command = [sys.executable, "-c", HUNG_SERVER, "serve", tiny_model, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(line.split()[1] for line in server.stdout if line.startswith("API"))
            reply = httpx2.post(f"{url}/completions", json={"prompt": "Hi"}, timeout=PATIENCE, trust_env=False)
            assert reply.status_code == 503
            assert server.wait(PATIENCE) == 0
        finally:
            server.kill()
