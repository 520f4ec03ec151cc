"""A config is read whole, or refused by the name of a field."""

import dataclasses
import json
from pathlib import Path

import msgspec
import pytest
from transformers import CONFIG_MAPPING, PreTrainedConfig

from asyncspec.models.families.registry import FAMILIES, read_architecture
from asyncspec.models.overrides import overridden
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import UnsupportedError
from tests.runners.cpu.variants import LOCAL, LONGROPE, MROPE, RECURRENT, YARN

PHI_CODE = {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM", "AutoTokenizer": "Xenova/gpt-4o"}


@pytest.fixture
def read(variants):
    def read(name, changes, **settings):
        raw = json.loads((Path(variants(name)) / "config.json").read_text())
        return read_architecture(raw | changes, EngineConfig(model="", **settings))

    return read


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("llama", {"model_type": "gemma2"}, "model_type 'gemma2'"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ("llama", {"auto_map": PHI_CODE}, "auto_map"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"residual_multiplier": 0.2}, "residual_multiplier"),
        ("llama", {"clip_qkv": 8}, "clip_qkv"),
        ("llama", {"num_experts": 2}, "num_experts"),
        ("llama", {"layer_types": [LOCAL] * 2}, "layer_types"),
        ("llama", {"rope_parameters": YARN | {"factor": float("inf")}}, "factor"),
        ("gemma4", {"sliding_window_pattern": 2}, "sliding_window_pattern"),
        ("llama", {"zeta": 0.5}, "zeta"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 4}}, "rope_type 'dynamic'"),
        ("llama", {"rope_parameters": {"rope_type": "llama3"}}, "without its factors"),
        ("llama", {"rope_parameters": YARN | {"attn_factor": 0.9}}, "attn_factor"),
        ("llama", {"rope_parameters": {LOCAL: YARN}}, LOCAL),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads 3"),
        ("llama", {"head_dim": 15}, "head_dim 15"),
        ("llama", {"hidden_size": -1}, "hidden_size"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ("qwen3", {"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ("qwen3", {"layer_types": [LOCAL]}, "1 layer_types for 2 layers"),
        ("qwen3_moe", {"shared_expert_intermediate_size": 64}, "shared_expert_intermediate_size"),
        ("qwen3_5", {"layer_types": [LOCAL] * 4}, LOCAL),
        ("qwen3_5", {"layer_types": [RECURRENT]}, "1 layer_types for 4 layers"),
        ("qwen3_5", {"linear_num_key_heads": 3}, "linear_num_key_heads 3"),
        ("qwen3_5", {"hidden_act": "gelu_new"}, "hidden_act"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5_moe", {"mlp_only_layers": [1]}, "mlp_only_layers"),
        ("mixtral", {"num_experts_per_tok": 7}, "7 among 6"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("phi3", {"interpolate_factor": 2}, "interpolate_factor"),
        ("phi3 with longrope", {"rope_parameters": LONGROPE | {"long_mscale": 1.2}}, "long_mscale"),
        ("phi3 with longrope", {"rope_parameters": LONGROPE | {"short_factor": [1.0]}}, "without its factors"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 4}}}, "sliding_window"),
        ("gemma4", {"num_kv_shared_layers": 4}, "num_kv_shared_layers"),
    ],
)
def test_an_unimplemented_config_is_refused_by_name(name, changes, cause, read):
    with pytest.raises(UnsupportedError, match=cause):
        read(name, changes)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_family_knows_every_field_that_transformers_gives_it(model_type):
    """This fails when a release of transformers adds a field, which may be a new way to compute."""
    inert = {"initializer_range", "use_cache", "pretraining_tp", "output_router_logits", "router_aux_loss_coef"}
    inert |= {"attention_dropout", "resid_pdrop", "embd_pdrop", "router_jitter_noise"}
    inert |= {
        "bos_token_id",
        "eos_token_id",
        "pad_token_id",
        *(each.name for each in dataclasses.fields(PreTrainedConfig)),
    }
    refused = {"attn_logit_softcapping", "use_bidirectional_attention"} if model_type == "gemma3_text" else set()
    declared = {each.name for each in dataclasses.fields(CONFIG_MAPPING[model_type])}

    assert declared - inert - set(FAMILIES[model_type].__struct_fields__) == refused


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_family_has_the_defaults_of_transformers(model_type):
    theirs = {each.name: each.default for each in dataclasses.fields(CONFIG_MAPPING[model_type])}
    ours = {each.name: each.default for each in msgspec.structs.fields(FAMILIES[model_type]) if not each.required}

    assert {name: ours[name] for name in ours.keys() & theirs} == {name: theirs[name] for name in ours.keys() & theirs}


