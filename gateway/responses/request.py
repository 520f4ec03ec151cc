"""The body of a request, and its translation into a conversation."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from asyncspec.chat import messages as chat
from asyncspec.chat.conversation import ChatOptions, Conversation, Verbosity
from asyncspec.engine.defaults import SamplingDefaults
from asyncspec.types.errors import RequestError
from gateway.openai.chat_options import with_chat_options
from gateway.openai.fields import GenerationFields, StructuredOutputs
from gateway.responses.history import InputItem
from gateway.responses.tools import ResponseTool, ResponseToolChoice, Toolbox
from gateway.settings import GatewayConfig

_UNSUPPORTED = (
    "background",
    "context_management",
    "conversation",
    "enable_response_messages",
    "moderation",
    "previous_input_messages",
    "prompt",
)


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: dict[str, Any] | None = None
    description: str | None = None
    strict: bool | None = None

    def __post_init__(self) -> None:
        if self.type == "json_schema" and self.schema is None:
            raise RequestError("A format of type json_schema needs a schema")


class TextOptions(Struct, omit_defaults=True):
    format: TextFormat | None = None
    verbosity: Verbosity | None = None


class ReasoningOptions(Struct):
    effort: str | None = None
    summary: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    # Declared so that they can be refused.
    mode: Literal["standard"] | None = None
    experimental: dict[str, None] | None = None


class CacheOptions(Struct):
    prewarm: bool | None = None


@with_chat_options(without="verbosity")  # which is in `text` here
class ResponseRequest(GenerationFields, kw_only=True):
    input: str | list[InputItem] = ""
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    metadata: dict[str, Any] | None = None
    generate: bool = True
    prompt_cache_options: CacheOptions | None = None
    truncation: Literal["auto", "disabled"] = "disabled"

    max_output_tokens: int | None = None
    text: TextOptions | None = None
    tools: list[ResponseTool] | None = None
    tool_choice: ResponseToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions | None = None  # its effort wins over reasoning_effort

    include: list[str] | None = None
    include_reasoning: bool = True
    top_logprobs: int = 0
    trace: bool = False

    # Declared so that they can be refused.
    background: bool = False
    context_management: Any = None
    conversation: Any = None
    enable_response_messages: bool = False
    moderation: Any = None
    previous_input_messages: Any = None
    prompt: Any = None

    @property
    def generates(self) -> bool:
        return self.generate and not (self.prompt_cache_options and self.prompt_cache_options.prewarm)

    @property
    def wants_summary(self) -> bool:
        return self.reasoning is not None and self.reasoning.summary not in (None, "", "none")

    def check(self) -> None:
        for name in _UNSUPPORTED:
            if getattr(self, name):
                raise RequestError(f"{name} is not supported.", name)
        if self.generates and not self.input and not self.previous_response_id:
            raise RequestError("Give input, or a previous_response_id.", "input")
        if self.max_output_tokens is not None and self.max_output_tokens < 1:
            raise RequestError("max_output_tokens must be at least 1.", "max_output_tokens")

    def items(self) -> list[InputItem]:
        if isinstance(self.input, str):
            return [InputItem(role="user", content=self.input)] if self.input else []
        return self.input

    def translate(
        self, messages: list[chat.Message], toolbox: Toolbox, config: GatewayConfig, defaults: SamplingDefaults
    ) -> Conversation:
        """`messages` are the history and the input."""
        instructions = [chat.Message("system", self.instructions)] if self.instructions else []
        last_user = max((at for at, message in enumerate(messages) if message.role == "user"), default=None)
        if last_user is None and not self.generates:  # many a template needs one
            messages = [*messages, chat.Message("user", "")]
        if last_user and self.reasoning and self.reasoning.context == "current_turn":
            messages = [replace(one, reasoning_content=None) for one in messages[:last_user]] + messages[last_user:]
        verbosity = self.text and self.text.verbosity
        options = ChatOptions.of(self, tools=toolbox.functions(), tool_choice=toolbox.choice, verbosity=verbosity)
        if self.reasoning and self.reasoning.effort:
            options = replace(options, reasoning_effort=self.reasoning.effort)
        constraint = self.constraint(config, self._answer_format())
        params = self.sampling_params(
            defaults, constraint, max_tokens=self.max_output_tokens, logprobs=self._logprobs()
        )
        return self.to_conversation(instructions + messages, options, params)

    def _answer_format(self) -> StructuredOutputs | None:
        wanted = self.text.format if self.text else None
        if wanted and wanted.type == "json_schema":
            return StructuredOutputs(json=wanted.schema)
        return StructuredOutputs(json_object=True) if wanted and wanted.type == "json_object" else None

    def _logprobs(self) -> int | None:
        wanted = self.top_logprobs or "message.output_text.logprobs" in (self.include or [])
        return self.top_logprobs if wanted else None
