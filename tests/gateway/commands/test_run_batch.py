import asyncio
import gc
import json
import os
import resource
import signal
import subprocess
import sys
from codecs import BOM_UTF8

import pytest

from asyncspec.engine.core import Core
from asyncspec.engine.driver import Engine
from asyncspec.types.errors import EngineError, OverloadedError
from gateway.commands import loading
from gateway.commands.batch import answering
from gateway.commands.cli import main
from tests.gateway.wire import HELLO
from tests.server import PATIENCE, running_server

FLAGS = ["--threads", "1", "--kv-cache-tokens", "8192"]
# The command, frozen in the middle of its third write.
FREEZING = """
import itertools, os, signal
from gateway.commands.batch.output import Output
from gateway.commands.cli import main

write, numbers = Output.write, itertools.count(1)

def in_two_parts(output, data):
    write(output, data[:100])
    if next(numbers) == 3:
        os.kill(os.getpid(), signal.SIGSTOP)
    write(output, data[100:])

Output.write = in_two_parts
main()
"""


def request(name, url="/v1/completions", **body):
    body = {"prompt": f"Number {name}", "max_tokens": 4, "seed": 1} | body if url == "/v1/completions" else body
    return {"custom_id": name, "method": "POST", "url": url, "body": body}


def jsonl(lines):
    return b"".join((line if isinstance(line, bytes) else json.dumps(line).encode()) + b"\n" for line in lines)


def texts(records):
    return [(record["custom_id"], record["response"]["body"]["choices"][0]["text"]) for record in records]


class Job:
    def __init__(self, folder, model, monkeypatch):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.words = ["run-batch", "-i", str(self.input), f"--output_file={self.output}", "--model", model, *FLAGS]
        self.monkeypatch = monkeypatch

    def run(self, *flags):
        """In this process. Returns the message that it fails with, if it does."""
        self.monkeypatch.setattr(sys, "argv", ["asyncspec", *self.words, *flags])
        try:
            return main()
        except SystemExit as stop:
            return stop.code
        finally:
            gc.unfreeze()

    def start(self, *flags, program=("-m", "gateway"), **options):
        command = [sys.executable, *program, *self.words, *flags]
        return subprocess.Popen(command, stderr=subprocess.PIPE, **options)

    def forbid_loading(self):
        self.monkeypatch.setattr(loading, "loaded", lambda *_: pytest.fail("the model was loaded"))

    def records(self):
        return [json.loads(line) for line in self.output.read_bytes().splitlines()]


