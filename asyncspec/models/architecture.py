"""What the kernels need to know of a config.json, and which configs they refuse. Needs no extension module."""

import math
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct

from asyncspec.models.checkpoint import Checkpoint
from asyncspec.types.errors import StartupError

Shapes = dict[str, tuple[int, ...]]

_Size = Annotated[int, Meta(gt=0, lt=2**30)]
_Positive = Annotated[float, Meta(gt=0)]
_NO_WINDOW = 2**30

# What transformers assumes for each model type where config.json is silent.
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}


class Architecture(Struct, frozen=True):
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    norm_epsilon: float
    windows: list[int]  # for each layer, how many positions a token attends to, its own included
    frequencies: list[float]  # of the rotary embedding
    biased: list[str]  # the linear modules that have a bias
    qk_norm: bool  # whether each head's queries and keys are normalised
    tied: bool  # whether the output head shares the embedding's weights

    def layer_shapes(self) -> Shapes:
        hidden, inner = self.hidden_size, self.intermediate_size
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        linear = {
            "self_attn.q_proj": (q, hidden),
            "self_attn.k_proj": (kv, hidden),
            "self_attn.v_proj": (kv, hidden),
            "self_attn.o_proj": (hidden, q),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }
        norms = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
        if self.qk_norm:
            norms |= {"self_attn.q_norm": (self.head_dim,), "self_attn.k_norm": (self.head_dim,)}
        shapes: Shapes = {f"{name}.weight": shape for name, shape in (linear | norms).items()}
        return shapes | {f"{name}.bias": linear[name][:1] for name in self.biased}

    def end_shapes(self) -> Shapes:
        """The shapes of the tensors at the model's two ends, outside the layers."""
        table = (self.vocab_size, self.hidden_size)
        return {"embed_tokens.weight": table, "norm.weight": (self.hidden_size,), "lm_head.weight": table}


class _Config(Struct):
    model_type: str
    vocab_size: _Size
    hidden_size: _Size
    intermediate_size: _Size
    num_hidden_layers: Annotated[int, Meta(gt=0, lt=2**16)]
    num_attention_heads: _Size
    max_position_embeddings: _Size
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    rms_norm_eps: float = 1e-6
    attention_bias: bool | None = False
    mlp_bias: bool | None = False
    tie_word_embeddings: bool | None = False
    sliding_window: Annotated[int, Meta(ge=0)] | None = None
    use_sliding_window: bool | None = False
    max_window_layers: int = 28
    layer_types: list[str] | None = None


class _Rope(Struct):
    rope_type: str
    rope_theta: _Positive
    original_max_position_embeddings: _Positive
    partial_rotary_factor: float | None = None
    factor: _Positive | None = None
    low_freq_factor: _Positive | None = None
    high_freq_factor: _Positive | None = None


class _UnsupportedError(Exception):
    """Its message names what the kernels lack."""


def unsupported(checkpoint: Checkpoint) -> str | None:
    """Why the kernels cannot run this model, as a clause, or None if they can."""
    try:
        _parse(checkpoint.config)
    except _UnsupportedError as error:
        return f"its kernels do not implement {error}"
    except msgspec.ValidationError as error:
        return f"its kernels cannot use this config.json: {error}"
    return None


def read_architecture(checkpoint: Checkpoint) -> Architecture:
    if reason := unsupported(checkpoint):
        raise StartupError(f"The native runner cannot serve {checkpoint.name}: {reason}.")
    return _parse(checkpoint.config)


def _parse(raw: dict[str, Any]) -> Architecture:
    _refuse_other_models(raw)
    config = msgspec.convert(_DEFAULTS[raw["model_type"]] | raw, _Config, strict=False)
    heads = config.num_attention_heads
    kv_heads = config.num_key_value_heads or heads
    head_dim = config.head_dim or config.hidden_size // heads
    if heads % kv_heads:
        raise _UnsupportedError(f"{heads} attention heads over num_key_value_heads {kv_heads}")
    if head_dim % 2 or not head_dim:
        raise _UnsupportedError(f"head_dim {head_dim}")
    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        max_positions=config.max_position_embeddings,
        norm_epsilon=config.rms_norm_eps,
        windows=_windows(config),
        frequencies=_frequencies(_read_rope(raw, config), head_dim),
        biased=_biased(config),
        qk_norm=config.model_type == "qwen3",
        tied=bool(config.tie_word_embeddings),
    )


