"""Files and plans that the kernels cannot serve get an error that names the cause."""

import os
import subprocess
import sys

import pytest
from msgspec.structs import replace
from safetensors.numpy import load_file, save_file

from asyncspec.runners.cpu.runner import INSTRUCTION_SET_VARIABLE
from asyncspec.types.errors import StartupError, UnsupportedError
from asyncspec.types.mask import mask_of
from asyncspec.types.plan import Row, Run, Sampling
from tests.runners.cpu.helpers import PAGES, copy_model, native_runner, step

GOOD = Run(tokens=[3, 4], start=0, pages=[1], rows=[Row(key=0)], sampling=Sampling(logprobs=1))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"intermediate_size": 128}, r"gate_proj.weight has shape \[160, 64\], not \[128, 64\]"),
        ({"num_hidden_layers": 3}, "layers.2.input_layernorm.weight is missing"),
        ({"num_hidden_layers": 1}, "layers.1.input_layernorm.weight' has no place"),
    ],
)
def test_weights_that_do_not_match_the_config_are_refused(changes, cause, tiny_model, tmp_path):
    with pytest.raises(StartupError if "shape" in cause else UnsupportedError, match=cause):
        native_runner(copy_model(tiny_model, tmp_path, **changes))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:100], "truncated within its header"),
        (lambda data: data[:-1], "truncated before the end of"),
        (lambda data: b"version 1 of a Git LFS pointer", "not a safetensors file"),
        (lambda data: data.replace(b'"shape"', b"\0" * 7, 1), "malformed"),
        (lambda data: data.replace(b'"F32"', b'"F16"', 1), "do not fit its shape"),
    ],
)
def test_a_damaged_file_is_named(damage, cause, tiny_model, tmp_path):
    path = copy_model(tiny_model, tmp_path) / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))

    with pytest.raises(StartupError, match=f"model.safetensors .*{cause}"):
        native_runner(tmp_path)


@pytest.mark.parametrize("quantization", ["int8", "none"])
@pytest.mark.parametrize("name", ["model.layers.0.mlp.up_proj.weight", "model.norm.weight"])
def test_a_weight_that_is_not_a_number_is_refused(name, quantization, tiny_model, tmp_path):
    path = copy_model(tiny_model, tmp_path) / "model.safetensors"
    tensors = load_file(path)
    tensors[name].flat[5] = float("nan")
    save_file(tensors, path)

    with pytest.raises(StartupError, match="not finite"):
        native_runner(tmp_path, quantization=quantization)


def test_an_instruction_set_that_the_cpu_lacks_is_refused(tiny_model, monkeypatch):
    monkeypatch.setenv(INSTRUCTION_SET_VARIABLE, "mmx")
    with pytest.raises(StartupError, match=r"is mmx, but this CPU runs .*portable"):
        native_runner(tiny_model)


@pytest.mark.parametrize(
    ("changes", "masks", "cause"),
    [
        ({"pages": [PAGES]}, None, "page that does not exist"),
        ({"pages": [-1]}, None, "page that does not exist"),
        ({"start": 15}, None, "exactly those"),
        ({"start": -1}, None, "exactly those"),
        ({"start": 2**40}, None, "start"),
        ({"tokens": [448]}, None, "vocabulary"),
        ({"rows": [Row(key=0, forced=-1)]}, None, "vocabulary"),
        ({"rows": [Row(key=0)] * 3}, None, "one for each row"),
        ({}, [[]], "needs a mask"),
        ({}, [[mask_of([1], 32)]], "span the vocabulary"),
        ({}, [[mask_of([], 448)]], "No token is possible"),
    ],
)
def test_a_bad_step_raises_and_the_next_one_is_unharmed(changes, masks, cause, tiny_model):
    runner = native_runner(tiny_model)
    expected = step(runner, [GOOD])

    with pytest.raises(ValueError, match=cause):
        step(runner, [replace(GOOD, **changes)], masks)
    assert step(runner, [GOOD]) == expected


@pytest.mark.parametrize(
    ("window_pages", "cause"),
    [
        ([], "positions that it sees"),
        ([1, 2], "positions that it sees"),
        ([0] * 5, "positions"),
        ([1, 2, PAGES], "exist"),
    ],
)
def test_window_pages_must_cover_the_window(window_pages, cause, variants):
    runner = native_runner(variants("mistral"))  # position 51 sees those from 31 on

    with pytest.raises(ValueError, match=cause):
        runner.forward([replace(GOOD, start=51, pages=[0, 1, 2, 3], window_pages=window_pages)])
        runner.pick([[None]])


def test_weights_that_exceed_the_memory_are_refused_before_they_are_read(tiny_model, monkeypatch):
    monkeypatch.setattr("asyncspec.runners.cpu.runner.available_memory", lambda: 200_000)

    assert native_runner(tiny_model).info.precision == "int8"
    with pytest.raises(StartupError, match="GB of memory"):
        native_runner(tiny_model, quantization="none")


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_runners_share_their_threads_and_the_last_to_close_ends_them(tiny_model):
    before = set(os.listdir("/proc/self/task"))
    runners = [native_runner(tiny_model, threads=7) for _ in range(2)]
    helpers = set(os.listdir("/proc/self/task")) - before
    assert len(helpers) == 6

    for runner in runners:
        runner.close()
    assert len(helpers & set(os.listdir("/proc/self/task"))) <= 1  # a joined thread may stay listed for an instant


def test_the_native_runner_does_not_import_torch():
    code = "import sys, asyncspec.runners.cpu.runner; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
