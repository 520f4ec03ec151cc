"""A reply, as it is sent."""

from typing import Any, Literal

from msgspec import Struct

from asyncspec.types.guide import GuideReport
from gateway.openai.usage import Metrics

StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded"]


class ReplyText(Struct, tag_field="type", tag="text"):
    text: str = ""


class ReplyThinking(Struct, tag_field="type", tag="thinking"):
    thinking: str = ""
    signature: str = ""


class ReplyToolUse(Struct, tag_field="type", tag="tool_use"):
    id: str
    name: str
    input: Any = {}


ReplyBlock = ReplyText | ReplyThinking | ReplyToolUse


class ThinkingTokens(Struct):
    thinking_tokens: int


class MessageUsage(Struct):
    """The three counts of input add up to the prompt. Caching costs nothing, so none is counted as its creation."""

    input_tokens: int
    cache_read_input_tokens: int
    output_tokens: int
    output_tokens_details: ThinkingTokens
    cache_creation_input_tokens: int = 0


class MessageReply(Struct, tag_field="type", tag="message", kw_only=True, omit_defaults=True):
    id: str
    role: Literal["assistant"]
    model: str
    content: list[ReplyBlock]
    stop_reason: StopReason | None
    stop_sequence: str | None
    usage: MessageUsage
    seed: int
    notes: list[str] = []
    guide: GuideReport | None = None
    metrics: Metrics | None = None


class TokenCount(Struct, omit_defaults=True):
    input_tokens: int
    notes: list[str] = []
