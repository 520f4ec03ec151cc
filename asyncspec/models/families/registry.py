"""The table of families, and the way from a config.json to its Architecture."""

from typing import Any

from msgspec.structs import replace

from asyncspec.models.architecture import Architecture
from asyncspec.models.families.decoder import Decoder
from asyncspec.models.families.fields import read_fields
from asyncspec.models.families.gemma3 import Gemma3
from asyncspec.models.families.gemma4 import Gemma4
from asyncspec.models.families.gpt_oss import GptOss
from asyncspec.models.families.granite import Granite
from asyncspec.models.families.granitemoe import GraniteMoe
from asyncspec.models.families.llama import Llama
from asyncspec.models.families.mistral import Mistral
from asyncspec.models.families.mixtral import Mixtral
from asyncspec.models.families.phi3 import Phi3
from asyncspec.models.families.qwen2 import Qwen2
from asyncspec.models.families.qwen3 import Qwen3
from asyncspec.models.families.qwen3_5 import Qwen3_5
from asyncspec.models.families.qwen3_5_moe import Qwen3_5Moe
from asyncspec.models.families.qwen3_moe import Qwen3Moe
from asyncspec.models.families.qwen3_next import Qwen3Next
from asyncspec.models.families.smollm3 import SmolLM3
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import UnsupportedError

# By model_type. A class has the name of transformers' own, without its "ForCausalLM".
FAMILIES: dict[str, type[Decoder]] = {
    "gemma3_text": Gemma3,
    "gemma4_text": Gemma4,
    "gpt_oss": GptOss,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "llama": Llama,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_5_moe_text": Qwen3_5Moe,
    "qwen3_5_text": Qwen3_5,
    "qwen3_moe": Qwen3Moe,
    "qwen3_next": Qwen3Next,
    "smollm3": SmolLM3,
}
_MULTIMODAL = ["gemma3", "gemma4", "qwen3_5", "qwen3_5_moe"]  # the model_type of the text half adds "_text"
_OTHER_HALVES = ["vision_tower.", "audio_tower.", "multi_modal_projector.", "embed_vision.", "embed_audio.", "visual."]


def read_architecture(raw: dict[str, Any], config: EngineConfig) -> Architecture:
    """`raw` is a config.json. Raises UnsupportedError if the kernels cannot run the model."""
    model_type = str(raw.get("model_type"))
    multimodal = model_type in _MULTIMODAL
    if not (family := FAMILIES.get(f"{model_type}_text" if multimodal else model_type)):
        raise UnsupportedError.lacking(f"model_type {raw.get('model_type')!r}")
    _check_classes(raw, family, config.trust_remote_code)
    fields = _text_half(raw) if multimodal else raw
    settings = {"max_model_len": config.max_model_len, "auto_map": None, "quantization_config": None}
    architecture = read_fields(fields | settings, family).describe()
    return replace(architecture, spare=architecture.spare + _OTHER_HALVES) if multimodal else architecture


def _check_classes(raw: dict[str, Any], family: type[Decoder], trust_remote_code: bool) -> None:
    served = [f"{family.__name__}For{task}".lower() for task in ("CausalLM", "ConditionalGeneration")]
    names = raw.get("architectures") or []
    for name in names if isinstance(names, list) else [names]:
        if str(name).lower() not in served:
            raise UnsupportedError.lacking(f"the architecture {name!r}")
    if code := raw.get("auto_map"):
        own = code.get("AutoModelForCausalLM") if isinstance(code, dict) else code
        if trust_remote_code or (own and str(own).rpartition("--")[2] != family.copied_class):
            raise UnsupportedError.lacking("a model's own code (auto_map)")


def _text_half(raw: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(text := raw.get("text_config") or {}, dict):
        raise UnsupportedError("its kernels cannot use this config.json: text_config is not an object")
    if raw["model_type"] == "gemma3":  # transformers applies the cap only in the text model's own class
        text = text | {"final_logit_softcapping": None}
    if "tie_word_embeddings" in raw:  # transformers heeds one or the other, by the class that loads the model
        text = text | {"tie_word_embeddings": raw["tie_word_embeddings"] or text.get("tie_word_embeddings")}
    return text
