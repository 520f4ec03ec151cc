"""Runs one greedy client after another, each beside a running stream and a series of three-token requests."""

import asyncio
import secrets
import time
from contextlib import suppress

from loadtest.checks.greedy import GREEDY, GreedyClient
from loadtest.checks.monitor import Finding, ServerMonitor, allow_open_files
from loadtest.client import STREAMING
from loadtest.workload import ask

_ANSWER_SECONDS = 3
_GIVE_UP_SECONDS = 30
_PAUSE_SECONDS = 1
_GROWTH = 400  # MB
_PROBE_INTERVAL = 0.5  # seconds
_STREAM = ask("Tell a long story.", max_tokens=512, ignore_eos=True) | STREAMING


async def neighbours(monitor: ServerMonitor, seconds: float, only: str) -> list[Finding]:
    allow_open_files(1000)
    await monitor.chat(ask("Hi", max_tokens=3, guided_regex="[a-z]+"))
    findings = []
    for client in GREEDY.values() if only == "all" else [GREEDY[only]]:
        findings += await _beside(monitor, client, seconds)
        idle = await monitor.await_idle()
    return [*findings, idle]


async def _beside(monitor: ServerMonitor, client: GreedyClient, seconds: float) -> list[Finding]:
    """It lasts until the greedy client has had its answer, or for `seconds`."""
    statuses: set[int] = set()
    answers: list[float] = []
    pauses = [0.0]
    streaming = asyncio.Event()

    async with monitor.watch(0.1) as readings, asyncio.TaskGroup() as group:
        stream = group.create_task(_keep_streaming(monitor, streaming, pauses))
        await streaming.wait()
        greedy = group.create_task(client.run(monitor, statuses))
        end = time.monotonic() + seconds
        while not answers or (time.monotonic() < end and not greedy.done()):
            await asyncio.wait([greedy], timeout=_PROBE_INTERVAL)
            answers.append(await _probe(monitor, client.guided_probe))
        stream.cancel()
        greedy.cancel()

    growth = max(reading.memory for reading in readings) - readings[0].memory
    got = ", ".join(map(str, sorted(statuses))) or "no answer yet"
    return [
        Finding(f"{client.title}: it gets an expected status", got, statuses <= client.statuses),
        Finding(f"  three tokens within {_ANSWER_SECONDS} s", f"{max(answers):.2f} s", max(answers) <= _ANSWER_SECONDS),
        Finding(f"  no pause above {_PAUSE_SECONDS} s", f"{max(pauses):.2f} s", max(pauses) <= _PAUSE_SECONDS),
        Finding(f"  growth under {_GROWTH} MB", f"{growth:.0f} MB", growth < _GROWTH),
    ]


async def _probe(monitor: ServerMonitor, guided: bool) -> float:
    """Neither its prompt nor its regex is in a cache."""
    body = ask("Name a colour.", max_tokens=3, cache_salt=secrets.token_hex())
    if guided:
        body["guided_regex"] = f"[a-z]+|{secrets.token_hex(4)}"
    started = time.perf_counter()
    with suppress(TimeoutError):
        await asyncio.wait_for(monitor.chat(body), _GIVE_UP_SECONDS)
    return time.perf_counter() - started


async def _keep_streaming(monitor: ServerMonitor, streaming: asyncio.Event, pauses: list[float]) -> None:
    """Notes the times between a reply's chunks, and the pause that is going on when it is cancelled."""
    while True:
        last = None
        route = monitor.server.route("/v1/chat/completions")
        async with monitor.session.post(route, json=_STREAM, raise_for_status=True) as response:
            try:
                async for line in response.content:
                    if b'"content"' in line and b'"role"' not in line:
                        now = time.perf_counter()
                        pauses.append(now - (last or now))
                        last = now
                        streaming.set()
            finally:
                pauses.append(time.perf_counter() - last if last else 0.0)
