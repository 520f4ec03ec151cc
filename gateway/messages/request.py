"""The body of a request, and its translation into a conversation."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from asyncspec.chat.conversation import ChatOptions, Conversation
from asyncspec.chat.messages import Message
from asyncspec.types.errors import RequestError
from asyncspec.types.request import SamplingParams
from gateway.http.errors import ApiError
from gateway.http.service import Service
from gateway.messages.blocks import TextBlock
from gateway.messages.tools import OfferedTool, Toolbox, ToolUseChoice
from gateway.messages.turns import Effort, SystemTurn, Turn, change_tools, chat_messages
from gateway.openai.chat_options import with_chat_options
from gateway.openai.fields import GenerationFields, StructuredOutputs

# With the error's code. At this one the anthropic package's tool runner goes on without a thread.
_UNSUPPORTED = {"compaction": None, "container": None, "thread": "thread_unsupported_request"}


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"] | None = None
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] | None = None

    @property
    def is_on(self) -> bool:
        return self.type in ("enabled", "adaptive")

    @property
    def is_off(self) -> bool:
        return self.type in ("disabled", "between_tools")

    @property
    def is_displayed(self) -> bool:
        return self.display in (None, "summarized")


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Effort):
    format: OutputFormat | None = None
    task_budget: Any = None

    def __post_init__(self) -> None:
        if self.task_budget:
            raise RequestError("task_budget is not supported")


class ContextEdit(Struct):
    """Claude Code always sends the one edit that changes nothing."""

    type: str
    keep: Any = None

    def __post_init__(self) -> None:
        if not self.type.startswith("clear_thinking") or self.keep not in ("all", {"type": "all"}):
            raise RequestError(f"The edit {self.type!r} is not supported: shorten the messages in the client")


class ContextManagement(Struct):
    edits: list[ContextEdit] | None = None


class Resumption(Struct):
    type: Literal["disabled"] = "disabled"


@with_chat_options()
class MessagesRequest(GenerationFields, kw_only=True):
    messages: list[Turn]
    system: str | list[TextBlock] | None = None
    max_tokens: Annotated[int, Meta(ge=0)] | None = None  # 0: only fill the prefix cache
    stop_sequences: list[str] | None = None
    tools: list[OfferedTool] | None = None
    tool_choice: ToolUseChoice = field(default_factory=ToolUseChoice)
    mcp_servers: list[dict[str, Any]] | None = None
    thinking: Thinking = field(default_factory=Thinking)
    output_config: OutputConfig = field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # the older place of output_config.format
    include_reasoning: bool = True

    # Declared so that they can be refused.
    compaction: Any = None
    container: Any = None
    thread: Any = None
    context_management: ContextManagement | None = None
    resumption: Resumption | None = None

    def translate(self, service: Service) -> tuple[Conversation, list[str]]:
        """With notes on what was left out."""
        for name, code in _UNSUPPORTED.items():
            if getattr(self, name):
                raise ApiError(400, f"{name} is not supported.", code=code)
        toolbox = Toolbox(self.tools or [])
        change_tools(self.messages, toolbox)
        tools, notes = toolbox.shown(self.tool_choice)
        if self.mcp_servers:
            notes.append("mcp_servers was left out: this server connects to none.")

        # Anthropic's own way to say the same thing wins over chat's options.
        options = ChatOptions.of(self, tools=tools, tool_choice=self.tool_choice.for_chat())
        if self.tool_choice.disable_parallel_tool_use:
            options = replace(options, parallel_tool_calls=False)
        if self.thinking.type:
            variables = (options.chat_template_kwargs or {}) | {"enable_thinking": self.thinking.is_on}
            options = replace(options, chat_template_kwargs=variables)
        if self.thinking.budget_tokens is not None and not self.thinking.is_off:
            if _reasons(service):
                options = replace(options, thinking_token_budget=self.thinking.budget_tokens)
            else:
                notes.append("thinking.budget_tokens was left out: this model does not reason.")
        messages, continues = self._conversation(options)
        effort = self._effort() or options.reasoning_effort
        options = replace(options, continue_final_message=continues, reasoning_effort=effort)
        return self.to_conversation(messages, options, self._params(service)), notes

    def _conversation(self, options: ChatOptions) -> tuple[list[Message], bool | None]:
        """The messages, and whether the reply continues the last."""
        if not self.messages:
            raise RequestError("There must be at least one message.", "messages")
        system = SystemTurn(self.system if isinstance(self.system, str) else [*(self.system or [])])
        messages = chat_messages([system, *self.messages])
        is_told = options.continue_final_message is not None or options.add_generation_prompt
        if is_told or not messages or (last := messages[-1]).role != "assistant":
            return messages, options.continue_final_message
        if last.tool_calls:
            raise RequestError("The last message has a tool_use, so a tool_result must follow it.", "messages")
        if last.reasoning_content and not last.content:  # under a template that drops it, it would come again as text
            raise RequestError("The last message has only thinking, which cannot be continued.", "messages")
        return (messages, True) if last.content else (messages[:-1], None)

    def _effort(self) -> str | None:
        if self.thinking.is_off:
            return "none"
        changes = [turn.output_config for turn in self.messages if isinstance(turn, SystemTurn)]
        efforts = (config.effort for config in reversed([self.output_config, *changes]) if config)
        return next(filter(None, efforts), None)

    def _params(self, service: Service) -> SamplingParams:
        wanted = self.output_config.format or self.output_format
        if self.output_format not in (None, wanted):
            raise RequestError("Give one constraint, not output_config.format and output_format.", "output_format")
        constraint = self.constraint(service.config, StructuredOutputs(json=wanted.schema) if wanted else None)
        body = replace(self, stop=self.stop_sequences or self.stop)
        return body.sampling_params(service.defaults, constraint, max_tokens=self.max_tokens or None)


def _reasons(service: Service) -> bool:
    template = service.chat.for_tools
    return bool(template and template.markers) or service.config.reasoning_parser not in (None, "none")
