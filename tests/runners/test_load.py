import logging
import subprocess
import sys
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file, save_file

from asyncspec.models.checkpoint import Checkpoint
from asyncspec.runners import load
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import StartupError
from tests.models import save_tiny_model
from tests.runners.cpu.helpers import copy_model


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch, caplog):
    monkeypatch.setattr(load, "_has_gpu", lambda: False)
    caplog.set_level(logging.INFO, load.__name__)


def chosen(folder, **settings):
    runner = load.load_runner(Checkpoint(folder), EngineConfig(model=folder, threads=1, **settings), 400)
    runner.close()
    return runner.info.name


def test_auto_takes_the_kernels_where_they_fit_and_says_so(tiny_model, caplog):
    assert chosen(tiny_model) == "native"
    assert "runs on the native runner" in caplog.text
    assert chosen(tiny_model, runner="torch") == "torch"


def test_another_family_goes_to_torch_unless_native_was_asked_for(tmp_path, caplog):
    folder = save_tiny_model(tmp_path, "phi")
    assert chosen(folder) == "torch"
    assert "runs on the torch runner, because the native one cannot" in caplog.text
    with pytest.raises(StartupError, match="native runner cannot serve"):
        chosen(folder, runner="native")


def _only_bin(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def _changed(change):
    return lambda folder: save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (_only_bin, "safetensors files, and the model has none"),
        (_changed(lambda tensors: {name: each.double() for name, each in tensors.items()}), "is 'F64'"),
        (_changed(lambda tensors: tensors | {"v_head.weight": torch.ones(3)}), "'v_head.weight' has no place"),
    ],
)
def test_weights_that_the_kernels_cannot_take_go_to_torch_with_the_reason(change, cause, tiny_model, tmp_path):
    change(copy_model(tiny_model, tmp_path))
    with closing(load.load_runner(Checkpoint(str(tmp_path)), EngineConfig(model="", threads=1), 400)) as runner:
        assert runner.info.name == "torch"
        assert cause in runner.info.reason
    with pytest.raises(StartupError, match=f"native runner cannot serve .*{cause}"):
        chosen(str(tmp_path), runner="native")


def test_without_the_extension_torch_serves_with_a_warning(tiny_model, monkeypatch, caplog):
    monkeypatch.delitem(sys.modules, "asyncspec.runners.cpu.runner", raising=False)
    monkeypatch.setitem(sys.modules, "asyncspec.runners.cpu._native", None)
    assert chosen(tiny_model) == "torch"
    assert any(record.levelname == "WARNING" and "kernels are missing" in record.message for record in caplog.records)


@pytest.mark.parametrize(("runner", "cause"), [("auto", "no NVIDIA GPU"), ("native", "CPU only")])
def test_cuda_is_refused_where_it_cannot_be_had(tiny_model, runner, cause):
    with pytest.raises(StartupError, match=cause):
        chosen(tiny_model, runner=runner, device="cuda")


def test_choosing_the_native_runner_imports_neither_torch_nor_transformers(tiny_model):
    script = f"""
import ctypes, sys
from asyncspec.runners.load import Checkpoint, EngineConfig, load_runner
load_library = ctypes.CDLL
ctypes.CDLL = lambda name, *rest: load_library(name and name.replace("libcuda", "no-driver"), *rest)
load_runner(Checkpoint({tiny_model!r}), EngineConfig(model="", threads=1), 400)
print(sorted({{"torch", "transformers"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
