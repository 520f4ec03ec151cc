"""`--hf-overrides`: fields that replace those of a model's config."""

from typing import Any

_ROPE = ("rope_scaling", "rope_parameters")  # its name in transformers 4, and in 5
_KEPT = ("rope_theta", "partial_rotary_factor")  # of the rotary embedding, which 5 has inside that object


def overridden(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """The rotary embedding may be given in either release's form, and is put in the one that the config has."""
    result = config | {name: value for name, value in overrides.items() if name not in _ROPE}
    if isinstance(config.get("text_config"), dict) and isinstance(overrides.get("text_config"), dict):
        result["text_config"] = overridden(config["text_config"], overrides["text_config"])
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
