"""The sampler as a GPU would get it: compiled for an H100 by Triton's own launch path, and queued without waiting."""

import logging
import re
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from asyncspec.runners.torch import sampler
from asyncspec.runners.torch.sampler.history import History
from asyncspec.runners.torch.sampler.results import download
from asyncspec.types.mask import mask_of
from asyncspec.types.plan import Row, Run, Sampling
from tests.runners.torch.stand_ins import WAITS_FOR_THE_DEVICE

VOCAB = 128_256
CPU = torch.device("cpu")
COSTLY = Sampling(1.0, 50, 0.9, 0.01, 0.5, 0.5, 1.1, {5: 1.0}, 5)


class Operators(TorchDispatchMode):
    """Lists the operators that would launch something on a GPU."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        name = operator.overloadpacket.__name__
        if not operator.is_view and "empty" not in name:
            self.names.append(name)
        return operator(*arguments, **options or {})


@pytest.fixture(scope="module")
def h100(tmp_path_factory):
    """Stands in for Triton's driver. Kernels are really compiled, and their launches are only listed."""
    triton = pytest.importorskip("triton")
    launches = []

    def launcher(source, metadata):
        def launch(*arguments):
            launches.append((metadata.name, arguments[:2]))
            for argument in arguments[-3:-2] if metadata.name == "choose" else ():
                argument.numpy()[:] = 1  # the results

        return launch

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: triton.backends.compiler.GPUTarget("cuda", 90, 32),
        launcher_cls=launcher,
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 227 * 1024},
            load_binary=lambda *arguments: (object(), object(), 0, 0, 1024),
        ),
        launches=launches,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        patch.setattr(triton.runtime.driver, "_active", driver)
        yield driver


@pytest.fixture
def on_h100(h100, monkeypatch):
    monkeypatch.setattr(sampler, "_wants_triton", lambda device: True)
    under_test = sampler.Sampler(VOCAB, CPU)
    assert under_test._sample is not sampler.plain.sample
    h100.launches.clear()
    return under_test


def compiled():
    from asyncspec.runners.torch.sampler import kernels

    return [
        variant for kernel in (kernels.summarise, kernels.choose) for variant in kernel.device_caches[0][0].values()
    ]


def decode(under_test, count, sampling, logits=None, mask=None, **history):
    plan = [Run([1], 0, [0], [Row(seat)], sampling, seat=seat, **history) for seat in range(count)]
    logits = torch.zeros(1, VOCAB).expand(count, -1) if logits is None else logits
    return under_test.pick(plan, logits, [[mask]] * count)


def test_the_kernels_compile_for_sm_90_and_round_as_the_cpu_kernels_do(on_h100):
    assert [variant.name for variant in compiled()] == ["summarise", "choose"]
    for variant in compiled():
        ptx = variant.asm["ptx"]
        assert variant.asm["cubin"] and ".target sm_90" in ptx
        assert "div.rn.f32" in ptx and not variant.metadata.enable_fp_fusion
        assert not re.search(r"div\.(full|approx|rn\.ftz)|lg2\.approx|\.f64", ptx)


def test_no_pick_compiles_a_kernel_again(on_h100, h100):
    mask = mask_of([1], VOCAB)
    for count, dtype, gap in (1, torch.float32, 0), (16, torch.bfloat16, 1), (3, torch.float16, 16):
        logits = torch.zeros(count, VOCAB + 2 * gap, dtype=dtype)[:, gap:]
        for sampling in Sampling(), Sampling(logprobs=6), COSTLY:
            decode(on_h100, count, sampling, logits, mask)
    decode(on_h100, 600, Sampling())
    assert len(compiled()) == 2
    assert [grid for _, grid in h100.launches[-6::2]] == [(261, 32), (261, 32), (78, 32)]


@pytest.mark.parametrize("count", [1, 256])
def test_a_pick_is_two_kernels_and_with_penalties_two_operators(on_h100, h100, count):
    for sampling, expected in (Sampling(), []), (COSTLY, ["new_full", "index_add_"]):
        decode(on_h100, count, sampling, prompt=[1], output=[2])
        h100.launches.clear()
        logits = torch.zeros(1, VOCAB).expand(count, -1)
        with Operators() as operators:
            decode(on_h100, count, sampling, logits, mask_of([1], VOCAB), output=[3], kept_output=1)
        assert h100.launches == [("summarise", (count, 32)), ("choose", (count, 1))]
        assert operators.names == expected


