"""The config.json that a GGUF file's metadata stands for, as llama.cpp reads that metadata."""

import re
from typing import Annotated, Any

from msgspec import Meta

from asyncspec.models.gguf.model import REQUIRED, GgufModel
from asyncspec.types.errors import StartupError

# llama.cpp's name for each of our families. Its "llama" is Mistral and Mixtral too.
MODEL_TYPES = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gpt-oss": "gpt_oss",
    "granite": "granite",
    "granitemoe": "granitemoe",
    "llama": "llama",
    "phi3": "phi3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "qwen3moe": "qwen3_moe",
    "qwen3next": "qwen3_next",
    "smollm3": "smollm3",
}
_HYBRIDS = ["qwen35", "qwen35moe", "qwen3next"]
_RENAMED = {
    "attention.causal": "is_causal",
    "attention.scale": "attention_multiplier",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.sliding_window": "sliding_window",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "embedding_scale": "embedding_multiplier",
    "final_logit_softcapping": "final_logit_softcapping",
    "logit_scale": "logits_scaling",
    "residual_scale": "residual_multiplier",
}
# The tensors' shapes state these too, or llama.cpp ignores them.
_REDUNDANT = [
    *("vocab_size", "attention.value_length", "attention.value_length_swa", "rope.scaling.yarn_attn_factor"),
    *("use_parallel_residual", "tensor_data_layout"),
]
# Ollama's own engine has a dialect, which leaves out settings that it knows by the model's size.
_OLLAMA_KEYS = re.compile(r"gptoss\..*|gemma\d\.(mm|vision|rope\.global)\..*|qwen35(moe)?\.ssm\.v_head_reordered")
_Small = Annotated[int, Meta(gt=0, le=4096)]
_PerLayer = Annotated[list[int], Meta(min_length=1)]
Config = dict[str, Any]


class _Keys:
    """The architecture's keys. Those that nothing takes are left for the family, which refuses any that may matter."""

    def __init__(self, model: GgufModel, architecture: str) -> None:
        self.model, self.architecture = model, architecture
        prefix = f"{architecture}."
        self.left = {key.removeprefix(prefix): value for key, value in model.metadata.items() if key.startswith(prefix)}

    def take(self, key: str, kind: Any, default: Any = REQUIRED) -> Any:
        self.left.pop(key, None)
        return self.model.get(f"{self.architecture}.{key}", kind, default)


