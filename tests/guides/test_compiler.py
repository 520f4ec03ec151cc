import asyncio
import os
import signal
import sys
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import pytest
from msgspec.structs import replace

from asyncspec.guides.compiler.cache import GuideCompiler
from asyncspec.guides.compiler.sandbox import Limits
from asyncspec.guides.compiler.turns import NewestFirst
from asyncspec.types.constraint import Constraint
from asyncspec.types.errors import OverloadedError, RequestError, UnavailableError
from tests.models import byte_level_tokenizer
from tests.server import until

EXPONENTIAL = Constraint(regex="[ab]*a[ab]{40}", backend="outlines")  # its automaton has 2**41 states
GENEROUS = {"cpu_seconds": 600, "wall_seconds": 600, "memory_bytes": 2 << 30}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


@pytest.fixture
def make_compiler(make_tokenizer):
    compilers = []

    def make(backend="auto", **limits):
        compilers.append(GuideCompiler(make_tokenizer(byte_level_tokenizer()), backend, Limits(**limits)))
        return compilers[-1]

    yield make
    for compiler in compilers:
        compiler.close()


def children_of(compiler):
    pid = compiler._sandbox._fork_server.pid
    return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


async def wait_for_children(compiler, count):
    await until(lambda: len(children_of(compiler)) == count)


def start_costly(compiler, count):
    constraints = [replace(EXPONENTIAL, regex=f"{EXPONENTIAL.regex}{index}") for index in range(count)]
    return [asyncio.create_task(compiler.compile(constraint)) for constraint in constraints]


async def cancel(tasks):
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


def set_limits(compiler, **limits):
    """For the attempts that begin from now on."""
    compiler._sandbox._limits = replace(compiler._sandbox._limits, **limits)


async def test_identical_constraints_share_one_guide_while_it_is_cached(make_compiler):
    compiler = make_compiler("outlines", cached_guides=2)
    first, second = await asyncio.gather(*(compiler.compile(Constraint(regex="a")) for _ in range(2)))
    assert first.report.backend == "outlines"
    assert first is second is await compiler.compile(Constraint(regex="a"))
    for regex in "bc":
        await compiler.compile(Constraint(regex=regex))
    assert first is not await compiler.compile(Constraint(regex="a"))


async def test_changing_a_schema_afterwards_does_not_change_its_guide(writer):
    schema = {"enum": [1]}
    compiled = await writer.compile(json=schema)
    schema["enum"][0] = 2
    assert float(writer.write(compiled).text) == 1


async def test_a_constraint_too_large_or_deep_is_refused(writer):
    with pytest.raises(RequestError, match="the limit is 1048576"):
        await writer.compile(regex="a" * 2**20)
    for depth in 200, 5000:
        schema = {}
        for _ in range(depth):
            schema = {"type": "array", "items": schema}
        with pytest.raises(RequestError, match="deep"):
            await writer.compile(json=schema)


@on_linux
@pytest.mark.parametrize(
    ("limit", "error", "cause"),
    [
        ({"cpu_seconds": 0.2}, RequestError, "too complex"),
        ({"memory_bytes": 8 << 20}, RequestError, "too complex"),
        ({"wall_seconds": 1}, UnavailableError, "too busy to compile the constraint within 1 s"),
    ],
    ids=["cpu", "memory", "wall"],
)
async def test_the_work_stops_at_each_limit(make_compiler, limit, error, cause):
    compiler = make_compiler(**GENEROUS | limit)
    with pytest.raises(error, match=cause):
        await asyncio.wait_for(compiler.compile(EXPONENTIAL), 60)
    await wait_for_children(compiler, 0)


@on_linux
async def test_a_slow_compile_holds_up_no_other_and_stops_with_its_last_request(make_compiler):
    compiler = make_compiler(**GENEROUS)
    first, second = (asyncio.create_task(compiler.compile(EXPONENTIAL)) for _ in range(2))
    await wait_for_children(compiler, 1)
    first.cancel()
    await compiler.compile(Constraint(choice=["quick"]))
    assert not second.done()
    second.cancel()
    await wait_for_children(compiler, 0)


@on_linux
async def test_a_slow_compile_gives_way_to_running_replies(make_compiler):
    compiler = make_compiler(**GENEROUS)
    compiling = asyncio.create_task(compiler.compile(EXPONENTIAL))
    await wait_for_children(compiler, 1)
    (child,) = children_of(compiler)
    await until(lambda: os.getpriority(os.PRIO_PROCESS, child) == min(os.nice(0) + 10, 19))
    assert not compiling.done()
    compiling.cancel()
    await wait_for_children(compiler, 0)


