"""Saturates the server with locust's polite and rude users, while replaying seeded requests beside them."""

import asyncio
import csv
import itertools
import secrets
import statistics
import sys
import tempfile
from pathlib import Path

from tqdm import tqdm

from loadtest.checks.monitor import Finding, Reading, ServerMonitor
from loadtest.reply import Reply
from loadtest.workload import SAMPLE, Body, read_workload

_LOCUSTFILE = Path(__file__).parents[1] / "locustfile.py"
_REPLAYERS = 3
_READINGS = 240
_MAX_GROWTH = 1.03  # of memory, between the second quarter of the run and the last; the first fills the caches


async def soak(
    monitor: ServerMonitor, minutes: float, users: int, pause: float, growth: float, default_cache: bool
) -> list[Finding]:
    seeded = [body | {"temperature": 1, "seed": seed} for seed, body in enumerate(read_workload(SAMPLE))]
    quiet = [(body, await monitor.chat(body | {"speculation": "off"})) for body in tqdm(seeded, "Quiet baseline")]
    same: list[bool] = []
    async with monitor.watch(60 * minutes / _READINGS) as readings, asyncio.TaskGroup() as group:
        replayers = [group.create_task(_replay(monitor, quiet[n::_REPLAYERS], same)) for n in range(_REPLAYERS)]
        findings = await _run_locust(monitor, minutes, users, pause)
        for replayer in replayers:
            replayer.cancel()

    first, last = readings[0], readings[-1]
    queued = statistics.mean(reading.waiting > 0 for reading in readings)
    preemptions, errors = last.preemptions - first.preemptions, last.server_errors - first.server_errors
    preempts = Finding("The cache is small enough to preempt", f"{preemptions:,} preemptions", preemptions > 0)
    peak = max(reading.memory for reading in readings)
    return [
        Finding(
            "Saturated", f"a queue in {queued:.0%} of readings; {last.tokens - first.tokens:,} tokens", queued > 0.5
        ),
        *([] if default_cache else [preempts]),
        *findings,
        Finding("No 5xx", str(errors), errors == 0),
        Finding("Seeded replies equal their quiet baseline", f"{sum(same)} of {len(same)}", set(same) == {True}),
        _flat_memory(readings),
        Finding(f"Growth under {growth:g} MB", f"{first.memory:.0f} to {peak:.0f} MB", peak - first.memory < growth),
        await monitor.await_idle(),
    ]


async def _replay(monitor: ServerMonitor, quiet: list[tuple[Body, Reply]], same: list[bool]) -> None:
    """Each salt is used for two passes, so that the second hits the prefix cache and the suffix table."""
    while True:
        salt = secrets.token_hex()
        for body, expected in itertools.chain(quiet, quiet):
            reply = await monitor.chat(body | {"cache_salt": salt})
            same.append(_answer(reply) == _answer(expected))
            if not same[-1]:
                print(f"Seed {body['seed']} gave {_answer(reply)}, not {_answer(expected)}.", file=sys.stderr)


def _answer(reply: Reply) -> tuple[object, ...]:
    return reply.text, reply.calls, reply.tokens, reply.finish_reason


async def _run_locust(monitor: ServerMonitor, minutes: float, users: int, pause: float) -> list[Finding]:
    """In a process of its own, since locust patches the standard library for gevent."""
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "locustfile": _LOCUSTFILE,
            "host": monitor.server.url,
            "users": users,
            "spawn-rate": users,
            "run-time": round(60 * minutes),
            "pause": pause,
            "csv": f"{folder}/soak",
        }
        arguments = [f"--{name}={value}" for name, value in options.items()]
        locust = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "locust", "--headless", "--only-summary", *arguments, cwd=_LOCUSTFILE.parents[1]
        )
        try:
            status = await locust.wait()
        finally:
            if locust.returncode is None:
                locust.terminate()
        rows = _read_statistics(Path(folder, "soak_stats.csv"))
    replies = [row for row in rows if row["Type"] in ("SSE", "WS") and row["Name"] != "connect"]
    return [
        _no_failures("No failed request and no invalid guided reply", replies),
        _no_failures("Rude users get the right answers", [row for row in rows if row["Type"] == "Rude"]),
        Finding("Locust exits with 0", str(status), status == 0),
    ]


def _read_statistics(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def _no_failures(claim: str, rows: list[dict[str, str]]) -> Finding:
    count, failures = (sum(int(row[column]) for row in rows) for column in ("Request Count", "Failure Count"))
    return Finding(claim, f"{failures} failures in {count:,}", count > 0 and failures == 0)


def _flat_memory(readings: list[Reading]) -> Finding:
    count = len(readings)
    quarters = [statistics.median(r.memory for r in readings[n * count // 4 : (n + 1) * count // 4]) for n in range(4)]
    measured = f"{', '.join(f'{memory:.0f}' for memory in quarters)} MB by quarter"
    return Finding("Memory is flat", measured, quarters[3] <= _MAX_GROWTH * quarters[1])
