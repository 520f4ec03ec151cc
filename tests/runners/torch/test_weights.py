"""Quantized checkpoints against their own libraries' widening, and what the summary says of them."""

import sys
from contextlib import closing
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, modeling_utils
from transformers.integrations import hub_kernels
from transformers.integrations.mxfp4 import Mxfp4GptOssExperts

from asyncspec.models.checkpoint import Checkpoint
from asyncspec.models.gguf.checkpoint import GgufCheckpoint
from asyncspec.runners.torch import model, ranks
from asyncspec.runners.torch.weights import int4, quantization, reading
from asyncspec.runners.torch.weights.precision import describe_weights
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import StartupError
from tests.runners.cpu.helpers import copy_model
from tests.runners.cpu.variants import HYBRID_EXPERTS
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
from tests.runners.torch.stand_ins import Graph
from tests.weights.gguf_files import tiny_llama, widened, write_gguf
from tests.weights.test_quantized import SIZES, awq, gptq

CPU = torch.device("cpu")
SEES_A_GPU = "transformers.quantizers.quantizer_finegrained_fp8.is_torch_xpu_available"
EXACT, ROUNDED = 1e-4, 0.04  # in logprobs: of float32, and of bfloat16


@pytest.fixture
def kernel(monkeypatch):
    int4_stand_in.install(monkeypatch)


def load(folder, device=CPU, **settings):
    """The model and its description, without a runner."""
    checkpoint = Checkpoint(folder) if Path(folder).is_dir() else GgufCheckpoint(folder)
    loaded, _ = model.load_model(checkpoint, EngineConfig(model=folder, **settings), device, 1)
    return loaded, *describe_weights(loaded, checkpoint)


@pytest.mark.parametrize("case", FOUR_BITS)
def test_four_bits_stay_packed_where_there_is_a_kernel_and_are_widened_elsewhere(case, tmp_path, monkeypatch, caplog):
    method, recipe = FOUR_BITS[case]
    folder, plain = save_pair(tmp_path, recipe(), attention_bias=case == "awq")
    wide = start(folder)
    assert wide.info.precision == f"float32, widened from int4 ({method})"
    assert error_of(wide, plain) < EXACT
    assert "widened to full size in memory, because to stay packed they need a GPU" in caplog.text

    caplog.clear()
    int4_stand_in.install(monkeypatch)
    runner = start(folder, dtype="bfloat16")
    assert runner.info.precision == f"int4 ({method}), bfloat16"
    assert error_of(runner, plain) < ROUNDED
    assert "widened" not in caplog.text
    projections = sum(
        weight.numel() for name, weight in load_file(f"{plain}/model.safetensors").items() if "proj" in name
    )
    others = wide.info.weight_bytes // 2 - 2 * projections
    assert 4 < 8 * (runner.info.weight_bytes - others) / projections < 5.5  # bits for each weight


def random_groups(outputs, count, size, shuffled=False):
    torch.manual_seed(0)
    levels, zeros = (torch.randint(16, (outputs, count, last), dtype=torch.uint8) for last in (size, 1))
    scales = 2.0 ** torch.randint(-8, -4, zeros.shape)  # powers of two, so that bfloat16 holds each weight exactly
    return int4.Groups(levels, scales, zeros, torch.randperm(count * size) if shuffled else None)


@pytest.mark.parametrize(("count", "size", "shuffled"), [(3, 32, True), (3, 64, False), (2, 256, False)])
def test_few_rows_take_the_kernel_and_many_a_dense_product(count, size, shuffled, kernel, monkeypatch):
    groups, bias = random_groups(48, count, size, shuffled), torch.nn.Parameter(torch.randn(48).half(), False)
    layer, counts = int4.Int4Linear(groups, bias), []
    assert torch.equal(layer.weight.float(), groups.widened())

    def counting(rows, *rest):
        counts.append(len(rows))
        return int4_stand_in.multiply(rows, *rest)

    monkeypatch.setattr(torch, "_weight_int4pack_mm", counting)
    for rows in 0, 1, 8, 128, 129, 2000:
        inputs = torch.randn(1, rows, 2 * count * size).half()[..., ::2]
        expected = (inputs.float() @ groups.widened().T + bias).half()
        torch.testing.assert_close(layer(inputs), expected, atol=0.05, rtol=0.02)
    assert counts == [1, 8, 128]


@pytest.mark.parametrize("rows", [4, 200])
def test_a_packed_layer_can_be_captured_in_a_graph(rows, kernel):
    layer, inputs = int4.Int4Linear(random_groups(16, 2, 32, shuffled=True), None), torch.zeros(rows, 64).bfloat16()
    with Graph() as graph:
        outputs = layer(inputs)
    inputs.normal_()
    graph.replay()
    assert outputs.any() and torch.equal(outputs, layer(inputs))