@pytest.fixture
def job(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr(answering, "_PAUSE_SECONDS", 0)
    return Job(tmp_path, tiny_model, monkeypatch)


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny_model):
    """The bytes of an input and of its whole output."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        job = Job(tmp_path_factory.mktemp("finished"), tiny_model, monkeypatch)
        job.input.write_bytes(jsonl(request(f"r{number}", max_tokens=20, ignore_eos=True) for number in range(150)))
        assert job.run() is None
    return job.input.read_bytes(), job.output.read_bytes()


def assert_equals_an_unbroken_run(job, finished):
    assert texts(job.records()) == texts(map(json.loads, finished[1].splitlines()))


def test_each_route_gives_the_servers_reply(job, tiny_model, capsys, monkeypatch):
    choice = {"choice": ["yes", "no"]}
    lines = [
        request("chat", "/v1/chat/completions", messages=HELLO, seed=3, max_tokens=9, n=2),
        request("guided", "/v1/chat/completions", messages=HELLO, seed=3, structured_outputs=choice),
        request("text", logprobs=2),
        request("response", "/v1/responses", input="Hi", temperature=0, max_output_tokens=16),
        request(7, "/tokenize", prompt="The fox"),
    ]
    job.input.write_bytes(jsonl(lines))
    monkeypatch.setenv("VLLM_API_KEY", "meant for a server")
    assert job.run("--max-waiting-requests", "1", "--max-num-seqs", "1", "--max_inflight", "5") is None

    def answer(body):
        return body.get("choices") or body.get("tokens") or body["output"][0]["content"]

    with running_server(tiny_model) as server:
        for line, record in zip(lines, job.records(), strict=True):
            assert (record["custom_id"], record["error"]) == (line["custom_id"], None)
            assert record["response"]["status_code"] == 200 and record["response"]["request_id"]
            assert answer(record["response"]["body"]) == answer(server.http.post(line["url"], json=line["body"]).json())
    out, err = capsys.readouterr()
    assert not out and "5/5" in err and "Replies: 5. Errors: 0." in err and "route=" not in err
    chat, guided, text, response, _ = (record["response"]["body"].get("usage") for record in job.records())
    assert f"wrote {sum(u['completion_tokens'] for u in (chat, guided, text)) + response['output_tokens']} tok" in err


def test_a_tool_call_that_the_model_spreads_over_lines_takes_one(job):
    tool = {"name": "nod", "input_schema": {"properties": {"times": {"const": 2}}, "required": ["times"]}}
    call = {"messages": HELLO, "tools": [tool], "tool_choice": {"type": "any", "disable_parallel_tool_use": True}}
    job.input.write_bytes(jsonl([request("a", "/v1/messages", **call, guided_whitespace_pattern="\r\n")]))
    assert job.run() is None
    [record] = job.records()
    assert record["response"]["body"]["content"][0]["input"] == {"times": 2}
    assert job.run() is None and job.records() == [record]


def test_with_a_seed_a_resumed_job_draws_the_samples_of_an_unbroken_one(job):
    same = {"prompt": "Once", "max_tokens": 12, "ignore_eos": True}
    job.input.write_bytes(jsonl(request(f"r{n}", **same, seed=seed) for n, seed in enumerate([None] * 3 + [0])))
    assert job.run("--seed", "0") is None
    unbroken = job.records()
    seeds = [record["response"]["body"]["seed"] for record in unbroken]
    assert len(set(seeds)) == 4 and seeds[-1] == 0
    job.output.write_bytes(job.output.read_bytes().splitlines(keepends=True)[0])
    assert job.run("--seed", "0") is None
    assert texts(job.records()) == texts(unbroken)


def test_a_bad_line_gets_an_error_line_and_the_rest_go_on(job, tiny_model):
    def nested(name, depth):
        return json.dumps(request(name, deep="X")).replace('"X"', "[" * depth + "]" * depth).encode()

    cases = [
        (b'{"custom_id": "cut', None, "not valid JSON"),
        (b"[1]", None, "not a request"),
        (json.dumps(request("é"), ensure_ascii=False).encode("latin-1"), None, "not UTF-8"),
        (request("long", prompt="a" * 300_000), None, "longer than 100000 bytes"),
        (nested("deep", 200), "deep", "128 levels"),
        (nested("deeper", 40_000), None, "nested too deeply"),
        (request(None), None, "needs a custom_id"),
        (request("first"), None, '"first", is already that of line 1'),
        (request("get") | {"method": "GET"}, "get", "must be POST"),
        (request("no url") | {"url": None}, "no url", "needs a url"),
        (request("embed", "/v1/embeddings"), "embed", "no POST route /v1/embeddings"),
        (request("models", "/v1/models"), "models", "no POST route"),
        (request("slash", "/tokenize/"), "slash", "no POST route"),
        (request("no body") | {"body": "text"}, "no body", "needs a body"),
        (request("stream", stream=True), "stream", "cannot stream"),
        (request("hot", temperature=-1), "hot", "temperature must be"),
        (request("other", model="other"), "other", "'other' is not served"),
    ]
    job.input.write_bytes(jsonl([request("first", model=tiny_model), b"", *(c[0] for c in cases), request("last")]))
    assert job.run("--max-body-bytes", "100000") is None
    first, *errors, last = job.records()
    assert [name for name, _ in texts([first, last])] == ["first", "last"]
    for number, (record, (_, name, cause)) in enumerate(zip(errors, cases, strict=True), 3):
        assert record["custom_id"] == name
        assert record["error"]["message"].startswith(f"Line {number}: ") and cause in record["error"]["message"]
    assert errors[-1]["response"]["status_code"] == 404
    assert errors[-1]["response"]["body"]["error"]["code"] == errors[-1]["error"]["code"] == "model_not_found"


def test_no_depth_near_the_end_of_the_stack_stops_a_job(job):
    line, depths = json.dumps(request("N", deep="X")), range(sys.getrecursionlimit())[-150:]
    job.input.write_text("\n".join(line.replace('"N"', str(n)).replace('"X"', "[" * n + "]" * n) for n in depths))
    assert job.run() is None
    assert ["nested" in record["error"]["message"] for record in job.records()] == [True] * 150


def test_a_file_for_another_service_is_answered_by_the_served_model(job, tiny_model, capsys):
    job.input.write_bytes(jsonl([request("a", model="gpt-4o-mini"), request("b", model="gpt-4o")]))
    assert job.run() is None
    assert f"'gpt-4o-mini' are answered by {tiny_model}" in capsys.readouterr().err
    answered, refused = job.records()
    assert (answered["response"]["body"]["model"], refused["error"]["code"]) == (tiny_model, "model_not_found")


def test_a_finished_job_does_nothing_however_its_input_is_saved(job, finished, capsys):
    clean, output = finished
    job.output.write_bytes(output)
    job.forbid_loading()
    windows = BOM_UTF8 + clean.replace(b"\n", b"\r\n")
    joined = windows.replace(b"\n", b"\n" + BOM_UTF8)  # as `cat` joins such files
    for form in clean, windows, joined, clean.replace(b"\n", b"\n \n\n"), clean[:-1]:
        job.input.write_bytes(form)
        assert job.run() is None
        assert "Nothing to do" in capsys.readouterr().err and job.output.read_bytes() == output


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (jsonl([request("a")]).decode().encode("utf-16"), "UTF-16"),
        (json.dumps([request("a"), request("b")]).encode(), "JSON array"),
        (json.dumps([request("a"), request("b")], indent=2).encode(), "JSON array"),
        (b"id,prompt\n1,Hello\n", "holds no request. Line 1: It is not valid JSON"),
        (None, "cannot be read: No such file"),
    ],
    ids=["utf-16", "array", "indented", "csv", "missing"],
)
def test_an_input_of_another_kind_gets_one_message(job, data, cause):
    if data:
        job.input.write_bytes(data)
    job.forbid_loading()
    assert cause in job.run() and not job.output.exists()


def test_an_output_that_is_not_this_jobs_is_left_as_it_is(job, finished):
    source, output = finished
    first = output.splitlines(keepends=True)[0]
    job.forbid_loading()
    for given, existing, flags, cause in [
        (source, b"my notes", [], "not a reply"),
        (source, output + b"my notes\n", [], "Line 151"),
        (source, first * 2, [], "twice"),
        (source, first[:-9] + b"\n", [], "damaged"),
        (source.replace(b"Number", b"Word"), output, [], "another input"),
        (source.replace(b"Number", b"Word"), first[:-1], [], "another input"),
        (source, first, ["--model", "other/model"], "another input or model"),
        (source, source, ["-i", str(job.output)], "is the input"),
    ]:
        job.input.write_bytes(given)
        job.output.write_bytes(existing)
        assert cause in job.run(*flags) and job.output.read_bytes() == existing
    assert "cannot be written" in job.run("-o", str(job.input / "out.jsonl"))
    assert "takes no URL" in job.run("-o", "https://localhost/out.jsonl")


def test_a_line_that_was_cut_anywhere_is_dropped(job, finished):
    source, output = finished
    first, second = output.splitlines(keepends=True)[:2]
    job.input.write_bytes(source)
    job.monkeypatch.setattr("gateway.commands.batch.job._answer", lambda *_: None)
    for length in [*range(60), len(second) - 1]:
        job.output.write_bytes(first + second[:length])
        assert job.run() is None and job.output.read_bytes() == first


def test_a_job_that_is_stopped_again_and_again_loses_and_doubles_nothing(job, finished):
    job.input.write_bytes(finished[0])
    for number, code in (signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGTERM, 143):
        with job.start("--max-inflight", "1", program=["-c", FREEZING]) as process:
            assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
            second = job.run()
            os.kill(process.pid, number)
            os.kill(process.pid, signal.SIGCONT)
            assert "Another job is writing" in second
            assert b"Traceback" not in process.communicate(timeout=PATIENCE)[1] and process.returncode == code
    kept = b"".join(job.output.read_bytes().rpartition(b"\n")[:2])
    assert kept and job.run() is None and job.output.read_bytes().startswith(kept)
    assert_equals_an_unbroken_run(job, finished)


def test_a_job_goes_on_after_its_disk_was_full(job, finished):
    job.input.write_bytes(finished[0])
    with job.start(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))) as process:
        assert b"File too large. The same command" in process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 1 and job.output.stat().st_size == 20_000
    assert job.run() is None
    assert_equals_an_unbroken_run(job, finished)


def test_an_engine_that_dies_answers_no_line_with_an_error(job, finished):
    job.input.write_bytes(finished[0])
    step = Core.step

    def dying(core, *arguments):
        if job.output.stat().st_size:
            raise RuntimeError
        return step(core, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Core, "step", dying)
        assert "engine has stopped" in job.run("--max-inflight", "4")
    assert 0 < len(job.records()) < 150
    assert job.run() is None
    assert_equals_an_unbroken_run(job, finished)


def test_our_failures_are_tried_again_and_never_written(job, capsys):
    failures = {1: [OverloadedError("Busy.")] * 10, 2: [EngineError("Once.")], 3: [EngineError("Always.")] * 100}
    job.input.write_bytes(jsonl(request(f"r{seed}", seed=seed) for seed in (1, 2, 3, 4)))
    submit = Engine.submit

    async def failing(engine, request):
        if waiting := failures.get(request.params.seed):
            raise waiting.pop()
        return await submit(engine, request)

    job.monkeypatch.setattr(Engine, "submit", failing)
    assert "without an answer: 1" in job.run() and "Line 3: Always." in capsys.readouterr().err
    failures.clear()
    assert job.run() is None
    assert [name for name, _ in texts(job.records())] == ["r1", "r2", "r4", "r3"]


def test_a_slow_line_holds_up_no_other_and_keeps_its_place(job):
    job.input.write_bytes(jsonl(request(f"r{seed}", seed=seed, max_tokens=1) for seed in range(100)))
    submit, last_begun = Engine.submit, asyncio.Event()

    async def holding(engine, request):
        if request.params.seed == 0:
            await asyncio.wait_for(last_begun.wait(), PATIENCE)
        elif request.params.seed == 99:
            last_begun.set()
        return await submit(engine, request)

    job.monkeypatch.setattr(Engine, "submit", holding)
    assert job.run("--max-inflight", "2") is None
    assert [name for name, _ in texts(job.records())] == [f"r{seed}" for seed in range(100)]


def test_both_files_may_be_pipes(job, finished):
    with job.start("-i", "/dev/stdin", "-o", "-", stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        job.output.write_bytes(process.communicate(finished[0], PATIENCE)[0])
    assert process.returncode == 0
    assert_equals_an_unbroken_run(job, finished)