def _refuse_other_models(raw: dict[str, Any]) -> None:
    if str(raw.get("model_type")) not in _DEFAULTS:
        raise _UnsupportedError(f"model_type {raw.get('model_type')!r}")
    for name in msgspec.convert(raw.get("architectures") or [], list[str]):
        if name.lower() != f"{raw['model_type']}forcausallm":
            raise _UnsupportedError(f"the architecture {name}")
    if raw.get("hidden_act", "silu") not in ("silu", "swish"):
        raise _UnsupportedError(f"hidden_act {raw['hidden_act']!r}")
    if raw.get("is_causal") is False:
        raise _UnsupportedError("is_causal false")
    for key in "quantization_config", "auto_map", "rope_interleaved", "dual_chunk_attention_config":
        if raw.get(key):
            raise _UnsupportedError(key)


def _biased(config: _Config) -> list[str]:
    qkv = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]
    attention = [*qkv, "self_attn.o_proj"] if config.attention_bias else []
    mlp = ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"] if config.mlp_bias else []
    return {"llama": attention + mlp, "mistral": [], "qwen2": qkv, "qwen3": attention}[config.model_type]


def _windows(config: _Config) -> list[int]:
    layers = config.num_hidden_layers
    if config.model_type == "llama":
        return [_NO_WINDOW] * layers
    mistral = config.model_type == "mistral"
    window = config.sliding_window if mistral or config.use_sliding_window else None
    first_sliding = 0 if mistral else config.max_window_layers
    kinds = config.layer_types or [
        "sliding_attention" if window and layer >= first_sliding else "full_attention" for layer in range(layers)
    ]
    if len(kinds) != layers:
        raise _UnsupportedError(f"{len(kinds)} layer_types for {layers} layers")
    windows = {"full_attention": _NO_WINDOW, "sliding_attention": min(window or _NO_WINDOW, _NO_WINDOW)}
    if unknown := set(kinds) - set(windows):
        raise _UnsupportedError(f"the layer type {min(unknown)!r}")
    return [windows[kind] for kind in kinds]


def _read_rope(raw: dict[str, Any], config: _Config) -> _Rope:
    """transformers 4 spreads these over the config and `rope_scaling`; 5 gathers them in `rope_parameters`."""
    given = msgspec.convert(raw.get("rope_scaling") or raw.get("rope_parameters") or {}, dict[str, Any])
    if any(isinstance(value, dict) for value in given.values()):
        raise _UnsupportedError("rope_parameters for each layer type")
    defaults = {
        "rope_type": given.get("type", "default"),
        "rope_theta": raw.get("rope_theta", 10000.0),
        "partial_rotary_factor": raw.get("partial_rotary_factor"),
        "original_max_position_embeddings": config.max_position_embeddings,
    }
    return msgspec.convert(defaults | given, _Rope, strict=False)


def _frequencies(rope: _Rope, head_dim: int) -> list[float]:
    if rope.partial_rotary_factor not in (None, 1):
        raise _UnsupportedError(f"partial_rotary_factor {rope.partial_rotary_factor}")
    # Rounded to float32 at the same points as in transformers, because a position multiplies any difference.
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
    plain = [float(1 / np.float32(rope.rope_theta ** float(exponent))) for exponent in exponents]
    factor, low, high = rope.factor, rope.low_freq_factor, rope.high_freq_factor
    if rope.rope_type == "default":
        return plain
    if rope.rope_type == "linear" and factor:
        return [frequency / factor for frequency in plain]
    if rope.rope_type == "llama3" and factor and low and high and low < high:
        turns = np.array(plain) * rope.original_max_position_embeddings / (2 * math.pi)
        unscaled = np.clip((turns - low) / (high - low), 0, 1)
        return [float(frequency) for frequency in plain * (unscaled + (1 - unscaled) / factor)]
    detail = " without its factors" if rope.rope_type in ("linear", "llama3") else ""
    raise _UnsupportedError(f"rope_type {rope.rope_type!r}{detail}")
