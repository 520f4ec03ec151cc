"""A client's JSON to a typed request. Null and empty mean absent, and harmless unknown fields pass."""

import codecs
import re
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from asyncspec.types.errors import RequestError

Body = TypeVar("Body", bound=Struct)

MAX_BRACKETS = 2**17  # parsing blocks the loop for about a microsecond for each array or object

# Fields of other servers that change the output, each with the value at which it does nothing.
# Any other value is refused, unless the endpoint declares the field itself.
_NEUTRAL: dict[str, object] = {
    "audio": None,
    "best_of": 1,
    "chat_template": None,
    "documents": None,
    "dry_multiplier": 0,
    "echo": False,
    "function_call": "none",
    "functions": None,
    "length_penalty": 1,
    "logits_processors": None,
    "lora_path": None,
    "max_completion_tokens": None,
    "max_new_tokens": None,
    "max_output_tokens": None,
    "max_tokens": None,
    "mirostat": 0,
    "modalities": ["text"],
    "moderation": None,
    "n": 1,
    "n_predict": -1,
    "no_repeat_ngram_size": 0,
    "no_stop_trim": False,
    "prompt_embeds": None,
    "prompt_logprobs": None,
    "repeat_penalty": 1,
    "response_format": {"type": "text"},
    "return_weight_versions": False,
    "suffix": None,
    "thinking_token_budget": None,
    "tools": None,
    "top_a": 0,
    "truncate_prompt_tokens": None,
    "typical_p": 1,
    "use_beam_search": False,
    "verbosity": "medium",
    "watermarking": False,
    "web_search_options": None,
    "xtc_probability": 0,
}
_LIKE_A_CONSTRAINT = re.compile(r"guided|structur|schema|grammar|regex|[eg]bnf|^json|^choices?$|format$", re.IGNORECASE)
_MAY_BE_EMPTY = ("prompt", "guided_whitespace_pattern")  # here "" is a value, not an absence
_EMPTY: tuple[object, ...] = (None, "", [], {})


def parse_object(data: bytes | str, max_depth: int, subject: str = "The request") -> dict[str, Any]:
    data = data.encode() if isinstance(data, str) else data.removeprefix(codecs.BOM_UTF8)
    brackets = data.count(b"[") + data.count(b"{")
    if brackets > MAX_BRACKETS:
        raise RequestError(f"{subject} holds more than {MAX_BRACKETS} opening brackets and braces.")
    too_deep = RequestError(f"{subject} is nested more than {max_depth} levels deep.")
    try:
        document = msgspec.json.decode(data)
    except RecursionError:
        raise too_deep from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RequestError(f"{subject} is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise RequestError(f"{subject} must be a JSON object.")
    if brackets > max_depth and _depth(document) > max_depth:
        raise too_deep
    return document


def convert(document: dict[str, Any], kind: type[Body]) -> Body:
    for name in sorted(document.keys() - kind.__struct_encode_fields__):
        _refuse_if_it_matters(name, document[name])
    present = {
        name: value for name, value in document.items() if value is not None and (value != "" or name in _MAY_BE_EMPTY)
    }
    try:
        return msgspec.convert(present, kind, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        raise RequestError(f"The request is not valid: {error}.", _place(str(error))) from None


def _place(message: str) -> str | None:
    """The field that an error of msgspec's speaks of."""
    parts = (re.search(pattern, message) for pattern in (r" - at `\$\.(.+)`$", r"missing required field `(.+?)`"))
    return ".".join(part[1] for part in parts if part) or None


def _depth(document: dict[str, Any]) -> int:
    depth = 0
    level: list[Any] = [document]
    while level:
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, (dict, list))]
        depth += 1
    return depth


def _refuse_if_it_matters(name: str, value: object) -> None:
    if value in _EMPTY:
        return
    if name in _NEUTRAL:
        if value != _NEUTRAL[name]:
            raise RequestError(f"{name} would change the reply, and this endpoint does not support it.", name)
    elif value is not False and _LIKE_A_CONSTRAINT.search(name):
        raise RequestError(f"{name} looks like a constraint, but is not one here; use structured_outputs.", name)
