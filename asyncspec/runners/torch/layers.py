"""Finds a model's attention layers by running it, and checks that several sequences can share one input.

They can only if the model mixes tokens in attention alone, and takes positions from `position_ids`. Such a model
gives each token the same logits when the input is shuffled, so we shuffle an input and compare.
"""

from typing import Any

import torch
from torch import Tensor, nn

from asyncspec.runners.torch.attention import NO_INTERFACE, Layer, call_model
from asyncspec.runners.torch.trials import dense_attend, tolerance
from asyncspec.types.errors import UnsupportedError

_SHUFFLED = [3, 0, 4, 2, 1]
_SUPPORTED_TENSOR_ARGUMENTS = {"s_aux", "position_ids"}


def find_layers(model: Any) -> list[Layer]:
    layers, expected = _run(model, sorted(_SHUFFLED))
    if not layers:
        raise UnsupportedError(NO_INTERFACE)
    if expected.isnan().any():
        raise UnsupportedError(f"its logits are not numbers in {model.dtype}")
    _, shuffled = _run(model, _SHUFFLED)
    if not (shuffled - expected).norm() <= tolerance(model.dtype) * expected.norm():
        raise UnsupportedError("it mixes tokens outside attention, or ignores position ids")
    return layers


def _run(model: Any, order: list[int]) -> tuple[list[Layer], Tensor]:
    """Feeds the positions in this order, and returns the logits sorted by position."""
    positions = torch.tensor(order, device=model.device)
    natural = positions.argsort()
    layers = []

    def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, extra: dict[str, Any]) -> Tensor:
        layers.append(_describe(model.config.get_text_config(), module, query, key, value, extra))
        return dense_attend(module, query[natural], key[natural], value[natural], extra)[positions].to(model.dtype)

    logits = call_model(model, positions + 10, positions, natural[1:], attend)
    if layers and len(logits) != len(order) - 1:
        raise UnsupportedError("its code cannot compute logits for chosen rows")
    return layers, logits.float()


def _describe(
    text_config: Any, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, extra: dict[str, Any]
) -> Layer:
    causal = extra.get("is_causal")
    if not (getattr(module, "is_causal", True) if causal is None else causal):
        raise UnsupportedError("its attention is not causal")
    for name, argument in extra.items():
        if isinstance(argument, Tensor) and name not in _SUPPORTED_TENSOR_ARGUMENTS:
            raise UnsupportedError(f"its attention needs its own {name}")
    return Layer(
        heads=query.shape[1],
        kv_heads=key.shape[1],
        key_size=key.shape[2],
        value_size=value.shape[2],
        scale=float(extra.get("scaling") or key.shape[2] ** -0.5),
        window=extra["sliding_window"] if "sliding_window" in extra else _configured_window(text_config, module),
        softcap=extra.get("softcap"),
        sinks=extra.get("s_aux") is not None,
    )


def _configured_window(text_config: Any, module: Any) -> int | None:
    """For models that express their window only through the mask."""
    kinds = getattr(text_config, "layer_types", None)
    if kinds and kinds[module.layer_idx] != "sliding_attention":
        return None
    return getattr(text_config, "sliding_window", None) or None
