"""Real engines behind real sockets, nearly all in this process. test_ray.py has them under Ray."""

import asyncio
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import closing

import msgspec
import psutil
import pytest
from msgspec.structs import replace

from asyncspec.engine.driver import Engine
from asyncspec.types.config import EngineConfig
from asyncspec.types.constraint import Constraint
from asyncspec.types.errors import EngineError, OverloadedError, RequestError
from asyncspec.types.request import Request, SamplingParams
from gateway.replicas import fleet as fleet_module
from gateway.replicas import relay, wire
from gateway.replicas import replica as replica_module
from gateway.replicas.fleet import Fleet
from gateway.replicas.link import UnreachableError
from gateway.replicas.replica import Replica
from tests.gateway.replicas.answers import answer, read
from tests.server import PATIENCE, until

PATTERN = "([a-z][0-9],){200}"
GUIDED = Request([5, 6, 7], SamplingParams(n=2, max_tokens=900, structured_outputs=Constraint(regex=PATTERN)))
LONG = Request([5, 6, 7], SamplingParams(max_tokens=1000, ignore_eos=True, speculation="off"))
FREEZING_REPLICA = """
import asyncio, os, signal, sys, msgspec
from asyncspec.engine.driver import Engine
from asyncspec.types.config import EngineConfig
from gateway.replicas.replica import Replica

async def main():
    replica = Replica(Engine(EngineConfig(model=sys.argv[1], threads=1, kv_cache_tokens=8192)))
    core, step = replica.engine._core, replica.engine._core.step
    core.step = lambda go_on: core.totals.steps == 20 and os.kill(os.getpid(), signal.SIGSTOP) or step(go_on)
    print(msgspec.json.encode(await replica.listen("127.0.0.1")).decode(), flush=True)
    await asyncio.to_thread(sys.stdin.read)

asyncio.run(main())
"""


class Cluster:
    def __init__(self, config, elsewhere):
        self.config = config
        self.elsewhere = elsewhere  # the addresses of replicas in other processes
        self.fleet = Fleet(config)
        self.replicas = {}

    async def add(self):
        replica = Replica(Engine(self.config))
        self.replicas[await replica.listen("127.0.0.1")] = replica
        return replica

    async def find(self):
        return [*self.replicas, *self.elsewhere]

    def busy(self):
        (link,) = [link for link in self.fleet.live() if link.load]
        return self.replicas[link.address]


@pytest.fixture
async def start(tiny_model, monkeypatch):
    monkeypatch.setattr(fleet_module, "_SEARCH_SECONDS", 0.02)
    clusters = []

    async def start(replicas, elsewhere=(), **settings):
        cluster = Cluster(EngineConfig(**{"model": tiny_model} | settings, threads=1, kv_cache_tokens=8192), elsewhere)
        clusters.append(cluster)
        for _ in range(replicas):
            await cluster.add()
        await cluster.fleet.start(cluster.find)
        await until(lambda: len(cluster.fleet.live()) == replicas + len(elsewhere))
        return cluster

    yield start
    for cluster in clusters:
        await cluster.fleet.close()
        for replica in cluster.replicas.values():
            await replica.close()


@pytest.fixture
def replica_process(tiny_model):
    command, pipe = [sys.executable, "-c", FREEZING_REPLICA, tiny_model], subprocess.PIPE
    with psutil.Popen(command, stdin=pipe, stdout=pipe) as process:
        try:
            yield process, msgspec.json.decode(process.stdout.readline(), type=wire.Address)
        finally:
            process.kill()


def idle(replica):
    stats = replica.engine.stats()
    return stats.running == stats.waiting == stats.pages_used == 0