def refusing(*arguments):
    raise RuntimeError("not available for build")


def mistaking_the_offsets(rows, words, size, factors):
    return int4_stand_in.multiply(rows, words, size, factors * torch.tensor([1, -1]))


@pytest.mark.parametrize("fault", ["refusal", "offsets", "layout"])
def test_a_kernel_that_fails_its_trial_is_not_used(fault, kernel, tmp_path, monkeypatch, caplog):
    if fault == "layout":  # the kernel is right, but our widening for many rows would not be
        places = int4_stand_in.places
        monkeypatch.setattr(int4_stand_in, "places", lambda *sizes: places(*sizes).flip(-1))
    else:
        monkeypatch.setattr(torch, "_weight_int4pack_mm", refusing if fault == "refusal" else mistaking_the_offsets)
    folder, plain = save_pair(tmp_path, gptq(shuffled=True), num_hidden_layers=1)
    runner = start(folder, dtype="bfloat16")
    assert runner.info.precision == "bfloat16, widened from int4 (GPTQ)"
    assert error_of(runner, plain) < ROUNDED
    assert "failed its trial on 7 of them" in caplog.text


def test_a_weight_that_stays_packed_is_neither_widened_nor_given_room_by_transformers(kernel, tmp_path, monkeypatch):
    folder, _ = save_pair(tmp_path, awq(32))
    sizes, pack = [], reading._pack

    def measuring(loaded, tensors):
        sizes.extend(loaded.get_submodule(name).weight.untyped_storage().nbytes() for name in tensors)
        pack(loaded, tensors)

    monkeypatch.setattr(reading, "_pack", measuring)
    monkeypatch.setattr(modeling_utils, "caching_allocator_warmup", refusing)
    checkpoint, options = Checkpoint(folder), {"device_map": CPU, "dtype": torch.bfloat16, "output_loading_info": True}
    reading.load(checkpoint, AutoConfig.from_pretrained(folder), options, CPU)
    assert sizes == [2] * 14
    with pytest.raises(RuntimeError, match="not available"):  # so that is still how transformers takes the room
        type(load(folder)[0]).from_pretrained(tmp_path / "plain", **options)


def test_experts_are_widened_beside_packed_attention(kernel, tmp_path):
    folder, plain = save_pair(tmp_path, compressed_int4(symmetric=False), "mixtral", **EXPERTS)
    runner = start(folder, dtype="bfloat16")
    assert runner.info.precision == "int4 (compressed-tensors), bfloat16; experts widened"
    assert error_of(runner, plain) < ROUNDED


def test_experts_that_were_never_quantized_are_not_said_to_be_widened(kernel, tmp_path):
    folder, _ = save_pair(tmp_path, (*awq(32), ("proj.weight",)), "mixtral", **EXPERTS)
    assert load(folder, dtype="bfloat16")[1] == "int4 (AWQ), bfloat16"


def test_a_shape_that_the_kernel_refuses_and_the_head_are_widened(kernel, tmp_path):
    (settings, fine), (_, coarse) = gptq(group=16), gptq()

    def quantize(outputs, inputs):
        return (fine if inputs == SIZES["intermediate_size"] else coarse)(outputs, inputs)

    folder, plain = save_pair(tmp_path, (settings, quantize, ("proj.weight", "lm_head.weight")))
    runner = start(folder, dtype="float16")
    assert runner.info.precision == "int4 (GPTQ), float16; 3 matrices widened"
    assert error_of(runner, plain) < ROUNDED