def test_plain_torch_neither_waits_for_the_device_nor_sorts_a_row_that_does_not_ask(monkeypatch):
    monkeypatch.setattr(sampler.plain, "_is_queued", lambda values: True)
    sorted_rows, sort = [], torch.Tensor.sort
    monkeypatch.setattr(torch.Tensor, "sort", lambda self, **how: sorted_rows.append(len(self)) or sort(self, **how))
    samplings = Sampling(), Sampling(top_p=0.5), COSTLY, Sampling(temperature=1.0, min_p=0.1)
    plan = [Run([1], 0, [0], [Row(0)], sampling) for sampling in samplings]
    with Operators() as operators:
        sampler.Sampler(100, CPU).pick(plan, torch.randn(4, 100), [[mask_of([1], 100)]] * 4)
    assert sorted_rows == [1]
    assert not WAITS_FOR_THE_DEVICE & {*operators.names}


@pytest.mark.parametrize("rows", [0, 3])
def test_reading_waits_only_for_an_event_that_follows_the_copy(monkeypatch, rows):
    cuda, results = Mock(), SimpleNamespace(is_cuda=True, shape=(rows, 2), dtype=torch.int32, device="cuda")
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(torch, "empty", cuda.empty)
    wait = download(results)
    assert [call[0] for call in cuda.mock_calls] == [
        "empty", "empty().copy_", "current_stream", "current_stream().record_event"
    ]  # fmt: skip
    assert cuda.mock_calls[0].kwargs["pin_memory"] and cuda.mock_calls[1].kwargs["non_blocking"]
    wait()
    assert [call[0] for call in cuda.mock_calls[4:]] == [
        "current_stream().record_event().synchronize", "empty().copy_().numpy"
    ]  # fmt: skip


@pytest.mark.parametrize("reason", ["import of triton halted", "Failed to find C compiler"])
def test_plain_torch_takes_over_where_triton_fails(monkeypatch, caplog, reason):
    monkeypatch.setattr(sampler, "_wants_triton", lambda device: True)
    if "import" in reason:
        monkeypatch.delattr(sampler, "kernels", raising=False)
        for name in [name for name in sys.modules if name.startswith(f"{sampler.__name__}.kernels")]:
            monkeypatch.delitem(sys.modules, name)
        monkeypatch.setitem(sys.modules, "triton", None)
    else:
        triton = pytest.importorskip("triton")
        broken = Mock(**{"get_current_device.side_effect": RuntimeError(reason)})
        monkeypatch.setattr(triton.runtime.driver, "_active", broken)
    with caplog.at_level(logging.WARNING, sampler.__name__):
        under_test = sampler.Sampler(3, CPU)
    assert reason in caplog.text
    assert decode(under_test, 1, Sampling(), torch.tensor([[0.0, 2.0, 1.0]]))[1]()[0].tokens == [1]


def test_only_seats_with_penalties_take_memory():
    under_test, logits = sampler.Sampler(10, CPU), torch.zeros(2, 10)
    decode(under_test, 2, Sampling(temperature=1.0), logits)
    assert not len(under_test._seats._history.counts)
    for seat in range(1, 1024, 100):
        plan = [Run([1], 0, [0], [Row(0)], Sampling(), seat=max(0, seat - 100))]
        under_test.pick([*plan, Run([1], 0, [1], [Row(0)], COSTLY, seat=seat)], logits, [[None]] * 2)
    assert len(under_test._seats._history.counts) == 1


def test_input_that_would_be_read_out_of_bounds_is_refused():
    under_test = sampler.Sampler(100, CPU)
    with pytest.raises(ValueError, match="A mask must span"):
        decode(under_test, 1, Sampling(), torch.zeros(1, 100), mask_of([1], 64))
    for shape in (1, 100), (2, 99):
        with pytest.raises(ValueError, match="The logits must"):
            decode(under_test, 2, Sampling(), torch.zeros(shape))
    with pytest.raises(ValueError, match="needs a mask or None"):
        under_test.pick([Run([1], 0, [0], [Row(0)], Sampling())], torch.zeros(1, 100), [[]])
    with pytest.raises(ValueError, match="keeps more"):
        History(100, CPU).update([Run([1], 0, [0], [Row(0)], COSTLY, kept_output=1)], [0])
