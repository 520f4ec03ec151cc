"""`make test-gpu`: quantized weights on the real kernels. Block FP8 and MXFP4 fetch theirs from the hub."""

from contextlib import closing

import pytest
import torch

from asyncspec.models.checkpoint import Checkpoint
from asyncspec.runners.torch.model import load_model
from asyncspec.runners.torch.weights import int4
from asyncspec.runners.torch.weights.quantization import has_fp8_kernels
from asyncspec.types.config import EngineConfig
from tests.runners.torch import int4_stand_in
from tests.runners.torch.checkpoints import (
    EXPERTS,
    FOUR_BITS,
    block_fp8,
    compressed_fp8,
    compressed_int4,
    error_of,
    mxfp4,
    save_hybrid_pair,
    save_pair,
)
from tests.runners.torch.driving import start

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]

GPU = torch.device("cuda")
HEADS = {"head_dim": 64}  # a size that FlashInfer takes, so that there are graphs
needs_int4 = pytest.mark.skipif(torch.cuda.is_available() and not int4.has_kernel(GPU), reason="needs Ampere or later")
needs_fp8 = pytest.mark.skipif(torch.cuda.is_available() and not has_fp8_kernels(GPU), reason="needs Ada or later")


def error_in_short_and_long_steps(runner, plain):
    return error_of(runner, plain, lengths=(400, 70, 5), chunks=(1, 5, 200))


@needs_int4
@pytest.mark.parametrize("tiles", [2, 4, 8])
def test_the_stand_in_packs_as_the_kernel_does(tiles):
    pairs = torch.randint(256, (24, 192), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    assert torch.equal(
        torch._convert_weight_to_int4pack(pairs.cuda(), tiles).cpu(), int4_stand_in.convert(pairs, tiles)
    )


@needs_int4
@pytest.mark.parametrize("dtype", ["auto", "float16"])
@pytest.mark.parametrize("case", FOUR_BITS)
def test_four_bits_stay_packed_under_graphs(case, dtype, tmp_path):
    method, recipe = FOUR_BITS[case]
    folder, plain = save_pair(tmp_path, recipe(), **HEADS)
    with closing(start(folder, "cuda", dtype=dtype)) as runner:
        assert runner.info.precision == f"int4 ({method}), {dtype.replace('auto', 'bfloat16')}"
        assert runner._graphs
        assert error_in_short_and_long_steps(runner, plain) < 0.1


@needs_int4
def test_the_load_never_takes_the_memory_of_the_widened_model(tmp_path):
    folder, _ = save_pair(tmp_path, compressed_int4(), hidden_size=1024, intermediate_size=1024, num_hidden_layers=32)
    for dtype in torch.float32, torch.bfloat16:  # cuBLAS takes its workspace at first use
        torch.nn.functional.linear(*torch.ones(2, 64, 64, dtype=dtype, device=GPU))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    load_model(Checkpoint(folder), EngineConfig(model=folder), GPU, 1)
    widened = 32 * 6 * 1024**2 * 2  # keys and values are half as wide as the other five matrices
    assert torch.cuda.max_memory_allocated() - before < widened / 2


@needs_fp8
@pytest.mark.parametrize(
    ("recipe", "family", "config", "source"),
    [
        (compressed_fp8, "llama", {}, "FP8 (compressed-tensors)"),
        (lambda: block_fp8((128, 128)), "llama", {}, "FP8"),
        (mxfp4, "gpt_oss", EXPERTS, "MXFP4"),
    ],
)
def test_small_floats_stay_packed_unless_the_hub_is_out_of_reach(recipe, family, config, source, tmp_path, caplog):
    folder, plain = save_pair(tmp_path, recipe(), family, **HEADS | config)
    with closing(start(folder, "cuda")) as runner:
        widened = "did not load from the hub" in caplog.text
        assert runner.info.precision == (f"bfloat16, widened from {source}" if widened else f"{source}, bfloat16")
        assert error_in_short_and_long_steps(runner, plain) < 0.4  # FP8 rounds the activations too


@pytest.mark.parametrize(
    ("recipe", "precision"),
    [
        pytest.param(compressed_int4, "int4 (compressed-tensors)", marks=needs_int4),
        pytest.param(compressed_fp8, "FP8 (compressed-tensors)", marks=needs_fp8),
    ],
)
def test_a_hybrid_stays_packed_under_graphs(recipe, precision, tmp_path):
    folder, plain = save_hybrid_pair(tmp_path, recipe(), **HEADS)
    runner = start(folder, "cuda")
    assert runner.info.precision == f"{precision}, bfloat16" and runner._graphs
    assert error_in_short_and_long_steps(runner, plain) < 0.5
