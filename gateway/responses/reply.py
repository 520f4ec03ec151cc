"""A response and its output items, as they go on the wire."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from asyncspec.types.guide import GuideReport
from gateway.openai.logprobs import TokenLogprob
from gateway.openai.usage import CompletionDetails, Metrics
from gateway.responses.request import ReasoningOptions, TextOptions
from gateway.responses.tools import ResponseTool, ResponseToolChoice

ItemStatus = Literal["in_progress", "completed", "incomplete"]
Status = Literal["in_progress", "completed", "incomplete", "failed", "cancelled"]


class OutputText(Struct, tag="output_text"):
    text: str
    logprobs: list[TokenLogprob] = []
    annotations: list[Any] = []


class ReasoningText(Struct, tag="reasoning_text"):
    text: str


class SummaryText(Struct, tag="summary_text"):
    text: str


class MessageItem(Struct, tag="message"):
    id: str
    status: ItemStatus = "in_progress"
    content: list[OutputText] = []
    role: Literal["assistant"] = "assistant"


class ReasoningItem(Struct, tag="reasoning"):
    id: str
    status: ItemStatus = "in_progress"
    content: list[ReasoningText] = []
    summary: list[SummaryText] = []


class CallItem(Struct, tag="function_call"):
    id: str
    call_id: str
    name: str
    arguments: str = ""
    status: ItemStatus = "in_progress"
    namespace: str | UnsetType = UNSET


class CustomCallItem(Struct, tag="custom_tool_call"):
    id: str
    call_id: str
    name: str
    input: str = ""
    status: ItemStatus = "in_progress"
    namespace: str | UnsetType = UNSET


OutputItem = MessageItem | ReasoningItem | CallItem | CustomCallItem


class InputDetails(Struct):
    cached_tokens: int
    cache_write_tokens: int = 0


class OutputDetails(CompletionDetails):
    reasoning_tokens: int


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: InputDetails
    output_tokens: int
    output_tokens_details: OutputDetails
    total_tokens: int


class IncompleteDetails(Struct):
    reason: Literal["max_output_tokens"] = "max_output_tokens"


class ResponseFailure(Struct):
    message: str
    code: Literal["server_error"] = "server_error"


class Response(Struct, kw_only=True):
    id: str
    object: Literal["response"] = "response"
    created_at: int
    model: str
    status: Status = "in_progress"
    output: list[OutputItem] = []
    usage: ResponseUsage | None = None
    incomplete_details: IncompleteDetails | None = None
    error: ResponseFailure | None = None

    # The request, echoed.
    instructions: str | None
    previous_response_id: str | None
    store: bool
    metadata: dict[str, Any]
    max_output_tokens: int | None
    temperature: float
    top_p: float
    text: TextOptions
    tools: list[ResponseTool]
    tool_choice: ResponseToolChoice
    parallel_tool_calls: bool
    reasoning: ReasoningOptions | None
    truncation: Literal["auto", "disabled"]

    # Ours, as on a chat completion.
    seed: int
    guide: GuideReport | None
    stop_reason: str | int | None = None
    metrics: Metrics | None = None

    notes: list[str] = []  # ours too: what was left out of the request
