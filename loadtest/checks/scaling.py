"""Sends a usual prompt, schema and output size, then ten times each, and compares the growth with the work's."""

import secrets
from collections.abc import Callable
from typing import Any

from asyncspec.models.files import open_checkpoint
from loadtest.checks.monitor import Finding, ServerMonitor
from loadtest.client import served_model
from loadtest.table import number
from loadtest.workload import Body, ask

_FACTOR = 10
_SLACK = 1.5  # for noise; growth with the square of the size would exceed it several times over
_MEMORY_NOISE = 4.0  # MB that an allocator may take or keep for any request


def _prompt(tokens: int) -> Body:
    return ask(" the" * tokens, max_tokens=1)


def _schema(properties: int) -> Body:
    """Optional properties, since each may be followed by any later one. New names, so that nothing is cached."""
    value = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 40}, "age": {"type": "integer"}}}
    schema = {"type": "object", "properties": {secrets.token_hex(4): value for _ in range(properties)}}
    return ask("Hi", max_tokens=2, guided_json=schema, cache_salt="")


def _output(tokens: int) -> Body:
    return ask("Tell a long story.", max_tokens=tokens, ignore_eos=True, temperature=1, seed=0)


async def scaling(
    monitor: ServerMonitor, prompt_tokens: int, properties: int, output_tokens: int, repeats: int
) -> list[Finding]:
    config = open_checkpoint(await served_model(monitor.session, monitor.server)).config
    await monitor.chat(_schema(1))
    cases = [
        ("Prompt", "tokens", _prompt, prompt_tokens, _work_growth(config, prompt_tokens)),
        ("Schema", "properties", _schema, properties, _FACTOR),
        ("Output", "tokens", _output, output_tokens, _work_growth(config, output_tokens)),
    ]
    findings = []
    for name, unit, request, size, work in cases:
        seconds, memory = await _measure(monitor, request, size, repeats)
        more_seconds, more_memory = await _measure(monitor, request, _FACTOR * size, repeats)
        title, growth = f"{name}, {size:,} to {_FACTOR * size:,} {unit}", more_seconds / seconds
        times = f"{number(seconds)} to {number(more_seconds)} s: {growth:.1f}x, for {work:.1f}x the work"
        memory_limit = _SLACK * _FACTOR * max(memory, _MEMORY_NOISE)
        findings += [
            Finding(f"{title}: time", times, growth <= _SLACK * work),
            Finding(f"{title}: memory", f"+{memory:.0f} to +{more_memory:.0f} MB", more_memory <= memory_limit),
        ]
    return findings


async def _measure(
    monitor: ServerMonitor, request: Callable[[int], Body], size: int, repeats: int
) -> tuple[float, float]:
    """The shortest time, and the largest rise in resident memory."""
    seconds, memory = [], []
    for _ in range(repeats):
        async with monitor.watch(0.25) as readings:
            seconds.append((await monitor.chat({"cache_salt": secrets.token_hex()} | request(size))).latency)
        memory.append(max(reading.memory for reading in readings) - readings[0].memory)
    return min(seconds), max(memory)


def _work_growth(config: dict[str, Any], tokens: int) -> float:
    """Counts a layer's multiply-adds: a token uses every weight once, and attends to half the tokens on average."""
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    head_size = config.get("head_dim") or hidden // heads
    kv_heads = config.get("num_key_value_heads") or heads
    weights: int = hidden * (2 * (heads + kv_heads) * head_size + 3 * config["intermediate_size"])
    attention: int = heads * head_size * tokens
    return _FACTOR * (weights + _FACTOR * attention) / (weights + attention)