async def test_compiling_goes_on_after_its_process_is_killed(make_compiler):
    compiler = make_compiler()
    compiler._sandbox._fork_server.kill()
    compiler._sandbox._fork_server.wait()
    assert (await compiler.compile(Constraint(regex="a"))).report.backend == "llguidance"


async def test_a_cheap_constraint_passes_a_backlog_of_costly_ones(make_compiler):
    compiler = make_compiler(**GENEROUS, concurrent_compiles=1, concurrent_trials=1)
    costly, trials = start_costly(compiler, 200), compiler._sandbox._trials
    await until(lambda: len(trials._waiters) > 190)
    assert await asyncio.wait_for(compiler.compile(Constraint(regex="a")), 30)
    assert len(trials._waiters) > 150
    assert not any(task.done() for task in costly)
    await cancel(costly)


async def test_a_cheap_regex_passes_its_trial_under_outlines_with_a_real_vocabulary(smollm_tokenizer):
    limits = Limits(**GENEROUS, concurrent_compiles=0)  # so every constraint is on trial
    with closing(GuideCompiler(smollm_tokenizer, "outlines", limits)) as compiler:
        compiled = await asyncio.wait_for(compiler.compile(Constraint(regex="[0-9]{3}-[0-9]{4}")), 30)
    assert compiled.report.backend == "outlines"


@pytest.mark.parametrize("trials", [0, 1], ids=["for a trial", "after its trial"])
async def test_a_long_wait_for_a_turn_is_blamed_on_the_load(make_compiler, trials):
    compiler = make_compiler(**GENEROUS, concurrent_compiles=1, concurrent_trials=trials)
    holding = start_costly(compiler, 1)
    await until(compiler._sandbox._slots.locked)
    waiting = asyncio.create_task(compiler.compile(EXPONENTIAL))
    if trials:
        await until(lambda: not compiler._sandbox._trials._free)
    set_limits(compiler, wall_seconds=0.05)
    with pytest.raises(OverloadedError, match="for its turn"):
        await asyncio.wait_for(waiting, 30)
    await cancel(holding)


@pytest.mark.parametrize("moment", ["while it waits", "just before its turn", "just after its turn"])
async def test_turns_go_to_the_newest_and_a_cancelled_waiter_loses_no_slot(moment):
    turns, served = NewestFirst(1), []

    async def take(name):
        async with turns:
            served.append(name)

    async with turns:
        tasks = [asyncio.create_task(take(name)) for name in "abc"]
        await asyncio.sleep(0)
        if moment == "while it waits":
            await cancel(tasks[-1:])
        elif moment == "just before its turn":
            tasks[-1].cancel()
    tasks[-1].cancel()
    await asyncio.wait(tasks, timeout=30)
    assert served == ["b", "a"]
    assert (turns._free, turns._waiters) == (1, [])


@pytest.mark.parametrize("patient", [True, False], ids=["hundreds wait", "nobody waits"])
async def test_a_fork_server_that_hangs_is_replaced(make_compiler, patient):
    compiler = make_compiler(**GENEROUS, fork_seconds=0.5)
    sandbox, hung = compiler._sandbox, compiler._sandbox._fork_server
    hung.send_signal(signal.SIGSTOP)
    start = sandbox._start_fork_server
    sandbox._start_fork_server = lambda: (set_limits(compiler, fork_seconds=600), start())  # however slowly it starts
    regexes = [f"a{index}" for index in range(300 if patient else 1)]
    tasks = [asyncio.create_task(compiler.compile(Constraint(regex=regex))) for regex in regexes]
    if patient:
        assert all(await asyncio.wait_for(asyncio.gather(*tasks), 120))
    else:
        await until(lambda: sandbox._slots._value < Limits().concurrent_compiles or hung.returncode)
        await cancel(tasks)
    await until(lambda: hung.returncode == -signal.SIGKILL)
    assert await compiler.compile(Constraint(regex="b"))


@on_linux
async def test_a_child_that_hangs_is_killed(make_compiler):
    compiler = make_compiler(**GENEROUS)
    (compiling,) = start_costly(compiler, 1)
    await wait_for_children(compiler, 1)
    (child,) = children_of(compiler)
    await until(lambda: os.getpriority(os.PRIO_PROCESS, child) == min(os.nice(0) + 10, 19))  # it has sent its id
    os.kill(child, signal.SIGSTOP)
    loop = asyncio.get_running_loop()
    with patch.object(loop, "time", lambda now=loop.time: now() + GENEROUS["wall_seconds"]):
        await until(compiling.done)
    assert isinstance(compiling.exception(), UnavailableError)
    await wait_for_children(compiler, 0)
