"""Two gloo ranks. Starting one takes seconds, so each start serves for several checks."""

import asyncio
import os
import re
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2
import psutil
import pytest
import torch

from asyncspec.engine.driver import Engine
from asyncspec.llm import LLM
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import StartupError, UnavailableError
from asyncspec.types.plan import Row, Run, Sampling
from asyncspec.types.request import Request, SamplingParams
from tests.cores import open_rig
from tests.models import save_tiny_model
from tests.runners.torch.driving import (
    assert_launching_ahead_changes_nothing,
    dense_logprobs,
    paged_logprobs,
    random_texts,
    step,
    varied_requests,
)
from tests.server import wait_until

VLLM_COMMAND = """serve --model MODEL --served-model-name "" --guided-decoding-backend outlines
--gpu-memory-utilization 0.9 --port 7999 --worker_use_ray --max-model-len 2048 --tensor-parallel-size 2
--speculative-model="[ngram]" --num_speculative_tokens 5 --ngram_prompt_lookup_max=4 --use-v2-block-manager"""


def rank_of(parent):
    (rank,) = [child for child in parent.children() if "runners.torch.worker" in " ".join(child.cmdline())]
    return rank


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def running(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.kill()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With biases, which only one rank may add, and a vocabulary that does not split evenly."""
    settings = {"attention_bias": True, "mlp_bias": True, "vocab_size": 449, "max_position_embeddings": 2048}
    return save_tiny_model(tmp_path_factory.mktemp("sharded"), **settings)


@pytest.fixture(scope="class")
def rig(model, tmp_path_factory):
    odd = {"num_attention_heads": 3, "num_key_value_heads": 1, "hidden_size": 48}
    draft = save_tiny_model(tmp_path_factory.mktemp("draft"), **odd)
    with open_rig(model, device="cpu", tensor_parallel_size=2, speculative_model=draft) as rig:
        yield rig
    assert not torch.distributed.is_initialized()


@pytest.mark.slow
class TestInOneProcess:
    """In order: the last test kills a rank."""

    def test_two_ranks_give_the_tokens_of_one_under_a_guide_and_a_draft_model(self, rig, model):
        requests, core = varied_requests(rig), rig.core(pages=10, rows=24)
        with open_rig(model, runner="torch", device="cpu") as single:
            assert rig.run(core, requests) == single.baseline(*requests)
            assert 2 * rig.info.runner.page_bytes == single.info.runner.page_bytes
        assert core.totals.speculation.drafted["draft_model"]

    def test_the_other_rank_gets_the_picks_of_a_step_that_is_still_unread(self, rig, monkeypatch):
        assert_launching_ahead_changes_nothing(rig, monkeypatch)

    def test_bad_input_leaves_the_ranks_in_step(self, rig, model):
        runner = rig.loaded.runner
        for tokens, first, pages in [([10**6], 0, [0]), ([1], 0, [10**6]), ([1], 16, [0]), ([1], 2048, [0] * 129)]:
            with pytest.raises(ValueError):
                step(runner, [Run(tokens, first, pages, [Row(0)], Sampling())])
        with pytest.raises(ValueError, match="keeps more"):  # on rank 0 alone, after the others have done their part
            step(runner, [Run([1], 0, [0], [Row(0)], Sampling(presence_penalty=1.0), kept_output=10**6)])
        texts = random_texts((33, 5))
        torch.testing.assert_close(paged_logprobs(runner, texts), dense_logprobs(model, texts), atol=1e-4, rtol=0)

    def test_the_cache_is_sized_for_the_rank_with_least_memory(self, rig, monkeypatch):
        for own, shared in [(1000, range(500, 501)), (2**60, range(2**20, psutil.virtual_memory().total))]:
            monkeypatch.setattr(rig.loaded.runner._local, "cache_bytes", lambda own=own: own)
            assert rig.loaded.runner.cache_bytes() in shared

    def test_ranks_listen_on_loopback_alone(self, rig):
        assert {link.laddr.ip for link in rank_of(psutil.Process()).net_connections()} == {"127.0.0.1"}

    def test_a_second_sharded_model_is_refused(self, rig, model):
        with pytest.raises(StartupError, match="one sharded model"):
            LLM(model, device="cpu", tensor_parallel_size=2)

    def test_a_rank_that_dies_during_a_step_fails_it(self, rig):
        core, rank = rig.core(), rank_of(psutil.Process())
        core.add(*rig.choices(rig.request()))
        rank.suspend()
        with ThreadPoolExecutor() as threads:
            stepping = threads.submit(core.step)
            with pytest.raises(TimeoutError):
                stepping.result(0.3)
            rank.kill()
            assert "rank" in str(stepping.exception(60)).lower()
        assert not core.runner.healthy


@pytest.mark.slow
async def test_a_rank_that_hangs_fails_the_requests_and_leaves_nothing_running(model):
    before = set(psutil.Process().children())
    settings = {"threads": 1, "max_num_batched_tokens": 4, "hung_step_seconds": 0.2}
    engine = Engine(EngineConfig(model=model, device="cpu", tensor_parallel_size=2, **settings))
    try:
        rank = rank_of(psutil.Process())
        rank.suspend()
        stream = await engine.submit(Request([5, 6, 7], SamplingParams()))
        with pytest.raises(UnavailableError, match="hung"):
            await asyncio.wait_for(anext(stream), 60)
        assert not engine.healthy
        wait_until(lambda: has_ended(rank))
        await asyncio.wait_for(engine._driver, 60)
    finally:
        await engine.close()
    assert set(psutil.Process().children()) <= before
    assert not torch.distributed.is_initialized()


@contextmanager
def serving(model):
    """On any free port, which the last flag asks for, so that runs do not collide."""
    with running("-m", "gateway", *shlex.split(VLLM_COMMAND.replace("MODEL", model)), "--port", "0") as server:
        address = next(line.split()[1] for line in server.stdout if line.startswith("Demo"))
        with httpx2.Client(base_url=address, timeout=120, trust_env=False) as client:
            yield server, client


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="the command would choose the GPU, and need two")
def test_a_vllm_command_line_serves_through_sigterm_to_a_rank_and_until_it_dies(model):
    request = {"model": "", "prompt": "Hello", "guided_regex": "[a-c]{5}-[0-9]{3}"}
    with serving(model) as (server, client):
        rank = rank_of(server)
        rank.terminate()
        assert re.fullmatch(
            request["guided_regex"], client.post("/v1/completions", json=request).json()["choices"][0]["text"]
        )
        assert client.get("/health").status_code == 200

        rank.kill()
        wait_until(lambda: client.get("/health").status_code == 503)
        assert client.post("/v1/completions", json=request).status_code == 503
        server.terminate()
        assert server.wait(60) == 0


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_its_rank_outlives_ctrl_c_but_not_the_script(model, tmp_path):
    script, temporary = tmp_path / "script.py", tmp_path / "temporary"
    script.write_text(f"""
import signal
from asyncspec import LLM, SamplingParams
signal.signal(signal.SIGINT, lambda *_: None)
llm = LLM({model!r}, device="cpu", tensor_parallel_size=2, threads=1, max_num_batched_tokens=4)
print("loaded", flush=True)
input()
(output,) = llm.generate("Hello", SamplingParams(max_tokens=3, ignore_eos=True), use_tqdm=False)
print(len(output.outputs[0].token_ids), flush=True)
signal.pause()
""")
    temporary.mkdir()
    with running(script, stdin=subprocess.PIPE, env=os.environ | {"TMPDIR": str(temporary)}) as process:
        assert process.stdout.readline() == "loaded\n"
        rank = rank_of(process)
        assert os.getpgid(rank.pid) != process.pid
        os.killpg(process.pid, signal.SIGINT)
        print(file=process.stdin, flush=True)
        assert process.stdout.readline() == "3\n"
        assert [*temporary.glob("asyncspec-*")]
        process.kill()
        wait_until(lambda: has_ended(rank))
    assert not [*temporary.glob("asyncspec-*")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 4}, "12 attention heads and the 6 key-value heads .* are 1, 2, 3, 6.$"),
        ({"tensor_parallel_size": 2, "runner": "native"}, "native runner cannot shard"),
    ],
)
def test_a_size_that_cannot_work_is_refused_before_any_weight_is_read(tmp_path, options, message):
    folder = save_tiny_model(tmp_path, num_attention_heads=12, num_key_value_heads=6, hidden_size=48)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(StartupError, match=message):
        LLM(folder, **options)
