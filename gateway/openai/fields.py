"""The request fields that every generating endpoint shares, and their meaning to the engine."""

from typing import Any, Literal

from msgspec import Struct

from asyncspec.chat.conversation import ChatOptions, Conversation
from asyncspec.chat.messages import Message
from asyncspec.engine.defaults import SamplingDefaults
from asyncspec.types.constraint import ONE_LINE, Constraint, GuideOptions, Schema
from asyncspec.types.errors import RequestError
from asyncspec.types.request import RepetitionDetection, SamplingParams
from gateway.http.parsing import parse_object
from gateway.settings import GatewayConfig


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    json: Schema | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: dict[str, Any] | str | None = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    # Declared because some clients send vLLM's whole settings object, defaults included.
    disable_fallback: Literal[False] | None = None
    _backend: None = None
    _backend_was_auto: Literal[False] | None = None


class PredictionPart(Struct):
    text: str
    type: Literal["text"] = "text"


class Prediction(Struct):
    content: str | list[PredictionPart] = ""
    type: Literal["content"] = "content"

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class ConstraintFields(Struct, kw_only=True):
    """What the answer must look like, and how it is guided."""

    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    structural_tag: dict[str, Any] | str | None = None  # where older releases of vLLM have it
    guided_whitespace_pattern: str | None = None
    guided_decoding_backend: str | None = None
    finish_within_budget: bool = False

    def constraint(self, config: GatewayConfig, response_format: StructuredOutputs | None = None) -> Constraint | None:
        """The answer's constraint, in whichever of the three ways it was asked for."""
        guided = StructuredOutputs(
            json=self.guided_json, regex=self.guided_regex, choice=self.guided_choice, grammar=self.guided_grammar
        )
        guided.structural_tag = self.structural_tag
        ways = {"response_format": response_format, "structured_outputs": self.structured_outputs, "guided_*": guided}
        given = {name: found for name, outputs in ways.items() if (found := _asked_for(outputs))}
        if len(given) > 1:
            raise RequestError(f"Give one constraint, not {' and '.join(given)}.", next(iter(given)))
        if not given:
            return None
        (fields,) = given.values()
        for name, subject in ("json", "The schema"), ("structural_tag", "structural_tag"):
            if isinstance(fields.get(name), str):
                fields[name] = _parse(fields[name], config, subject, name)
        return Constraint(**fields)

    def guide_options(self) -> GuideOptions:
        outputs = self.structured_outputs or StructuredOutputs()
        whitespace = ONE_LINE if outputs.disable_any_whitespace else outputs.whitespace_pattern
        return GuideOptions(
            self.guided_whitespace_pattern if whitespace is None else whitespace,
            self.guided_decoding_backend,
            self.finish_within_budget,
            bool(outputs.disable_additional_properties),
        )


class GenerationFields(ConstraintFields, kw_only=True):
    """The base of a request body. A field that SamplingParams also has goes to it by name."""

    model: str = ""
    stream: bool = False

    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    repetition_detection: RepetitionDetection | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    speculation: Literal["auto", "off"] | None = None

    prediction: Prediction | None = None
    cache_salt: str = ""
    priority: Any = None  # a whole number, but read only if the scheduling policy is "priority"

    def sampling_params(self, defaults: SamplingDefaults, constraint: Constraint | None, **own: Any) -> SamplingParams:
        """`own` holds the fields that endpoints spell differently, such as max_tokens, n and logprobs."""
        shared = {name: value for name in _SAMPLING_FIELDS if (value := getattr(self, name)) is not None}
        return defaults.complete(**shared, **own, structured_outputs=constraint)

    def to_conversation(self, messages: list[Message], options: ChatOptions, params: SamplingParams) -> Conversation:
        prediction = self.prediction.text if self.prediction else ""
        return Conversation(messages, options, params, self.guide_options(), prediction, self.cache_salt)


_SAMPLING_FIELDS = {*GenerationFields.__struct_fields__} & {*SamplingParams.__struct_fields__} - {"structured_outputs"}


def _asked_for(outputs: StructuredOutputs | None) -> dict[str, Any]:
    """The constraints that are asked for. The schemas `{}` and `false` count, though Python takes them for false."""
    if outputs is None:
        return {}
    names = ("json_object", "regex", "choice", "grammar", "structural_tag")
    fields = {name: value for name in names if (value := getattr(outputs, name))}
    return fields if outputs.json in (None, "") else fields | {"json": outputs.json}


def _parse(text: str, config: GatewayConfig, subject: str, param: str) -> dict[str, Any]:
    try:
        return parse_object(text, config.max_json_depth, subject)
    except RequestError as error:
        raise RequestError(str(error), param) from None
