"""The request fields that both endpoints have."""

from typing import Any, Literal

from msgspec import Struct

from asyncspec.engine.defaults import SamplingDefaults
from asyncspec.types.constraint import Schema
from asyncspec.types.errors import RequestError
from asyncspec.types.request import SamplingParams
from gateway.completions.truncation import Truncation
from gateway.openai.fields import GenerationFields, StructuredOutputs
from gateway.settings import GatewayConfig


class NamedSchema(Struct):
    schema: Schema | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"] = "text"
    json_schema: NamedSchema | None = None
    schema: Schema | None = None  # where llama.cpp's clients put it
    # For a structural tag.
    format: Any = None
    structures: Any = None
    triggers: Any = None

    def outputs(self) -> StructuredOutputs:
        if self.type == "structural_tag":
            parts = {
                name: part for name in ("type", "format", "structures", "triggers") if (part := getattr(self, name))
            }
            return StructuredOutputs(structural_tag=parts)
        schema = self.json_schema.schema if self.json_schema else self.schema
        if schema is None:
            if self.type == "json_schema":
                raise RequestError("A response_format of type json_schema needs json_schema.schema.", "response_format")
            return StructuredOutputs(json_object=self.type == "json_object")
        if self.type == "text":
            raise RequestError("A response_format with a schema must have the type json_schema.", "response_format")
        return StructuredOutputs(json=schema)


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class CompletionFields(GenerationFields, kw_only=True):
    n: int = 1
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None  # None: as the server was started
    logprob_token_ids: list[int] | None = None
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "left"
    echo: bool = False
    request_id: Any = None  # used only if it is text

    @property
    def truncation(self) -> Truncation | None:
        limit = self.truncate_prompt_tokens
        return None if limit is None else Truncation(limit, self.truncation_side)

    def reply_id(self, prefix: str, job_id: str) -> str:
        return f"{prefix}-{self.request_id if isinstance(self.request_id, str) else job_id}"

    def names_tokens_by_id(self, config: GatewayConfig) -> bool:
        asked = self.return_tokens_as_token_ids
        return config.return_tokens_as_token_ids if asked is None else asked

    def params(self, config: GatewayConfig, defaults: SamplingDefaults, **own: Any) -> SamplingParams:
        if self.stream and self.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot be streamed.", "prompt_logprobs")
        if self.logprob_token_ids and own["logprobs"] is None:
            raise RequestError("logprob_token_ids needs logprobs beside it.", "logprob_token_ids")
        outputs = self.response_format.outputs() if self.response_format else None
        constraint = self.constraint(config, outputs)
        return self.sampling_params(defaults, constraint, n=self.n, logprob_token_ids=self.logprob_token_ids, **own)
