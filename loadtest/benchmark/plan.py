"""Decides what each round sends and when, before anything is sent. Every server gets the same plan."""

import itertools
import json
import random
from pathlib import Path
from typing import Literal

from msgspec import Struct

from loadtest.workload import Body, WorkloadError, read_workload

_UNITS = {"clients": "{:g} at a time", "rate": "{:g} a second", "capacity": "{:.0%} of capacity"}


class Load(Struct, frozen=True):
    """Clients that each wait for a reply, or a Poisson rate: in requests a second, or as a share of capacity."""

    kind: Literal["clients", "rate", "capacity"]
    value: float
    requests: int | None = None  # a round; None: an equal share of the workload

    def __str__(self) -> str:
        return _UNITS[self.kind].format(self.value)


class Settings(Struct, frozen=True):
    rounds: int = 3
    max_tokens: int | None = None  # a cap
    temperature: float | None = None  # None: the request's own, or else 0
    seed: int = 0
    skip: int = 0  # requests at the start of each workload


class Round(Struct, frozen=True):
    requests: list[Body]
    arrivals: list[float]  # seconds from the start, at one request a second


class Case(Struct, frozen=True):
    workload: str
    load: Load
    rounds: list[Round]
    repeats: int  # requests that an earlier round has already sent

    def title(self, number: int) -> str:
        return f"{self.workload}, {self.load}, round {number + 1}/{len(self.rounds)}"


def plan(workload: str, loads: list[Load], settings: Settings) -> list[Case]:
    """Each round takes the workload's next requests, so that even a server which ignores `cache_salt` sees new text."""
    name, requests = _read_joined(workload)
    rng = random.Random(settings.seed)
    upcoming = itertools.islice(itertools.cycle(requests), settings.skip, None)
    cases, sent = [], 0
    for load in loads:
        size = _round_size(name, len(requests), load, settings.rounds * len(loads))
        rounds = []
        for _ in range(settings.rounds):
            bodies = [_settle(body, settings, rng) for body in itertools.islice(upcoming, size)]
            rounds.append(Round(bodies, _arrivals(size, rng)))
        count = size * settings.rounds
        sent += count
        cases.append(Case(name, load, rounds, repeats=min(count, max(0, sent - len(requests)))))
    return cases


def _read_joined(workload: str) -> tuple[str, list[Body]]:
    """`a.jsonl+b.jsonl` takes lines from each in turn. Duplicate requests are dropped."""
    paths = [Path(part) for part in ([workload] if Path(workload).exists() else workload.split("+"))]
    mixed = itertools.chain.from_iterable(itertools.zip_longest(*map(read_workload, paths)))
    distinct = {json.dumps(body, sort_keys=True): body for body in mixed if body}
    return "+".join(path.stem for path in paths), list(distinct.values())


def _round_size(name: str, available: int, load: Load, rounds: int) -> int:
    clients = int(load.value) if load.kind == "clients" else 1
    size = min(available, load.requests or max(clients, available // rounds))
    if clients > available:
        raise WorkloadError(
            f"{clients} clients need {clients} different requests, and {name} has {available}. "
            "Join workloads, as in a.jsonl+b.jsonl."
        )
    if clients > size:
        raise WorkloadError(f"{clients} clients need at least {clients} requests a round, and --requests is {size}.")
    return size


def _settle(body: Body, settings: Settings, rng: random.Random) -> Body:
    """Leaves nothing that decides the amount of work to a server's own defaults."""
    if body.get("n", 1) != 1:
        raise WorkloadError(f"A request has n = {body['n']}, and the benchmark times one choice at a time.")
    body = {"temperature": 0, "seed": rng.getrandbits(31)} | body
    if settings.temperature is not None:
        body["temperature"] = settings.temperature
    limits = [body.pop("max_completion_tokens", None), body.get("max_tokens"), settings.max_tokens]
    if any(limits):
        body["max_tokens"] = min(filter(None, limits))
    return body


def _arrivals(count: int, rng: random.Random) -> list[float]:
    """Poisson arrivals of `count` requests within `count` seconds, so that even a short round has the stated rate."""
    times = sorted(rng.uniform(0, count) for _ in range(count))
    return [time - times[0] for time in times]
