"""Plays the planned rounds, case by case, and compares the contenders."""

from collections.abc import AsyncIterator
from typing import Protocol

from loadtest.benchmark.figures import Comparison, compare
from loadtest.benchmark.plan import Case, Load
from loadtest.reply import Reply


class Contenders(Protocol):
    async def play(self, case: Case, number: int, rate: float | None) -> dict[str, list[Reply]]:
        """Each one's replies in one round, by its name. Raises ReplyError at the first request that fails."""


async def run(contenders: Contenders, baseline: str, cases: list[Case]) -> AsyncIterator[Comparison]:
    capacity: dict[str, float] = {}  # by workload: the baseline's best rate of requests, at any number of clients
    for case in cases:
        rate = _arrival_rate(case.load, capacity.get(case.workload, 0.0))
        rounds = [await contenders.play(case, number, rate) for number in range(len(case.rounds))]
        comparison = compare(case, rate, {name: [round_[name] for round_ in rounds] for name in rounds[0]}, baseline)
        if rate is None:
            reached = comparison.results[baseline].figures["requests"].median
            capacity[case.workload] = max(reached, capacity.get(case.workload, 0.0))
        yield comparison


def _arrival_rate(load: Load, capacity: float) -> float | None:
    return {"clients": None, "rate": load.value, "capacity": load.value * capacity}[load.kind]
