import pytest
import torch

from tests.runners.torch import stand_ins


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)


@pytest.fixture
def gpu_stand_ins(monkeypatch, tmp_path_factory):
    return stand_ins.install(monkeypatch, tmp_path_factory.mktemp("flashinfer"))
