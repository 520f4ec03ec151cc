"""Reads a `Decoder` from the modules of transformers' model. Their names are a guess, which trial.py then proves."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from asyncspec.runners.torch.attention import Layer
from asyncspec.runners.torch.fused.decoder import Attention, Branch, Decoder, Gated, Rope, Unfused
from asyncspec.runners.torch.fused.projections import Projections
from asyncspec.runners.torch.operators import ACTIVATIONS, PLAIN, Norm
from asyncspec.types.errors import UnsupportedError

# A block's norms, before and after attention, then before and after the feed-forward part.
_PRE_NORMS = ("input_layernorm", None, "post_attention_layernorm", None)
_SANDWICH_NORMS = (
    "input_layernorm",
    "post_attention_layernorm",
    "pre_feedforward_layernorm",
    "post_feedforward_layernorm",
)


def read_decoder(model: Any, layers: list[Layer]) -> Decoder:
    """Raises UnsupportedError, with a clause that says why, for a model of another structure."""
    body, config = model.get_decoder(), model.config.get_text_config()
    _expect(body, "embed_tokens", "layers", "norm", "rotary_emb")
    if len(body.layers) != len(layers):
        raise UnsupportedError("its blocks do not each attend once")
    if _clamps(config):
        raise UnsupportedError("it clamps values, which a trial might not show")
    kinds = getattr(config, "layer_types", None) or [""] * len(layers)
    ropes = _ropes(body.rotary_emb, kinds)
    branches = [
        branch
        for block, layer, kind in zip(body.layers, layers, kinds, strict=False)
        for branch in _branches(block, layer, ropes[kind], model.dtype)
    ]
    scale = getattr(body, "embedding_multiplier", 1)
    return Decoder(body.embed_tokens, scale, branches, _norm(body.norm, model.dtype), [*dict.fromkeys(ropes.values())])


def _branches(block: Any, layer: Layer, rope: Rope, dtype: torch.dtype) -> Iterator[Branch]:
    names = _SANDWICH_NORMS if hasattr(block, "pre_feedforward_layernorm") else _PRE_NORMS
    mlp = "block_sparse_moe" if hasattr(block, "block_sparse_moe") else "mlp"
    _expect(block, "self_attn", mlp, *filter(None, names))
    parts = _attention(block.self_attn, layer, rope, dtype), _feed_forward(getattr(block, mlp))
    for part, before, after in zip(parts, names[::2], names[1::2], strict=True):
        output_norm = _norm(getattr(block, after), dtype) if after else None
        yield Branch(
            _norm(getattr(block, str(before)), dtype), part, output_norm, getattr(block, "residual_multiplier", 1)
        )


def _attention(module: Any, layer: Layer, rope: Rope, dtype: torch.dtype) -> Attention:
    inputs = ["qkv_proj"] if hasattr(module, "qkv_proj") else ["q_proj", "k_proj", "v_proj"]
    norms = ["q_norm", "k_norm"] if "q_norm" in _parts(module) else []
    _expect(module, *inputs, *norms, "o_proj")
    query_norm, key_norm = [_norm(getattr(module, name), dtype) for name in norms] or (None, None)
    if query_norm and len(query_norm.weight) != layer.key_size:
        raise UnsupportedError("its norm of the queries spans all heads")
    used = rope if getattr(module, "use_rope", True) else None
    return Attention(module, layer, Projections(module, *inputs), query_norm, key_norm, used, module.o_proj)


def _feed_forward(module: Any) -> Gated | Unfused:
    inputs = ["gate_up_proj"] if hasattr(module, "gate_up_proj") else ["gate_proj", "up_proj"]
    function = getattr(module, "act_fn", None) or getattr(module, "activation_fn", None)
    if function and _parts(module) - {"act_fn", "activation_fn"} == {*inputs, "down_proj"} and not _clamps(module):
        trial = torch.linspace(-20, 20, 161)
        for name, activation in ACTIVATIONS.items():
            if not _parts(function) and torch.allclose(function(trial.clone()), activation(trial), atol=1e-5):
                return Gated(Projections(module, *inputs), name, module.down_proj)
    return Unfused(module)


def _norm(module: Any, dtype: torch.dtype) -> Norm:
    epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    if epsilon and _parts(module) == {"weight"} and module.weight.ndim == 1 and module.weight.dtype == dtype:
        trial = torch.linspace(-1, 2, len(module.weight), dtype=dtype, device=module.weight.device)[None]
        expected = module(trial).float()
        norms = [Norm(module.weight, epsilon, one_plus) for one_plus in (False, True)]
        errors = torch.stack([(PLAIN.norm(trial, norm) - expected).norm() for norm in norms])
        if errors.min() <= 4 * torch.finfo(dtype).eps * expected.norm():
            return norms[int(errors.argmin())]
    raise UnsupportedError(f"its {type(module).__name__} is not an RMS norm that we know")


def _ropes(module: Any, kinds: list[str]) -> dict[str, Rope]:
    """For each kind of layer. Within the context that we serve, no type of RoPE changes its frequencies."""
    prefixes = {kind: "" if hasattr(module, "inv_freq") else f"{kind}_" for kind in kinds}
    ropes = {}
    for prefix in sorted(set(prefixes.values())):
        frequencies = getattr(module, f"{prefix}inv_freq", None)
        if frequencies is None:
            raise UnsupportedError(f"its {type(module).__name__} has no table of frequencies")
        ropes[prefix] = Rope(frequencies.float(), getattr(module, f"{prefix}attention_scaling", 1))
    return {kind: ropes[prefix] for kind, prefix in prefixes.items()}


def _expect(module: nn.Module, *names: str) -> None:
    if odd := _parts(module) ^ set(names):
        verb = "lacks" if min(odd) in names else "has"
        raise UnsupportedError(f"its {type(module).__name__} {verb} the part {min(odd)}")


def _parts(module: Any) -> set[str]:
    """The names of its own weights and modules, but for modules that do nothing in inference."""
    if not isinstance(module, nn.Module):
        return set()
    children = {name for name, child in module.named_children() if not isinstance(child, nn.Dropout | nn.Identity)}
    return children | {name for name, _ in module.named_parameters(recurse=False)}


def _clamps(holder: object) -> bool:
    return any(value and name.endswith(("clip_qkv", "limit")) for name, value in vars(holder).items() if name[0] != "_")
