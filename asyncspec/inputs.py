"""What the Python API takes, checked and normalised once. Python checks no types, and the engine trusts them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeVar, cast, get_args, get_origin

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from asyncspec.chat.conversation import ChatOptions
from asyncspec.types.constraint import Constraint
from asyncspec.types.errors import RequestError
from asyncspec.types.request import SamplingParams

T = TypeVar("T")
PromptLike = str | Sequence[int] | Mapping[str, Any]


class Prompt(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    prompt: str | None = None
    prompt_token_ids: list[int] | None = None
    prediction: str | None = None
    cache_salt: str | None = None


class ChatArguments(ChatOptions, frozen=True, kw_only=True, forbid_unknown_fields=True):
    prediction: str | None = None
    cache_salt: str | None = None


def read(value: Any, kind: type[T], name: str) -> T:
    """A checked copy, so that the caller may go on to change the original."""
    try:
        return msgspec.convert(msgspec.to_builtins(value, enc_hook=_as_builtin), kind)
    except (msgspec.ValidationError, TypeError) as error:
        raise RequestError(f"Invalid {name}: {str(error).rstrip('.')}.", name) from None


def read_prompt(prompt: PromptLike) -> Prompt:
    if not isinstance(prompt, Mapping):
        prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
    given = read(prompt, Prompt, "prompt")
    if given.prompt is None and given.prompt_token_ids is None:
        raise RequestError("A prompt needs one of prompt and prompt_token_ids.", "prompt")
    return given


def read_params(params: SamplingParams, output_type: Any) -> SamplingParams:
    constraint = params.structured_outputs
    if output_type is not None:
        if constraint is not None:
            raise RequestError("Give output_type or structured_outputs, not both.", "output_type")
        constraint = _constraint_for(output_type)
    elif isinstance(constraint, Constraint) and isinstance(schema := cast(object, constraint.json), str):
        constraint = replace(constraint, json=_parse_schema(schema))
    return read(replace(params, structured_outputs=constraint), SamplingParams, "sampling_params")


def _constraint_for(output_type: Any) -> Constraint:
    """The commonest types are read here, since importing Outlines takes seconds."""
    if hasattr(output_type, "model_json_schema"):
        return Constraint(json=output_type.model_json_schema())
    if isinstance(output_type, dict):
        return Constraint(json=output_type)
    if output_type is dict:
        return Constraint(json_object=True)
    if get_origin(output_type) is Literal and all(isinstance(value, str) for value in get_args(output_type)):
        return Constraint(choice=list(get_args(output_type)))

    from outlines.types.dsl import CFG, JsonSchema, python_types_to_terms, to_regex

    try:
        term = python_types_to_terms(output_type)
        if isinstance(term, CFG):
            return Constraint(grammar=term.definition)
        if isinstance(term, JsonSchema):
            return Constraint(json=json.loads(term.schema), whitespace_pattern=term.whitespace_pattern)
        return Constraint(regex=to_regex(term))
    except (TypeError, ValueError, RecursionError) as error:
        cause = str(error).partition(". ")[0].rstrip(".")
        raise RequestError(f"Outlines cannot read output_type: {cause}.", "output_type") from None


def _as_builtin(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and numbers
        return value.tolist()
    if hasattr(value, "model_dump"):  # the openai package's messages
        return value.model_dump()
    raise TypeError(f"{type(value).__name__} is not plain data")


def _parse_schema(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise RequestError(f"The schema is not JSON: {error}.", "json") from None
