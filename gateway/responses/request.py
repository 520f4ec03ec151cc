"""The body of a request, and its translation into a conversation."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from asyncspec.chat import messages as chat
from asyncspec.chat.conversation import ChatOptions, Conversation, Verbosity
from asyncspec.engine.defaults import SamplingDefaults
from asyncspec.types.errors import RequestError
from gateway.openai.fields import GenerationFields, StructuredOutputs
from gateway.settings import GatewayConfig

_UNSUPPORTED = ("background", "context_management", "conversation", "moderation", "prompt")


class InputItem(Struct):
    """One struct for every kind of item, because a message need not say its type."""

    type: Literal["message", "function_call", "function_call_output", "reasoning"] | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[chat.Part] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[chat.Part] | None = None

    def as_message(self) -> chat.Message:
        if self.type == "function_call_output":
            return chat.Message("tool", self.output, tool_call_id=self.call_id)
        if self.type == "reasoning":
            return chat.Message("assistant", reasoning_content=chat.text_of(self.content))
        if self.type == "function_call":
            if not self.name:
                raise RequestError("A function_call in input needs a name.", "input")
            call = chat.ToolCall(id=self.call_id, function=chat.FunctionCall(self.name, self.arguments))
            return chat.Message("assistant", tool_calls=[call])
        if not self.role:
            raise RequestError("A message in input needs a role.", "input")
        return chat.Message(self.role, self.content)


class ResponseTool(chat.Function, frozen=True, tag_field="type", tag="function"):
    pass


class ChosenTool(Struct, tag_field="type", tag="function"):
    name: str

    def for_chat(self) -> chat.NamedTool:
        return chat.NamedTool(chat.FunctionName(self.name))


class ChosenTools(Struct, tag_field="type", tag="allowed_tools"):
    tools: list[ChosenTool]
    mode: Literal["auto", "required"] = "auto"

    def for_chat(self) -> chat.AllowedTools:
        return chat.AllowedTools(chat.Subset([tool.for_chat() for tool in self.tools], self.mode))


ResponseToolChoice = Literal["auto", "none", "required"] | ChosenTool | ChosenTools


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


class ResponseRequest(GenerationFields, kw_only=True):
    input: str | list[InputItem] = ""
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    metadata: dict[str, Any] | None = None

    max_output_tokens: int | None = None
    text: TextOptions | None = None
    tools: list[ResponseTool] | None = None
    tool_choice: ResponseToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions | None = None
    reasoning_effort: str | None = None  # chat's name for reasoning.effort, which wins
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    thinking_token_budget: int | None = None

    include: list[str] | None = None
    include_reasoning: bool = True
    top_logprobs: int = 0
    trace: bool = False

    # Declared so that they can be refused.
    background: bool = False
    context_management: Any = None
    conversation: Any = None
    moderation: Any = None
    prompt: Any = None

    def check(self) -> None:
        for name in _UNSUPPORTED:
            if getattr(self, name):
                raise RequestError(f"{name} is not supported.", name)
        if not self.input and not self.previous_response_id:
            raise RequestError("Give input, or a previous_response_id.", "input")
        if self.max_output_tokens is not None and self.max_output_tokens < 1:
            raise RequestError("max_output_tokens must be at least 1.", "max_output_tokens")

    def messages(self) -> list[chat.Message]:
        """Here reasoning, text and calls are separate items. A template expects them as one assistant message."""
        if isinstance(self.input, str):
            return [chat.Message("user", self.input)] if self.input else []
        messages: list[chat.Message] = []
        for item in self.input:
            message = item.as_message()
            if messages and _same_message(messages[-1], message):
                message = _joined(messages.pop(), message)
            messages.append(message)
        return messages

    def translate(
        self, messages: list[chat.Message], config: GatewayConfig, defaults: SamplingDefaults
    ) -> Conversation:
        """`messages` are the history and the input."""
        instructions = [chat.Message("system", self.instructions)] if self.instructions else []
        options = ChatOptions.of(
            self,
            tools=[chat.FunctionTool(tool) for tool in self.tools or []],
            tool_choice=self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.for_chat(),
            reasoning_effort=(self.reasoning and self.reasoning.effort) or self.reasoning_effort,
            verbosity=self.text and self.text.verbosity,
        )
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


def _same_message(first: chat.Message, second: chat.Message) -> bool:
    both_speak = first.content and second.content
    return first.role == second.role == "assistant" and not both_speak and not second.reasoning_content


def _joined(first: chat.Message, second: chat.Message) -> chat.Message:
    calls = first.tool_calls or []
    calls += second.tool_calls or []  # in place, so that a long run of calls takes linear time
    return replace(first, content=first.content or second.content, tool_calls=calls)
