import asyncio

import pytest

from asyncspec import AsyncEngine, OverloadedError, SamplingParams
from tests.server import until

ENDLESS = SamplingParams(max_tokens=1000, ignore_eos=True)


@pytest.fixture(scope="module")
async def engine(tiny_model):
    async with AsyncEngine(tiny_model, threads=1, kv_cache_tokens=4096, max_num_seqs=2, max_waiting_requests=1) as own:
        yield own


async def drained(engine):
    """The tokens generated so far, once no page is in use."""
    await until(lambda: not engine.stats().pages_used)
    return engine.stats().generation_tokens


async def test_outputs_grow_by_their_deltas_and_earlier_ones_do_not_change(engine):
    params = SamplingParams(n=2, seed=1, max_tokens=30, ignore_eos=True)
    outputs = [output async for output in engine.generate("The fox", params, "mine")]
    assert len(outputs) > 2
    assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
    assert {output.request_id for output in outputs} == {"mine"}
    for index in 0, 1:
        text = ""
        for output in outputs:
            text += output.outputs[index].delta
            assert output.outputs[index].text == text
        assert len(outputs[-1].outputs[index].token_ids) == 30


async def test_a_chat_streams_and_ends_with_its_message(engine):
    params = SamplingParams(seed=1, ignore_eos=True)
    *early, last = [output.outputs[0] async for output in engine.chat([{"role": "user", "content": "Hi"}], params)]
    assert early and not any(choice.message for choice in early)
    assert (last.message.role, last.message.content) == ("assistant", last.text)


async def test_leaving_the_loop_ends_the_request(engine):
    before = await drained(engine)
    async for _ in engine.generate("The fox", ENDLESS):
        break
    assert await drained(engine) - before < 1000


async def test_a_queue_limit_refuses_the_request_that_exceeds_it(engine):
    """Tokens need no thread to encode them, so all four ask before any can end."""

    async def read_all():
        return [output async for output in engine.generate([70, 71], SamplingParams(max_tokens=2))]

    results = await asyncio.gather(*(read_all() for _ in range(4)), return_exceptions=True)
    assert sum(isinstance(result, OverloadedError) for result in results) == 1
