"""What we rely on in torch and transformers beyond their public interfaces. Run these before raising either cap."""

import copy
import platform

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoConfig, AutoModelForCausalLM, BloomForCausalLM, DistributedConfig, StableLmForCausalLM

from asyncspec.runners.torch import torch_internals, transformers_internals
from tests.runners.cpu.variants import MODELS


@pytest.fixture
def rank_0_of_2():
    """torch's fake backend stands in for the other rank."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="weights are packed only on x86")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_packed_weight_gives_the_product_of_the_plain_one(dtype):
    if dtype == torch.bfloat16 and not torch_internals.can_pack_weights(dtype):
        pytest.skip("this CPU lacks bfloat16")
    assert torch_internals.can_pack_weights(dtype)
    weight, bias, inputs = (torch.randint(-3, 4, shape).to(dtype) for shape in [(24, 16), (24,), (1, 5, 16)])
    packed = torch_internals.pack_weight(weight, 4)
    assert packed.is_mkldnn
    assert torch.equal(torch_internals.packed_linear(packed, bias, inputs), inputs @ weight.T + bias)


def test_aborting_needs_no_other_rank_and_leaves_no_group(rank_0_of_2):
    torch_internals.abort_process_groups()
    assert not dist.is_initialized()


def test_a_family_is_known_to_use_the_attention_interface_or_not():
    assert transformers_internals.uses_attention_interface(StableLmForCausalLM)
    assert not transformers_internals.uses_attention_interface(BloomForCausalLM)


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "qwen3_next"])
def test_a_gated_delta_net_has_no_weights_but_those_that_we_use(name):
    """test_hybrids.py compares what we compute from them."""
    family, settings = MODELS[name]
    with torch.device("meta"):
        layers = transformers_internals.delta_layers(
            AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **copy.deepcopy(settings)))
        )
    inputs = ["qkvz", "ba"] if name == "qwen3_next" else ["qkv", "z", "b", "a"]
    matrices = ["conv1d", "norm", "out_proj", *(f"in_proj_{each}" for each in inputs)]
    assert len(layers) == 3
    assert set(layers[0].module.state_dict()) == {"A_log", "dt_bias", *(f"{each}.weight" for each in matrices)}


def test_the_plain_delta_rule_is_below_every_wrapper_and_takes_a_chunk_size():
    code = transformers_internals.plain_delta_rule().__code__
    assert code.co_name == "torch_chunk_gated_delta_rule" and "chunk_size" in code.co_varnames


def test_a_sharded_load_makes_no_process_group_and_ignores_the_accelerator_of_the_build(
    rank_0_of_2, tiny_model, monkeypatch
):
    """Each further group would have a thread that polls."""
    monkeypatch.setattr(torch._C, "_get_accelerator", lambda: torch.device("cuda"))
    groups = dist.get_pg_count()
    with transformers_internals.one_axis_meshes(torch.device("cpu")):
        model = AutoModelForCausalLM.from_pretrained(tiny_model, distributed_config=DistributedConfig(tp_size=2))
    weight = model.model.layers[0].mlp.up_proj.weight
    assert isinstance(weight, DTensor)
    assert (weight.device.type, len(weight.to_local())) == ("cpu", len(weight) // 2)
    assert dist.get_pg_count() == groups
