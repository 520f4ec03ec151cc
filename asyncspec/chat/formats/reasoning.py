"""Each family's markers around reasoning and answers."""

import re

from msgspec.structs import replace

from asyncspec.types.errors import StartupError
from asyncspec.types.format import Markers

THINK = Markers("<think>", "</think>")


def _channels(reasoning: str, answer: str, end: str, joiner: str, *others: str) -> Markers:
    return Markers(reasoning, end, answer, joiner, (end, *others))


def _cohere(answer: str) -> Markers:
    return Markers("<|START_THINKING|>", "<|END_THINKING|>", f"<|START_{answer}|>", others=(f"<|END_{answer}|>",))


def _think_then(answer: str) -> Markers:
    return replace(THINK, answer=f"<{answer}>", others=(f"</{answer}>",))


# By vLLM's name where it has one. A template gets the first entry whose opening and answer marker it has.
_FAMILIES = {
    "openai_gptoss": _channels(
        "<|channel|>analysis<|message|>",
        "<|channel|>final<|message|>",
        "<|end|>",
        "<|start|>assistant",
        "<|channel|>commentary<|message|>",
        "<|channel|>final <|constrain|>json<|message|>",
    ),
    "muse": _channels(
        "to=self<|message|>", "to=user<|message|>", "<|eom|>", "<|start|>assistant", "to=commentary<|message|>"
    ),
    "inkling": _channels("<|content_thinking|>", "<|content_text|>", "<|end_message|>", "<|message_model|>"),
    "solar_open": _channels("<|think|>", "<|content|>", "<|end|>", "<|begin|>assistant"),
    "kimi_k3": Markers(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        "<|open|>response<|sep|>",
        others=("<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    ),
    "cohere_command3": _cohere("RESPONSE"),
    "cohere_command4": _cohere("TEXT"),
    "gemma4": Markers("<|channel>thought", "<channel|>"),
    "mistral": Markers("[THINK]", "[/THINK]"),
    "seed_oss": Markers("<seed:think>", "</seed:think>"),
    "minimax_m3": Markers("<mm:think>", "</mm:think>"),
    "apertus": Markers("<|inner_prefix|>", "<|inner_suffix|>"),
    "apriel": Markers("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", others=("[END FINAL RESPONSE]",)),
    "ernie45": _think_then("response"),
    "hunyuan_a13b": _think_then("answer"),
    "granite": Markers("Here is my thought process:", "Here is my response:"),
}
# The families that have <think>, or a tag like it that their template shows.
_THINKERS = (
    "auto deepseek_r1 deepseek_v3 deepseek_v4 glm45 glm47 holo2 hy_v3 kimi_k2 mimo minimax_m2 nemotron_v3 olmo3 "
    "poolside_v1 qwen3 solar_open2 step3 step3p5"
)
_THINK_TAG = re.compile(r"<((?:\w+[:|])?think(?::\w+)?)>")


def markers_in(text: str) -> Markers | None:
    """From a template's source and what it renders."""
    for markers in _FAMILIES.values():
        if markers.opening in text and markers.answer in text:
            return markers
    found = _THINK_TAG.search(text)
    return found and Markers(found[0], f"</{found[1]}>")


def markers_named(name: str, own: Markers | None) -> Markers:
    """`own` are those that the model's files show."""
    if name == "think":
        return THINK
    if name in _THINKERS.split():
        return own if own and (name == "auto" or "think" in own.opening) else THINK
    if name == "granite" and own == _FAMILIES["ernie45"]:  # since Granite 3.3
        return _FAMILIES["ernie45"]
    if name not in _FAMILIES:
        names = ", ".join(sorted(["none", "think", *_THINKERS.split(), *_FAMILIES]))
        raise StartupError(f"reasoning_parser must be one of {names}, not {name!r}.")
    return _FAMILIES[name]
