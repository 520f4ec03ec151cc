"""The table of formats, by the quant_method of a quantization_config."""

from collections.abc import Callable
from typing import Any

from asyncspec.models.quantized import awq, compressed, fp8, gptq, mxfp4
from asyncspec.models.tensor import Tensors
from asyncspec.types.errors import UnsupportedError

# Each has `obstacle`, which names what the kernels lack, and `convert`, which puts weights in place of their parts.
_METHODS = {"awq": awq, "compressed-tensors": compressed, "fp8": fp8, "gptq": gptq, "mxfp4": mxfp4}


def converter(settings: Any) -> Callable[[Tensors], None]:
    """Raises UnsupportedError, which needs no weights, if the kernels cannot take the format."""
    if not settings:
        return lambda found: None
    try:
        name = str(settings["quant_method"]).lower()
        obstacle = _METHODS[name].obstacle(settings) if name in _METHODS else f"the quantization_config of {name!r}"
    except (AttributeError, KeyError, TypeError):
        obstacle = "a quantization_config of this form"
    if obstacle:
        raise UnsupportedError.lacking(obstacle)
    return lambda found: _METHODS[name].convert(found, settings)
