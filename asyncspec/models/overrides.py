"""`--hf-overrides`: fields that replace those of a model's config."""

from typing import Any

_ROPE = ("rope_scaling", "rope_parameters")  # its name in transformers 4, and in 5
_KEPT = ("rope_theta", "partial_rotary_factor")  # of the rotary embedding, which 5 has inside that object


def overridden(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """The language model's fields may be given in text_config or beside it, and are put where the config has them."""
    text, inner = config.get("text_config"), overrides.get("text_config") or {}
    if not isinstance(inner, dict):
        return _replaced(config, overrides)
    outer = {name: value for name, value in overrides.items() if name != "text_config"}
    if not isinstance(text, dict):
        return _replaced(config, outer | inner)
    of_text = {*_ROPE, *_KEPT, *text} - {"model_type", "architectures"}
    inner = {name: value for name, value in outer.items() if name in of_text} | inner
    rest = {name: value for name, value in outer.items() if name not in _ROPE}
    return config | rest | {"text_config": _replaced(text, inner)}


def _replaced(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """The rotary embedding may be given in either release's form, and is put in the one that the config has."""
    result = config | {name: value for name, value in overrides.items() if name not in _ROPE}
    own = config.get("rope_parameters")
    for name in overrides.keys() & _ROPE:
        if isinstance(own, dict) and isinstance(rope := overrides[name] or {}, dict):
            kept = {key: own[key] for key in _KEPT if key in own}
            result["rope_parameters"] = kept | {"rope_type" if key == "type" else key: rope[key] for key in rope}
        else:
            result["rope_scaling"] = overrides[name]
    if isinstance(own, dict) and "rope_theta" in own and "rope_theta" in overrides:
        result["rope_parameters"] = result["rope_parameters"] | {"rope_theta": overrides["rope_theta"]}
    return result