async def test_an_unseeded_reply_outlives_every_replica_and_the_counters_never_fall(start):
    cluster = await start(2)
    fleet = cluster.fleet
    with closing(await fleet.submit(GUIDED)) as stream:
        events = []
        for left in 1, 0:
            events += [await anext(stream) for _ in range(20)]
            await until(lambda: any(link.load for link in fleet.live()))
            counted = fleet.stats().generation_tokens
            await cluster.busy().close()
            await until(lambda left=left: len(fleet.live()) == left)
            assert fleet.healthy == bool(left)
            assert fleet.stats().generation_tokens >= counted
        with pytest.raises(EngineError, match="No replica is up"):
            await fleet.submit(GUIDED)
        last = await cluster.add()
        events += [event async for event in stream]

    assert last.engine.stats().generation_tokens > 0
    alone = await read(last.engine, replace(GUIDED, params=replace(GUIDED.params, seed=stream.seed)))
    assert answer(events) == answer(alone)
    assert all(re.fullmatch(PATTERN, choice["text"]) for choice in answer(events).values())


async def test_a_hybrids_reply_keeps_its_bits_when_it_moves(start, variants):
    cluster = await start(2, model=variants("qwen3_5"))
    request = replace(GUIDED, params=replace(GUIDED.params, seed=1, logprobs=2))
    with closing(await cluster.fleet.submit(request)) as stream:
        events = [await anext(stream) for _ in range(40)]
        await until(lambda: any(link.load for link in cluster.fleet.live()))
        lost = cluster.busy()
        await lost.close()
        events += [event async for event in stream]

    [other] = [replica.engine for replica in cluster.replicas.values() if replica is not lost]
    assert other.stats().generation_tokens > 0
    assert answer(events) == answer(await read(other, request))


async def test_a_request_that_kills_replicas_is_given_up(start, monkeypatch):
    monkeypatch.setattr(relay, "MAX_LOSSES", 2)
    cluster = await start(3)
    for replica in cluster.replicas.values():
        monkeypatch.setattr(replica.engine._core, "step", lambda: 1 / 0)
    with pytest.raises(EngineError, match="2 replicas died"):
        await read(cluster.fleet, LONG)
    assert sum(replica.engine.healthy for replica in cluster.replicas.values()) == 1


async def pass_time(monkeypatch, link):
    """The loop's clock jumps by a third of the silence that is allowed, and then the replica reports."""
    loop, report = asyncio.get_running_loop(), link.report
    monkeypatch.setattr(loop, "time", lambda before=loop.time: before() + wire.SILENCE / 3)
    await until(lambda: link.report is not report)


async def test_a_replica_that_is_frozen_loses_its_requests_to_another(start, replica_process, monkeypatch):
    process, address = replica_process
    cluster = await start(0, elsewhere=[address])
    fleet, request = cluster.fleet, replace(LONG, params=replace(LONG.params, seed=1))
    (frozen,) = fleet.live()
    with closing(await fleet.submit(request)) as stream:
        events = [await anext(stream)]
        await until(lambda: process.status() == psutil.STATUS_STOPPED)
        unaccepted = asyncio.create_task(read(fleet, request))
        await until(lambda: frozen.load == 2)
        other = await cluster.add()
        await until(lambda: len(fleet.live()) == 2)
        for _ in range(20):
            if frozen.up:
                await pass_time(monkeypatch, next(link for link in fleet.live() if link is not frozen))
        assert not frozen.up and fleet.healthy
        events += [event async for event in stream]
    assert answer(events) == answer(await unaccepted) == answer(await read(other.engine, request))

    with pytest.raises(UnreachableError):  # its kernel still accepts connections
        async with frozen.connect(b"{}", 1):
            pass
    process.resume()
    await until(lambda: frozen.up)


async def test_a_replica_that_is_only_busy_keeps_its_requests(start, monkeypatch, caplog):
    cluster = await start(1, max_num_seqs=1)
    (link,), (replica,) = cluster.fleet.live(), cluster.replicas.values()
    engine, released = replica.engine, threading.Event()
    for owner, name in (engine._core, "step"), (engine._guides, "_build_input"):
        work = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, work=work: released.wait(PATIENCE) and work(*args))
    guided = SamplingParams(structured_outputs=Constraint(regex="ab"))
    requests = [Request([5], guided), *[Request([5], SamplingParams(max_tokens=2))] * 20]
    replies = asyncio.gather(*(read(cluster.fleet, request) for request in requests))
    await until(lambda: len(engine._choices) == 20 and engine._submitting)
    for _ in range(6):
        await pass_time(monkeypatch, link)
    released.set()
    assert all(events[-1].finish for events in await replies)
    assert not [record for record in caplog.records if record.levelname != "INFO"]


