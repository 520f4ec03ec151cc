"""A conversation and all that is asked of its reply. Every protocol, and the Python API, translates into this."""

from typing import Any, Literal, Self

from msgspec import Struct, field

from asyncspec.chat.messages import FunctionTool, Message, ToolChoice
from asyncspec.types.constraint import GuideOptions
from asyncspec.types.request import SamplingParams

Verbosity = Literal["low", "medium", "high"]


class ChatOptions(Struct, frozen=True, kw_only=True):
    """What decides the prompt and the reply's parts, beside the messages. None means the default."""

    tools: list[FunctionTool] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    thinking_token_budget: int | None = None
    verbosity: Verbosity | None = None
    documents: list[dict[str, str]] | None = None  # for a template that reads them
    add_special_tokens: bool | None = None  # the tokenizer's, such as BOS, on top of those that the template writes

    @classmethod
    def of(cls, body: Struct, **translated: Any) -> Self:
        """Takes each option from `translated`, or else from the body's field of that name.

        A body that has no such field raises AttributeError, so a protocol cannot drop an option unnoticed.
        """
        return cls(
            **{name: getattr(body, name) for name in cls.__struct_fields__ if name not in translated}, **translated
        )


class Conversation(Struct, frozen=True):
    messages: list[Message]
    options: ChatOptions = ChatOptions()
    params: SamplingParams = field(default_factory=SamplingParams)  # its constraint is for the answer alone
    guide_options: GuideOptions | None = None  # for the answer and for tool calls; None: the constraint's own
    prediction: str = ""
    cache_salt: str = ""
    kept_text: slice | None = None  # of the prompt, where it may be truncated