def test_notes_and_switches_that_are_off_change_nothing(read, caplog):
    notes = {"_name_or_path": "a", "unsloth_version": "2025.8", "transformers.js_config": {"a": 1}, "top_p": 0.9}
    notes |= {"rope_interleaved": False, "use_mrope": False, "sliding_window": None, "max_sequence_length": 2048}
    notes |= {"hidden_dropout_prob": 0.1, "init_std": 0.02, "num_experts": 1, "layer_types": ["full_attention"] * 2}

    assert read("qwen3_moe", {"use_qk_norm": True}) == read("qwen3_moe", {})
    assert read("llama", notes) == read("llama", {})
    assert not caplog.text
    assert read("llama", {"trained_by": "Ada"}) == read("llama", {})
    assert "'trained_by'" in caplog.text


def test_the_fields_that_published_hybrids_add_change_nothing(read, caplog):
    added = {"attn_output_gate": True, "output_gate_type": "swish", "mamba_ssm_dtype": "float32", "mlp_only_layers": []}
    added |= {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False, "full_attention_interval": 2}
    older = {"layer_types": None, "full_attention_interval": 4, "use_sliding_window": False, "rope_scaling": None}
    older |= {"rope_parameters": None, "rope_theta": 10000, "partial_rotary_factor": 0.25}

    assert read("qwen3_5", added) == read("qwen3_5", {})
    assert read("qwen3_next", older) == read("qwen3_next", {})
    assert not caplog.text


@pytest.mark.parametrize(("outer", "inner"), [(True, None), (True, False), (False, True)])
def test_a_multimodal_config_may_tie_the_head_in_either_place(outer, inner, read):
    changes = {"tie_word_embeddings": outer, "text_config": {"tie_word_embeddings": inner}}

    assert read("qwen3_5 with vision", changes).tied


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("multimodal", [False, True])
def test_an_override_reaches_the_language_model_wherever_it_is_given(multimodal, nested):
    def architecture(fields, overrides):
        raw = {"model_type": "qwen3_5", "text_config": fields} if multimodal else fields
        return read_architecture(overridden(raw, overrides), EngineConfig(model=""))

    text = {"model_type": "qwen3_5_text", "rope_parameters": MROPE, "max_position_embeddings": 256}
    longer = {"rope_parameters": MROPE | YARN, "max_position_embeddings": 1024}

    given = architecture(text, {"text_config": longer} if nested else longer)
    assert given == architecture(text | longer, {}) != architecture(text, {})


def test_the_copy_of_the_code_that_phi3_carries_counts_only_when_it_is_trusted(read):
    assert read("phi3", {"auto_map": PHI_CODE}) == read("phi3", {})
    with pytest.raises(UnsupportedError, match="auto_map"):
        read("phi3", {"auto_map": PHI_CODE}, trust_remote_code=True)


def test_a_window_that_no_sequence_can_exceed_is_no_window(read):
    assert [read("mistral", {}, max_model_len=length).window for length in (None, 22, 21)] == [21, 21, None]


def test_yarn_allows_a_context_up_to_its_stretch(read):
    lengths = [
        read("yarn", {"max_position_embeddings": 256}, max_model_len=each).max_positions for each in (None, 900, 5000)
    ]

    assert lengths == [256, 900, 1024]