async def test_priority_and_group_reach_the_replica(start, monkeypatch):
    cluster = await start(1, scheduling_policy="priority")
    (replica,) = cluster.replicas.values()
    monkeypatch.setattr(replica.engine._core.speculator, "read", lambda _: time.sleep(0.02))  # so that they overlap
    requests = [replace(LONG, priority=-3, group="a")] * 8 + [replace(LONG, priority=2, group="b")]
    streams = await asyncio.gather(*map(cluster.fleet.submit, requests))
    groups = Counter(choice.rules.group for (choice,) in replica.engine._choices.values())
    assert sorted((group.priority, count) for group, count in groups.items()) == [(-3, 8), (2, 1)]
    for stream in streams:
        stream.close()


async def test_a_slow_reader_pauses_the_replica_and_one_that_leaves_frees_it(start):
    cluster = await start(1)
    (replica,) = cluster.replicas.values()
    for leaves in False, True:
        before = replica.engine.stats().generation_tokens
        with closing(await cluster.fleet.submit(LONG)) as stream:
            await until(lambda: stream.paused and idle(replica))
            assert replica.engine.stats().generation_tokens - before < 1000
            assert all(held.read_timeout > 1e9 for held in replica.engine._choices)  # the ingress alone drops a reader
            if not leaves:
                assert len([event async for event in stream]) == 1000
        await until(lambda: not replica.engine._choices and not cluster.fleet.live()[0].load)
    assert replica.engine.stats().generation_tokens < 2000


async def test_like_requests_meet_on_one_replica_until_it_is_the_busier(start):
    cluster = await start(2)

    async def place(request):
        with closing(await cluster.fleet.submit(request)):
            replica = cluster.busy()
        await until(lambda: not any(link.load for link in cluster.fleet.live()))
        return replica

    prefix = list(range(10, 80))
    assert len({await place(replace(LONG, prompt=[*prefix, token])) for token in range(10, 30)}) == 1
    assert len({await place(replace(GUIDED, prompt=[token])) for token in range(10, 30)}) == 1
    assert len({await place(replace(LONG, cache_salt=str(salt))) for salt in range(30)}) == 2

    streams = await asyncio.gather(*(cluster.fleet.submit(LONG) for _ in range(16)))
    assert {link.load for link in cluster.fleet.live()} <= {7, 8, 9}
    for stream in streams:
        stream.close()


async def test_refusals_arrive_as_an_engine_raises_them(start):
    cluster = await start(2, max_num_seqs=1, max_waiting_requests=1)
    with pytest.raises(RequestError, match="maximum context length") as refusal:
        await cluster.fleet.submit(replace(LONG, prompt=[5] * 2000))
    assert refusal.value.param == "prompt"

    full, other = cluster.replicas.values()
    held = [await full.engine.submit(LONG) for _ in range(2)]  # as by another ingress
    held += [await cluster.fleet.submit(LONG) for _ in range(2)]
    assert cluster.busy() is other
    with pytest.raises(OverloadedError):
        await cluster.fleet.submit(LONG)
    for stream in held:
        stream.close()


async def test_a_replica_tells_nothing_to_a_caller_without_its_secret(start):
    (address,) = (await start(1)).replicas
    reader, writer = await asyncio.open_connection(address.host, address.port)
    with closing(writer):
        writer.write(bytes(len(address.secret)) + wire.frame(b""))
        with pytest.raises(wire.GONE):
            await wire.receive(reader)


async def test_a_fleet_closes_even_as_a_report_arrives(start, monkeypatch):
    monkeypatch.setattr(replica_module, "_REPORT_SECONDS", 0)
    cluster = await start(1)
    for turns in range(6):
        fleet = Fleet(cluster.config)
        await fleet.start(cluster.find)
        for _ in range(turns):
            await asyncio.sleep(0)
        await asyncio.wait_for(fleet.close(), PATIENCE)
        assert not fleet.healthy