def test_the_text_model_of_a_multimodal_checkpoint_is_packed(kernel, tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = {
        "text_config": SIZES | {"head_dim": 32},
        "vision_config": vision | {"image_size": 32, "vision_use_head": False},
    }
    folder, plain = save_pair(tmp_path, compressed_int4(), "gemma3", mm_tokens_per_image=4, **config)
    runner = start(folder, dtype="bfloat16")
    assert runner.info.precision == "int4 (compressed-tensors), bfloat16"
    assert error_of(runner, plain) < ROUNDED


def test_a_hybrid_stays_packed_in_four_bits_and_in_fp8(kernel, tmp_path, monkeypatch):
    folder, plain = save_hybrid_pair(tmp_path / "int4", compressed_int4())
    runner = start(folder, dtype="bfloat16")
    assert runner.info.precision == "int4 (compressed-tensors), bfloat16"
    assert error_of(runner, plain) < 2 * ROUNDED

    monkeypatch.setattr(quantization, "has_fp8_kernels", lambda device: True)
    monkeypatch.setattr(torch.xpu, "is_available", lambda: True)
    folder, plain = save_hybrid_pair(tmp_path / "fp8", compressed_fp8())
    runner = start(folder)
    assert runner.info.precision == "FP8 (compressed-tensors), float32"
    assert error_of(runner, plain) < 0.3  # activations are 8-bit too


@pytest.mark.parametrize(
    ("bits", "settings", "cause"),
    [
        (4, {"dtype": "float32"}, "other than float32"),
        (4, {"quantization": "none"}, "other than none"),
        (8, {}, "four"),
    ],
)
def test_what_else_widens_says_why(bits, settings, cause, kernel, tmp_path, caplog):
    assert load(save_pair(tmp_path, gptq(bits))[0], **settings)[1] == f"float32, widened from int{bits} (GPTQ)"
    assert cause in caplog.text


@pytest.mark.slow
def test_two_ranks_widen_their_shares_of_experts_and_recurrent_layers(kernel, tmp_path, caplog):
    experts = {"num_experts": 2, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
    config = HYBRID_EXPERTS | experts | {"linear_value_head_dim": 32}
    folder, plain = save_pair(tmp_path, gptq(shuffled=True), "qwen3_next", **config)
    with closing(start(folder, tensor_parallel_size=2)) as runner:
        assert runner.info.precision == "float32, widened from int4 (GPTQ)"
        assert error_of(runner, plain) < EXACT
    assert "tensor_parallel_size of 1" in caplog.text


@pytest.mark.parametrize(
    ("recipe", "family", "config", "source"),
    [
        (compressed_fp8, "llama", {}, "FP8 (compressed-tensors)"),
        (block_fp8, "mixtral", EXPERTS, "FP8"),
        (mxfp4, "gpt_oss", EXPERTS | {"head_dim": 16}, "MXFP4"),
    ],
)
def test_small_floats_are_widened_on_the_cpu_with_a_warning(
    recipe, family, config, source, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(SEES_A_GPU, lambda: True)  # by itself, transformers would then keep FP8
    folder, plain = save_pair(tmp_path, recipe(), family, **config)
    runner = start(folder)
    assert runner.info.precision == f"float32, widened from {source}"
    assert error_of(runner, plain) < EXACT
    assert "widened to full size" in caplog.text


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_fp8_stays_8_bit_where_there_are_kernels_for_it(tmp_path, monkeypatch, size):
    """torch's CPU form of the scaled product stands in for the GPU's. Activations are 8-bit too, hence the error."""
    monkeypatch.setattr(quantization, "has_fp8_kernels", lambda device: True)
    monkeypatch.setattr(torch.xpu, "is_available", lambda: True)  # the check of transformers that is least entangled
    likewise = (
        "import torch, asyncspec.runners.torch.weights.quantization as q; "
        "q.has_fp8_kernels = torch.xpu.is_available = lambda *_: 1"
    )
    monkeypatch.setattr(ranks, "_PROGRAM", f"{likewise}; {ranks._PROGRAM}")
    folder, plain = save_pair(tmp_path, compressed_fp8())
    with closing(start(folder, tensor_parallel_size=size)) as runner:
        assert runner.info.precision == "FP8 (compressed-tensors), float32"
        assert error_of(runner, plain) < 0.15
        weight = getattr(runner, "_local", runner)._model.model.layers[0].mlp.up_proj.weight
        assert (weight.dtype, len(weight)) == (torch.float8_e4m3fn, SIZES["intermediate_size"] // size)


@pytest.mark.parametrize(
    ("recipe", "precision"),
    [(compressed_fp8, "FP8 (compressed-tensors), float32; experts widened"), (block_fp8, "FP8, float32")],
)
def test_the_summary_follows_what_transformers_does_with_fp8_experts(recipe, precision, tmp_path, monkeypatch):
    monkeypatch.setattr(quantization, "has_fp8_kernels", lambda device: True)
    monkeypatch.setattr(quantization, "_why_no_hub_kernels", lambda method, device: None)
    monkeypatch.setattr(torch.xpu, "is_available", lambda: True)
    monkeypatch.setattr(SEES_A_GPU, lambda: True)
    assert load(save_pair(tmp_path, recipe(), "mixtral", **EXPERTS)[0])[1] == precision


@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
@pytest.mark.parametrize("reachable", [True, False])
def test_a_gpu_widens_what_needs_kernels_that_the_hub_does_not_give(method, reachable, monkeypatch, caplog):
    def get_kernel(name, **options):
        if not reachable:
            raise ConnectionError(f"no {name}")
        return SimpleNamespace(matmul_2d=1, matmul_batched=1, matmul_grouped=1)

    monkeypatch.setattr(hub_kernels, "get_kernel", get_kernel)
    monkeypatch.setitem(hub_kernels._KERNEL_MODULE_MAPPING, "finegrained-fp8", None)
    monkeypatch.setattr("transformers.integrations.finegrained_fp8._FINEGRAINED_FP8", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    settings = {"quant_method": method}
    quantization._configure(settings, torch.device("cuda"), readable=False)
    assert settings.get("dequantize", False) != reachable
    assert ("did not load from the hub (no kernels-community/" in caplog.text) != reachable


def test_packed_mxfp4_experts_are_seen_and_counted_although_they_are_not_parameters(tmp_path):
    folder, _ = save_pair(tmp_path, mxfp4(), "gpt_oss", **EXPERTS, head_dim=16)
    loaded = load(folder)[0]
    for layer in loaded.model.layers:  # as transformers leaves them on a GPU
        experts = layer.mlp.experts = Mxfp4GptOssExperts(loaded.config)
        del experts.gate_up_proj, experts.down_proj
        experts.down_proj_precision_config = object()
    in_file = sum(tensor.nbytes for tensor in load_file(f"{folder}/model.safetensors").values())
    assert describe_weights(loaded, Checkpoint(folder)) == ("MXFP4, float32", in_file)


def test_a_gguf_file_is_said_to_be_widened_only_if_it_is_quantized(tmp_path):
    metadata, tensors = tiny_llama("Q4_K")
    assert load(str(write_gguf(tmp_path / "a.gguf", metadata, tensors)))[1] == "float32, widened from GGUF Q4_K"
    assert load(str(write_gguf(tmp_path / "b.gguf", metadata, widened(tensors))))[1] == "float32"


@pytest.mark.parametrize(
    ("settings", "package"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "awq", "version": "gemv"}, "gptqmodel"),
        ({"quant_method": "gptq", "bits": 3}, "optimum"),
    ],
)
def test_a_missing_package_is_named_before_the_weights_are_fetched(
    settings, package, tiny_model, tmp_path, monkeypatch
):
    if find_spec(package):
        pytest.skip("it is installed")
    monkeypatch.setattr(Checkpoint, "fetch_for_transformers", refusing)
    with pytest.raises(StartupError, match=f"pip install.* {package}"):
        start(str(copy_model(tiny_model, tmp_path, quantization_config=settings)))


def test_gptqmodel_serves_if_it_is_installed(tmp_path, monkeypatch):
    checkpoint, config = Checkpoint(save_pair(tmp_path, awq(32))[0]), EngineConfig(model="")
    assert quantization._can_read(checkpoint, config)
    monkeypatch.setitem(sys.modules, "gptqmodel", SimpleNamespace(__spec__=ModuleSpec("gptqmodel", None)))
    assert not quantization._can_read(checkpoint, config)


def test_files_that_our_readers_refuse_are_left_to_transformers(tmp_path, caplog):
    folder, plain = save_pair(tmp_path, compressed_int4())
    path = f"{folder}/model.safetensors"
    save_file({name: each.int() if "shape" in name else each.clone() for name, each in load_file(path).items()}, path)
    runner = start(folder)
    assert "left to transformers" in caplog.text
    assert runner.info.precision == "float32, widened from int4 (compressed-tensors)"
    assert error_of(runner, plain) < 0.01


def test_a_method_whose_scales_transformers_would_ignore_is_refused(tmp_path):
    with pytest.raises(StartupError, match=r"layers\.0\.mlp\.down_proj\.weight_scale_inv would be ignored"):
        start(save_pair(tmp_path, ({"quant_method": "modelopt"}, block_fp8()[1]))[0])


def test_a_config_does_not_make_plain_weights_quantized(tiny_model, tmp_path):
    folder = copy_model(tiny_model, tmp_path, quantization_config={"quant_method": "unknown"})
    assert load(str(folder))[1:] == load(tiny_model)[1:]


def test_scales_beside_weights_that_are_already_wide_do_no_harm(tmp_path):
    def quantize(outputs, inputs):
        weight = torch.randn(outputs, inputs) * 0.05
        return {"weight": weight, "weight_scale": torch.rand(outputs, 1)}, weight

    folder, plain = save_pair(tmp_path, (compressed_fp8()[0] | {"format": "dense"}, quantize))
    runner = start(folder)
    assert runner.info.precision == "float32"
    assert error_of(runner, plain) < EXACT
