"""The asyncio driver: streams, cancellation, back-pressure and failure."""

import pytest

from asyncspec.engine import stream as streams
from asyncspec.engine.driver import Engine
from asyncspec.types.config import EngineConfig
from asyncspec.types.constraint import Constraint
from asyncspec.types.errors import EngineError, GuideError, OverloadedError, RequestError, StartupError
from asyncspec.types.request import Request, SamplingParams
from tests.cores import Raising, Reply
from tests.server import until


@pytest.fixture
async def engine(tiny_model):
    engine = Engine(EngineConfig(model=tiny_model, threads=1, max_num_seqs=2, max_waiting_requests=1))
    yield engine
    await engine.close()


def request(prompt=(70, 71, 72), committed=(), **params):
    params = SamplingParams(**{"seed": 1, "max_tokens": 900, "ignore_eos": True} | params)
    return Request(list(prompt), params, committed=list(committed))


async def read(stream):
    reply = Reply()
    async for event in stream:
        reply.add(event)
    return reply


async def generate(engine, **options):
    return await read(await engine.submit(request(**options)))


async def test_a_reply_can_be_replayed_from_its_seed(engine):
    stream = await engine.submit(request(seed=None, max_tokens=30))
    assert await read(stream) == await generate(engine, seed=stream.seed, max_tokens=30)


async def test_a_repeated_prompt_reports_cached_tokens(engine):
    replies = [await generate(engine, prompt=range(50, 100), max_tokens=1) for _ in range(2)]
    assert [reply.finish.cached_tokens for reply in replies] == [0, 48]
    stats = engine.stats()
    assert (stats.prompt_tokens, stats.prefix_cache_hits, stats.generation_tokens) == (100, 48, 2)


async def test_closing_a_stream_frees_its_pages_within_two_steps(engine):
    stream = await engine.submit(request(speculation="off"))
    await anext(stream)
    steps = engine.stats().steps
    stream.close()
    await until(lambda: engine.stats().pages_used == 0)
    assert engine.stats().steps <= steps + 2
    assert [event async for event in stream] == []


async def test_a_full_queue_refuses_and_recovers(engine):
    open_streams = [await engine.submit(request()) for _ in range(3)]
    with pytest.raises(OverloadedError):
        await engine.submit(request())
    for stream in open_streams:
        stream.close()
    await until(lambda: not engine._choices)
    assert (await generate(engine, max_tokens=3)).finish.reason == "length"


async def test_an_unread_stream_is_paused_and_then_goes_on(engine):
    stream = await engine.submit(request(speculation="off"))
    await until(lambda: stream.paused and engine.stats().pages_used == 0)
    assert 0 <= engine.stats().generation_tokens - streams.BACKLOG <= 2  # the steps under way when it was paused
    assert await read(stream) == await generate(engine)


async def test_a_reader_that_stays_away_is_dropped(engine):
    stream = await engine.submit(request(speculation="off"))
    stream.read_timeout = 0.01
    await until(lambda: stream.ended)
    with pytest.raises(EngineError, match="unread"):
        await anext(stream)


async def test_a_slow_but_steady_reader_is_kept(engine):
    stream = await engine.submit(request(speculation="off"))
    await until(lambda: stream.paused)
    deadline = stream._deadline
    await anext(stream)
    assert deadline.cancelled() and stream.paused and not stream._deadline.cancelled()


async def test_committed_output_that_has_ended_gives_only_the_finish(engine):
    whole = await generate(engine, max_tokens=5)
    rest = await generate(engine, max_tokens=5, committed=[whole.tokens])
    assert (rest.tokens, rest.outcome) == ([], whole.outcome)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": []}, "empty"),
        ({"prompt": [70] * 1024}, "maximum context length is 1024"),
        ({"prompt": [440]}, "prompt holds token id 440"),
        ({"logit_bias": {-1: 1}}, "logit_bias holds token id -1"),
        ({"committed": [[70]], "structured_outputs": Constraint(regex="[0-9]+")}, "cannot have token 70"),
    ],
)
async def test_a_bad_request_is_refused_by_cause(engine, options, message):
    with pytest.raises(RequestError, match=message):
        await engine.submit(request(**options))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_model_len": 2000}, "context of 1024 tokens"),
        ({"max_model_len": 512, "kv_cache_tokens": 256}, "cache holds 256 tokens"),
        ({"kv_cache_tokens": 10**15}, "There is memory for a cache of"),
    ],
)
def test_a_cache_that_cannot_be_had_is_refused(tiny_model, settings, message):
    with pytest.raises(StartupError, match=message):
        Engine(EngineConfig(model=tiny_model, threads=1, **settings))


async def test_a_failing_drafter_fails_nobody(engine):
    baseline = await generate(engine, max_tokens=30)
    engine._core.speculator.drafters = [Raising()]
    assert await generate(engine, max_tokens=30) == baseline


class FailingGuide:
    """Fails in `method`, at any position after `healthy_for` tokens."""

    def __init__(self, guide, method, healthy_for):
        self.guide, self.method, self.healthy_for = guide, method, healthy_for

    def __getattr__(self, name):
        if name == self.method and self.healthy_for <= 0:
            raise GuideError("The guide broke.")
        if name == "after":
            return lambda token: FailingGuide(self.guide.after(token), self.method, self.healthy_for - 1)
        return getattr(self.guide, name)


@pytest.mark.parametrize("method", ["mask", "after", "forced"])
async def test_a_failing_guide_ends_only_its_own_request(engine, method):
    baseline = await generate(engine, max_tokens=100)
    neighbour = await engine.submit(request(max_tokens=100))
    victim = await engine.submit(request(structured_outputs=Constraint(regex="[a-c]{40}")))
    [choice] = engine._choices[victim]
    choice.guide = FailingGuide(choice.guide, method, 7)
    with pytest.raises(EngineError, match="The guide broke"):
        await read(victim)
    assert await read(neighbour) == baseline
    assert engine.stats().pages_used == 0


async def test_a_failing_step_ends_only_the_requests_in_it(engine, monkeypatch):
    runner, forward = engine._core.runner, engine._core.runner.forward
    monkeypatch.setattr(runner, "forward", lambda plan: 1 / 0 if plan[0].tokens[0] == 99 else forward(plan))
    victim = await engine.submit(request(prompt=[99], n=2))
    queued = await engine.submit(request(max_tokens=3))
    with pytest.raises(EngineError, match="ZeroDivisionError"):
        await read(victim)
    assert (await read(queued)).finish.reason == "length"
    assert engine.healthy
    assert engine.stats().pages_used == 0


async def test_a_runner_beyond_use_ends_every_stream(engine, monkeypatch):
    open_streams = [await engine.submit(request()) for _ in range(3)]
    monkeypatch.setattr(engine._core.runner, "forward", lambda plan: 1 / 0)
    for stream in open_streams:
        with pytest.raises(EngineError, match="has stopped"):
            await read(stream)
    assert not engine.healthy
    with pytest.raises(EngineError, match="has stopped"):
        await engine.submit(request())


async def test_closing_the_engine_ends_every_stream(engine):
    stream = await engine.submit(request())
    await engine.close()
    with pytest.raises(EngineError, match="shut down"):
        await read(stream)
