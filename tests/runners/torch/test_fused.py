"""The fused pass against transformers' own, and the models that it must leave to transformers."""

import logging
import weakref
from contextlib import closing

import pytest
import torch
from torch import nn
from transformers.models.llama import modeling_llama

from asyncspec.runners.torch import runner as runner_module
from asyncspec.runners.torch.flashinfer.operators import FLASHINFER
from asyncspec.runners.torch.fused.projections import Projections
from asyncspec.runners.torch.operators import PLAIN
from tests.models import save_tiny_model
from tests.runners.torch.driving import GEMMA, dense_logprobs, paged_logprobs, random_texts, start

LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.1, "logits_scaling": 3.0}
FUSED = {
    "llama": {"rope_parameters": LLAMA_3_ROPE, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 20, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
    "qwen2": {"rope_parameters": YARN},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "mlp_only_layers": [0]},
    "phi3": {"partial_rotary_factor": 0.75},
    "smollm3": {"no_rope_layers": [1, 0]},
    "gemma2": GEMMA,
    "gemma3_text": {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]},
    "granitemoe": GRANITE | {"num_local_experts": 2, "num_experts_per_tok": 2},
}
HEADS_OF_64 = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}


@pytest.fixture(scope="module", params=FUSED)
def folder(request, tmp_path_factory):
    settings = FUSED[request.param] | HEADS_OF_64 | {"initializer_range": 0.1}
    return save_tiny_model(tmp_path_factory.mktemp(request.param), request.param, **settings)


def assert_equals_transformers(runner, folder, tolerance=2e-4):
    texts = random_texts((40, 19, 5))
    found = paged_logprobs(runner, texts, chunks=(1, 5, 19))
    torch.testing.assert_close(found, dense_logprobs(folder, texts), atol=tolerance, rtol=0)


def test_plain_operators_equal_transformers(folder):
    runner = start(folder)
    assert runner._forward._decoder.operators == PLAIN
    assert_equals_transformers(runner, folder)


@pytest.mark.slow
def test_flashinfers_operators_equal_transformers(gpu_stand_ins, folder, caplog):
    runner = start(folder, dtype="float16", max_num_batched_tokens=8)
    assert runner._forward._decoder.operators == FLASHINFER and not caplog.text
    assert_equals_transformers(runner, folder, 0.03)


FAR_SCALING = YARN | {"llama_4_scaling_beta": 0.1, "mscale": 1.0, "mscale_all_dim": 1.0}


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("olmo2", {}, "lacks the part input_layernorm"),
        ("stablelm", {}, "LayerNorm is not an RMS norm"),
        ("llama", {"clip_qkv": 8.0}, "clamps values"),
        ("helium", {"head_dim": 16}, "differed"),  # the same parts, but RoPE turns neighbouring elements
        ("ministral3", {"rope_parameters": FAR_SCALING}, "differed"),  # it scales the queries of far positions only
    ],
)
def test_another_structure_keeps_transformers_code_and_says_why(tmp_path, caplog, family, settings, reason):
    caplog.set_level(logging.INFO)
    folder = save_tiny_model(tmp_path, family, **settings)
    runner = start(folder)
    assert not runner._forward._decoder and reason in caplog.text
    assert_equals_transformers(runner, folder)


@pytest.mark.parametrize("part", ["LlamaMLP", "LlamaDecoderLayer"])
def test_the_trial_notices_a_change_of_a_tenth_even_in_bfloat16(tiny_model, monkeypatch, caplog, part):
    caplog.set_level(logging.INFO)
    assert start(tiny_model, dtype="bfloat16")._forward._decoder
    forward = getattr(modeling_llama, part).forward
    monkeypatch.setattr(
        getattr(modeling_llama, part), "forward", lambda *given, **named: forward(*given, **named) * 1.1
    )
    assert not start(tiny_model, dtype="bfloat16")._forward._decoder
    assert "differed from it in a trial" in caplog.text


def test_a_head_that_we_cannot_repeat_is_left_inside_transformers_code(tiny_model, monkeypatch):
    forward = modeling_llama.LlamaForCausalLM.forward

    def bent(*arguments, **options):
        output = forward(*arguments, **options)
        output.logits.clamp_(max=1)
        return output

    monkeypatch.setattr(modeling_llama.LlamaForCausalLM, "forward", bent)
    assert_equals_transformers(start(tiny_model), tiny_model)


class Opaque(nn.Module):
    """A linear layer with no `weight`, as a packed one may be."""

    def __init__(self, linear):
        super().__init__()
        self.register_buffer("transposed", linear.weight.T.clone())

    def forward(self, inputs):
        return inputs @ self.transposed


def test_layers_that_are_not_plain_are_called_apart_and_the_rest_is_fused(tiny_model, monkeypatch):
    load = runner_module.load_model

    def load_some_packed(*arguments):
        loaded = load(*arguments)
        first, second = loaded[0].model.layers
        for owner, name in (first.self_attn, "k_proj"), (first.self_attn, "o_proj"), (second.mlp, "gate_proj"):
            setattr(owner, name, Opaque(getattr(owner, name)))
        return loaded

    monkeypatch.setattr(runner_module, "load_model", load_some_packed)
    runner = start(tiny_model)
    joined = [name for name, _ in runner._model.model.layers.named_modules() if "joined" in name]
    assert runner._forward._decoder and joined == ["0.mlp.joined_proj", "1.self_attn.joined_proj"]
    assert_equals_transformers(runner, tiny_model)


def test_a_layer_whose_call_was_wrapped_is_not_joined():
    owner, inputs = nn.ModuleDict({name: nn.Linear(4, 3) for name in "ab"}), torch.linspace(-2, 2, 8).view(2, 4)
    owner.b.register_forward_pre_hook(lambda module, arguments: arguments[0].mul(4).floor() / 5)
    projections = Projections(owner, "a", "b")
    expected = projections(inputs)
    projections.join(torch.float32)
    assert torch.equal(projections(inputs), expected)


def test_each_layers_weights_are_freed_before_the_next_is_joined(tiny_model, monkeypatch):
    join, old_weights = Projections.join, []

    def watched(self, dtype):
        old_weights.extend(weakref.ref(part.weight.untyped_storage()) for part in self._parts)
        join(self, dtype)
        assert not any(weight() is not None for weight in old_weights)

    monkeypatch.setattr(Projections, "join", watched)
    start(tiny_model)
    assert len(old_weights) == 2 * 5


@pytest.mark.slow
def test_two_ranks_join_their_own_shares(tmp_path):
    folder = save_tiny_model(tmp_path, "qwen3", head_dim=16, attention_bias=True)
    with closing(start(folder, tensor_parallel_size=2)) as runner:
        block = runner._local._model.model.layers[0]
        assert [len(part.joined_proj.weight) for part in (block.self_attn, block.mlp)] == [(64 + 32 + 32) // 2, 160]
        assert_equals_transformers(runner, folder)
