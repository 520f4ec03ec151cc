import asyncio
import os
import sys
from pathlib import Path

import pytest

from asyncspec.guides.compiler.cache import GuideCompiler
from asyncspec.guides.compiler.sandbox import Limits
from asyncspec.types.constraint import Constraint
from asyncspec.types.errors import RequestError, UnavailableError
from tests.models import byte_level_tokenizer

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
    async with asyncio.timeout(30):
        for _ in iter(lambda: len(children_of(compiler)), count):
            await asyncio.sleep(0.01)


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
    async with asyncio.timeout(30):
        for _ in iter(lambda: os.getpriority(os.PRIO_PROCESS, child), min(os.nice(0) + 10, 19)):
            await asyncio.sleep(0.01)
    assert not compiling.done()
    compiling.cancel()
    await wait_for_children(compiler, 0)


async def test_compiling_goes_on_after_its_process_is_killed(make_compiler):
    compiler = make_compiler()
    compiler._sandbox._fork_server.kill()
    compiler._sandbox._fork_server.wait()
    assert (await compiler.compile(Constraint(regex="a"))).report.backend == "llguidance"
