"""Turns replies into figures, and figures into ratios."""

import math
import statistics
from collections.abc import Callable

import numpy as np
from msgspec import Struct

from loadtest.benchmark.plan import Case, Load
from loadtest.reply import Reply
from loadtest.validity import kind_of, violation


class Figure(Struct, frozen=True):
    label: str
    unit: str
    of: Callable[[list[Reply]], float]  # NaN where there is nothing to measure

    @property
    def is_time(self) -> bool:
        return self.unit in ("s", "ms")


def _divide(amount: float, by: float) -> float:
    return amount / by if by else math.nan


def _median(values: list[float]) -> float:
    return statistics.median(values) if values else math.nan


def _duration(replies: list[Reply]) -> float:
    return max(r.sent + r.latency for r in replies) - min(r.sent for r in replies)


def _decode_rate(replies: list[Reply]) -> float:
    return _divide(sum(r.decode_tokens for r in replies), sum(r.decode_time for r in replies))


def _prefill_rate(replies: list[Reply]) -> float:
    return _divide(sum(r.prompt_tokens - r.cached_tokens for r in replies), sum(r.ttft for r in replies))


FIGURES = {
    "decode": Figure("Decode", "tokens/s", _decode_rate),
    "prefill": Figure("Prefill", "tokens/s", _prefill_rate),
    "throughput": Figure("Throughput", "tokens/s", lambda rs: sum(r.tokens for r in rs) / _duration(rs)),
    "requests": Figure("Request rate", "1/s", lambda rs: len(rs) / _duration(rs)),
    "ttft": Figure("Time to first token", "ms", lambda rs: 1000 * _median([r.ttft for r in rs])),
    "tpot": Figure("Time per output token", "ms", lambda rs: 1000 * _median([r.tpot for r in rs if r.tpot])),
    "latency_mean": Figure("Mean latency", "s", lambda rs: statistics.mean(r.latency for r in rs)),
    "latency_median": Figure("Median latency", "s", lambda rs: _median([r.latency for r in rs])),
    "latency_p95": Figure("p95 latency", "s", lambda rs: float(np.percentile([r.latency for r in rs], 95))),
}


class Spread(Struct, frozen=True):
    median: float
    low: float
    high: float
    rounds: list[float]

    @classmethod
    def of(cls, rounds: list[float]) -> "Spread":
        known = [value for value in rounds if not math.isnan(value)]
        return cls(_median(known), min(known, default=math.nan), max(known, default=math.nan), rounds)


class Result(Struct, frozen=True):
    """One server's results in one case. The counts are totals over the rounds."""

    figures: dict[str, Spread]
    speedups: dict[str, Spread]  # over the baseline in the same round; above 1 is better, for times too
    requests: int
    tokens: int
    prompt_tokens: int
    cached_tokens: int
    guided: int
    valid: int
    cut: int  # guided replies that `max_tokens` left invalid
    same: int  # replies equal to the baseline's


class Comparison(Struct, frozen=True):
    workload: str
    load: Load
    rate: float | None  # arrivals a second
    repeats: int
    baseline: str
    results: dict[str, Result]


def compare(case: Case, rate: float | None, replies: dict[str, list[list[Reply]]], baseline: str) -> Comparison:
    """`replies` holds, for each server and round, one reply for each of the round's requests."""
    results = {name: _result(case, rounds, replies[baseline]) for name, rounds in replies.items()}
    return Comparison(case.workload, case.load, rate, case.repeats, baseline, results)


def _result(case: Case, rounds: list[list[Reply]], baseline: list[list[Reply]]) -> Result:
    figures, speedups = {}, {}
    for name, figure in FIGURES.items():
        mine, theirs = [*map(figure.of, rounds)], [*map(figure.of, baseline)]
        figures[name] = Spread.of(mine)
        speedups[name] = Spread.of([*(map(_divide, theirs, mine) if figure.is_time else map(_divide, mine, theirs))])

    bodies = [body for round_ in case.rounds for body in round_.requests]
    replies, expected = ([reply for round_ in side for reply in round_] for side in (rounds, baseline))
    guided = [(body, reply) for body, reply in zip(bodies, replies, strict=True) if kind_of(body) != "text"]
    invalid = [reply for body, reply in guided if violation(body, reply)]
    return Result(
        figures,
        speedups,
        requests=len(replies),
        tokens=sum(reply.tokens for reply in replies),
        prompt_tokens=sum(reply.prompt_tokens for reply in replies),
        cached_tokens=sum(reply.cached_tokens for reply in replies),
        guided=len(guided),
        valid=len(guided) - len(invalid),
        cut=sum(reply.finish_reason == "length" for reply in invalid),
        same=sum((a.text, a.calls) == (b.text, b.calls) for a, b in zip(replies, expected, strict=True)),
    )
