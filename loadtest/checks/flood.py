"""Holds many connections open against a full queue. Each one that is refused asks again a second later."""

import asyncio
import json
import re
import time
from collections import defaultdict
from contextlib import closing

import numpy as np

from loadtest.checks.monitor import Finding, ServerMonitor, allow_open_files
from loadtest.workload import ask

_PROMPTLY = 100  # milliseconds, at the 99th percentile
_HEALTH_INTERVAL = 0.02  # seconds
_LONG_REQUEST = ask("Tell a long story.", max_tokens=512, ignore_eos=True, stream=True)
_SHORT_REQUEST = ask("Name three colours.", max_tokens=16, temperature=0)


async def flood(monitor: ServerMonitor, connections: int, seconds: float) -> list[Finding]:
    allow_open_files(connections + 100)
    before = await monitor.chat(_SHORT_REQUEST)
    answers: dict[int, list[float]] = defaultdict(list)  # seconds until each response's head, by its status
    async with monitor.watch(0.5) as readings, asyncio.TaskGroup() as group:
        clients = [group.create_task(_keep_asking(monitor, n / connections, answers)) for n in range(connections)]
        health = await _time_health(monitor, seconds)
        for client in clients:
            client.cancel()

    idle, after = await monitor.await_idle(), await monitor.chat(_SHORT_REQUEST)
    files, waiting = max(r.open_files for r in readings), max(r.waiting for r in readings)
    statuses = ", ".join(f"{len(times):,} of {status}" for status, times in sorted(answers.items()))
    return [
        Finding(
            f"{connections:,} connections are open", f"{files:,} open files; {waiting} waiting", files >= connections
        ),
        Finding("Requests are served or get 429", statuses, set(answers) == {200, 429}),
        _prompt("429 comes at once", answers[429]),
        _prompt("/health answers", health),
        idle,
        Finding(
            "It answers as before",
            f"in {after.latency:.2f} s; before, {before.latency:.2f} s",
            after.text == before.text,
        ),
    ]


async def _keep_asking(monitor: ServerMonitor, delay: float, answers: dict[int, list[float]]) -> None:
    """On a bare socket: an HTTP client would share connections, and cost more than the refusals it is timing."""
    body = json.dumps(_LONG_REQUEST).encode()
    request = monitor.head("/v1/chat/completions", len(body)) + body
    await asyncio.sleep(delay)
    reader, writer = await monitor.connect()
    with closing(writer):
        while True:
            started = time.perf_counter()
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            answers[int(head.split()[1])].append(time.perf_counter() - started)
            if length := re.search(rb"content-length: (\d+)", head, re.IGNORECASE):
                await reader.readexactly(int(length[1]))
            else:
                while size := int(await reader.readuntil(b"\r\n"), 16):
                    await reader.readexactly(size + 2)
                await reader.readline()
            await asyncio.sleep(1)


async def _time_health(monitor: ServerMonitor, seconds: float) -> list[float]:
    """Each request starts on time, on a new connection, so that a stall counts for as long as it lasts."""

    async def time_one(delay: float) -> float:
        due = time.perf_counter() + delay
        await asyncio.sleep(delay)
        await monitor.get("/health")
        return time.perf_counter() - due

    return await asyncio.gather(*(time_one(n * _HEALTH_INTERVAL) for n in range(round(seconds / _HEALTH_INTERVAL))))


def _prompt(claim: str, seconds: list[float]) -> Finding:
    claim = f"{claim}: p99 within {_PROMPTLY} ms"
    if not seconds:
        return Finding(claim, "none came", False)
    median, p99, worst = 1000 * np.percentile(seconds, [50, 99, 100])
    return Finding(claim, f"median {median:.1f} ms, p99 {p99:.1f} ms, worst {worst:.1f} ms", bool(p99 <= _PROMPTLY))
