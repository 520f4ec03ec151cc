"""Reads a config's fields into a struct, and refuses those that it does not know and that may change the arithmetic."""

import logging
import re
from typing import Any, TypeVar

import msgspec

from asyncspec.types.errors import UnsupportedError

logger = logging.getLogger(__name__)

Fields = TypeVar("Fields", bound=msgspec.Struct)

# Settings of training, of generation and of other programs. A forward pass does not depend on them.
_INERT = re.compile(
    r"""_.* | .*_(version|token_ids?|token_index|pdrop|dtype|implementation|penalty) | .*(dropout|loss|unsloth|flash).*
    | (output|task|init|neftune)_.* | (bos|eos|pad|forced|suppress|begin_suppress)_.* | num_(beams?|return|labels).*
    | architectures | model_type | type | dtype | use_cache | id2label | label2id | return_dict.* | problem_type
    | initializer_range | pretraining_tp | router_jitter_noise | gradient_checkpointing | chunk_size_feed_forward
    | temperature | top_[kp] | typical_p | do_sample | no_repeat_ngram_size | (max|min)_(\w+_)?len(gth)?
    | is_llama_config | transformers(\.js_config|_weights) | max_window_layers | attention_softmax_in_fp32""",
    re.VERBOSE,
)
# Fields of other families, at the values at which they do nothing.
_IDLE_VALUES = {"num_experts": 1, "num_local_experts": 1, "hidden_activation": "silu", "activation_function": "silu"}
# Configs carry many notes that nobody reads, so an unknown field counts only if its name or value is suspect.
_ARITHMETIC = re.compile(
    r"rope|rotary|alibi|position|norm|att(n|ention)|window|sliding|expert|moe|rout|scal(e|ing|ar)|multipl|factor|cap"
    r"|clip|clamp|limit|(\b|_)act|bias|head|layer|logit|emb|mlp|ffn|glu|qk|kv|sink|residual|dim|hidden|quant|causal"
    r"|parallel_block|gate|shared|mup|direction|auto_map"
)


def read_fields(raw: dict[str, Any], kind: type[Fields]) -> Fields:
    unknown = {name: value for name, value in raw.items() if value and name not in kind.__struct_fields__}
    ignored = [name for name, value in unknown.items() if not _INERT.fullmatch(name) and not _is_idle(name, value)]
    for name in ignored:
        if _ARITHMETIC.search(name.lower()) or isinstance(unknown[name], float):
            raise UnsupportedError.lacking(f"the config field {name!r}")
    if ignored:
        logger.warning("Unknown here, and ignored, in the model's config: %s.", ", ".join(map(repr, ignored)))
    try:
        return msgspec.convert(raw, kind, strict=False)
    except msgspec.ValidationError as error:
        raise UnsupportedError(f"its kernels cannot use this config.json: {error}") from None


def _is_idle(name: str, value: object) -> bool:
    if name == "layer_types" and isinstance(value, list):
        return all(kind == "full_attention" for kind in value)
    return value == _IDLE_VALUES.get(name)