def read_config(model: GgufModel) -> Config:
    architecture = model.get("general.architecture", str)
    if any(map(_OLLAMA_KEYS.fullmatch, model.metadata)):
        raise StartupError(
            f"{model.paths[0].name} is in the dialect of Ollama's own engine; use a file of this model for llama.cpp."
        )
    if any(key.startswith("prism.hadamard.") for key in model.metadata):
        raise model.inconsistent("its weights need rotated inputs (prism.hadamard), which no runner here gives them")
    vocabulary = {"vocab_size": model.entry("token_embd.weight").shape[0]}
    if architecture not in MODEL_TYPES:
        return {"model_type": architecture} | vocabulary
    keys = _Keys(model, architecture)
    hidden, heads = keys.take("embedding_length", int), keys.take("attention.head_count", _Small)
    guessing = keys.take("nextn_predict_layers", Annotated[int, Meta(ge=0)], 0)  # the last blocks, which are not read
    sized = "expert_feed_forward_length" in keys.left and architecture in _HYBRIDS  # it may have no dense layer's size
    config: dict[str, Any] = vocabulary | {
        "model_type": MODEL_TYPES[architecture],
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_hidden_layers": keys.take("block_count", _Small) - guessing,
        "num_key_value_heads": keys.take("attention.head_count_kv", int | _PerLayer, heads),
        "intermediate_size": keys.take("feed_forward_length", int | _PerLayer, hidden if sized else REQUIRED),
        "head_dim": keys.take("attention.key_length", _Small, min(hidden // heads, 4096)),
        "max_position_embeddings": keys.take("context_length", int),
        "rms_norm_eps": keys.take("attention.layer_norm_rms_epsilon", float),
        "tie_word_embeddings": "output.weight" not in model.entries,
    }
    model.entry(f"blk.{config['num_hidden_layers'] - 1}.attn_norm.weight")
    config |= _rope(keys, config)
    config |= _experts(keys, config)
    if particular := _PARTICULAR.get(architecture):
        config |= particular(keys, config)
    return config | {_RENAMED.get(key, key): value for key, value in keys.left.items() if key not in _REDUNDANT}


def for_transformers(config: Config) -> Config:
    """Without what is unset, and with each RoPE in the form that transformers wants."""
    original = config["original_max_position_embeddings"] or config["max_position_embeddings"]

    def complete(rope: Config) -> Config:
        if "rope_theta" not in rope:
            return {kind: complete(each) for kind, each in rope.items()}
        stated = {name: value for name, value in rope.items() if value is not None}
        return {"rope_type": "default", "original_max_position_embeddings": original} | stated

    fields = {name: value for name, value in config.items() if value is not None and name != "model_type"}
    window = config.get("sliding_window") or None  # in a file, 0 means none
    return fields | {"rope_parameters": complete(config["rope_parameters"]), "sliding_window": window}


def _rope(keys: _Keys, config: Config) -> Config:
    head_dim = max(1, config["head_dim"])
    rotated = keys.take("rope.dimension_count", int, head_dim)
    kind = keys.take("rope.scaling.type", str, "linear")
    factor = keys.take("rope.scaling.factor", float, keys.take("rope.scale_linear", float, 0))  # its older name
    original = keys.take("rope.scaling.original_context_length", int, None)
    rope = {
        "rope_type": "default" if kind == "none" or not factor else kind,
        "rope_theta": keys.take("rope.freq_base", float, 10000.0),
        "partial_rotary_factor": 1.0 if rotated == head_dim else (rotated + 0.5) / head_dim,  # it is rounded down
        "factor": factor or None,
        "truncate": keys.take("rope.scaling.yarn_truncate", bool, keys.architecture != "gpt-oss"),
        "beta_fast": keys.take("rope.scaling.yarn_beta_fast", float, None),
        "beta_slow": keys.take("rope.scaling.yarn_beta_slow", float, None),
    }
    # LongRoPE's tables of divisors are tensors. Llama 3's scaling and Gemma 4's partial rotation are one such table.
    names = [f"rope_{name}.weight" for name in ("freqs", "factors_short", "factors_long")]
    with keys.model.open_tensors([name for name in names if name in keys.model.entries]) as tensors:
        tables = [
            tensor.floats(0, 1)[0].clip(max=1e29).tolist() for tensor in tensors.values() if tensor.shape[1:] == ()
        ]
    if tables and rope["rope_type"] in ("default", "longrope"):
        scale = keys.take("rope.scaling.attn_factor", float, 1.0)
        rope |= {
            "rope_type": "longrope",
            "short_factor": tables[0],
            "long_factor": tables[-1],
            "attention_factor": scale,
        }
        original = original if tables[1:] else None
    elif keys.left.get("rope.scaling.attn_factor") == 1 and not tensors:
        del keys.left["rope.scaling.attn_factor"]
    elif tensors:
        raise keys.model.inconsistent(f"{min(tensors)} does not fit its rope.scaling.type")
    unrotated = not keys.take("rope.scaling.finetuned", bool, True) and keys.architecture == "granite"
    return {
        "rope_parameters": rope,
        "original_max_position_embeddings": original,
        "position_embedding_type": unrotated and "nope",
    }


def _experts(keys: _Keys, config: Config) -> Config:
    if not (count := keys.take("expert_count", int, 0)):
        return {}
    routers = (keys.model.entries.get(f"blk.{i}.ffn_gate_inp.weight") for i in range(config["num_hidden_layers"]))
    if not all(router and router.shape[0] == count for router in routers):
        raise keys.model.inconsistent(f"its routers are not for {count} experts")
    chosen, size = keys.take("expert_used_count", _Small), keys.take("expert_feed_forward_length", int, None)
    if keys.architecture == "gemma4":
        return {"enable_moe_block": True, "num_experts": count, "top_k_experts": chosen, "moe_intermediate_size": size}
    if keys.architecture in _HYBRIDS:
        shared = keys.take("expert_shared_feed_forward_length", int, config["intermediate_size"])
        sizes = {"moe_intermediate_size": size, "shared_expert_intermediate_size": shared}
        return sizes | {"num_experts": count, "num_experts_per_tok": chosen}
    fields = {"num_local_experts": count, "num_experts_per_tok": chosen}
    if keys.architecture == "qwen3moe":
        return fields | {"moe_intermediate_size": size, "norm_topk_prob": True}
    return fields | ({"model_type": "mixtral"} if keys.architecture == "llama" else {})


def _gemma(keys: _Keys, config: Config) -> Config:
    local = {"rope_theta": keys.take("rope.freq_base_swa", float, 10000.0)}
    ropes = {"full_attention": config["rope_parameters"], "sliding_attention": local}
    pattern = keys.take("attention.sliding_window_pattern", _Small | list[bool], 6)
    if isinstance(pattern, int):
        pattern = [(index + 1) % pattern != 0 for index in range(config["num_hidden_layers"])]
    slides = "attention.sliding_window" in keys.left
    kinds = ["sliding_attention" if slides and each else "full_attention" for each in pattern]
    return {"rope_parameters": ropes, "layer_types": kinds}


def _gemma3(keys: _Keys, config: Config) -> Config:
    """The file does not state the scale of the scores. Only the 27B model, of 62 layers, has its own."""
    own = config["hidden_size"] // config["num_attention_heads"]
    return _gemma(keys, config) | {
        "query_pre_attn_scalar": own if config["num_hidden_layers"] == 62 else config["head_dim"]
    }


def _gemma4(keys: _Keys, config: Config) -> Config:
    fields = _gemma(keys, config)
    local_dim = keys.take("attention.key_length_swa", _Small)
    if keys.left.get("rope.dimension_count_swa") == local_dim:
        del keys.left["rope.dimension_count_swa"]
    sizes, kv_heads = (
        each if isinstance(each, list) else [each] * config["num_hidden_layers"]
        for each in (config["intermediate_size"], config["num_key_value_heads"])
    )
    layers = {
        str(index): {"num_key_value_heads": heads, "head_dim": local_dim if "sliding" in kind else config["head_dim"]}
        for index, (kind, heads) in enumerate(zip(fields["layer_types"], kv_heads, strict=False))
    }
    return fields | {
        "intermediate_size": sizes[0],
        "use_double_wide_mlp": sizes[-1] != sizes[0],
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": layers,
        "vocab_size_per_layer_input": config["vocab_size"],
    }


def _smollm3(keys: _Keys, config: Config) -> Config:
    pattern = keys.take("attention.rope_pattern", list[bool], None)
    return {"no_rope_layers": pattern and list(map(int, pattern))}


def _hybrid(keys: _Keys, config: Config) -> Config:
    """Its keys are named for Mamba's."""
    keys.take("rope.dimension_sections", list[int], None)  # for images
    layers, interval = config["num_hidden_layers"], keys.take("full_attention_interval", _Small, 4)
    recurrent = keys.take("attention.recurrent_layers", list[bool], [(i + 1) % interval != 0 for i in range(layers)])
    value_heads = keys.take("ssm.time_step_rank", _Small)
    return {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent[:layers]],
        "linear_conv_kernel_dim": keys.take("ssm.conv_kernel", _Small),
        "linear_key_head_dim": keys.take("ssm.state_size", _Small),
        "linear_value_head_dim": keys.take("ssm.inner_size", int) // value_heads,
        "linear_num_key_heads": keys.take("ssm.group_count", _Small),
        "linear_num_value_heads": value_heads,
    }


_PARTICULAR = {"gemma3": _gemma3, "gemma4": _gemma4, "smollm3": _smollm3} | dict.fromkeys(_HYBRIDS, _hybrid)
