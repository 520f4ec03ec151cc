"""`/v1/chat/completions`."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from asyncspec.chat.conversation import ChatOptions, Conversation
from asyncspec.chat.messages import FunctionTool, Message, ToolCall, ToolChoice
from asyncspec.chat.parser import Delta
from asyncspec.chat.prompt import ChatPrompt
from asyncspec.engine.defaults import SamplingDefaults
from asyncspec.models.tokenizer import Tokenizer
from asyncspec.types.errors import RequestError
from asyncspec.types.events import Event
from gateway.completions.reply import ReplyRenderer
from gateway.completions.request import CompletionFields
from gateway.http.job import Job
from gateway.openai.logprobs import TokenLogprob, token_logprobs
from gateway.openai.reasoning import ReasoningTokens
from gateway.settings import GatewayConfig


class ChatRequest(CompletionFields, kw_only=True):
    messages: list[Message]
    max_completion_tokens: int | None = None
    max_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    include_reasoning: bool = True

    tools: list[FunctionTool] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    thinking_token_budget: int | None = None
    reasoning_effort: str | None = None

    def translate(self, config: GatewayConfig, defaults: SamplingDefaults) -> Conversation:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        max_tokens = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        logprobs = self.top_logprobs if self.logprobs else None
        params = self.params(config, defaults, max_tokens=max_tokens, logprobs=logprobs)
        return self.to_conversation(self.messages, ChatOptions.of(self), params)


class ChatLogprobs(Struct):
    content: list[TokenLogprob]


class ReplyMessage(Struct, omit_defaults=True):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str | None = None
    reasoning: str | None = None  # the same text, since clients read one name or the other
    tool_calls: list[ToolCall] | None = None


class ChatChoice(Struct, omit_defaults=True):
    index: int
    message: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: Literal["stop", "length", "tool_calls"]
    stop_reason: str | int | None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None


class ChunkChoice(Struct, omit_defaults=True):
    index: int
    delta: dict[str, Any]
    finish_reason: str | None
    stop_reason: str | int | None = None
    logprobs: ChatLogprobs | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None


async def create_chat_completion(job: Job, body: ChatRequest) -> object:
    service = job.service
    model = service.model_name(body.model)
    service.check_choices(body.n)
    prompt = await job.prepare_chat(body.translate(service.config, service.defaults))
    await job.submit(prompt.request, priority=body.priority)
    renderers = [_ChoiceRenderer(index, body, prompt, service.tokenizer) for index in range(body.n)]
    reply = ReplyRenderer(job, f"chatcmpl-{job.id}", model, "chat.completion", "chat.completion.chunk")
    return await reply.render(body, renderers)


class _ChoiceRenderer:
    def __init__(self, index: int, body: ChatRequest, prompt: ChatPrompt, tokenizer: Tokenizer) -> None:
        self._index = index
        self._body = body
        self._prompt_ids = prompt.request.prompt if body.return_token_ids else None
        self._parser = prompt.parser()
        self._tokenizer = tokenizer
        self._hidden = None if body.include_reasoning else ReasoningTokens(prompt, tokenizer)

    def opening(self) -> list[object]:
        delta = {"role": "assistant", "content": ""}
        return [ChunkChoice(self._index, delta, None, prompt_token_ids=self._prompt_ids)]

    def step(self, event: Event) -> list[object]:
        """A chunk for each part that the step touched, since clients expect one kind of text in a chunk."""
        deltas = self._parser.feed(event.text, final=event.finish is not None)
        if self._hidden:
            deltas = [delta for delta in deltas if delta.kind != "reasoning"]
        parts = [ChunkChoice(self._index, self._delta(delta), None) for delta in deltas]
        if (self._body.logprobs or self._body.return_token_ids) and (shown := self._shown(event)):
            parts = parts or [ChunkChoice(self._index, {}, None)]
            parts[0].logprobs, parts[0].token_ids = self._logprobs(shown), self._token_ids(shown)
        if finish := event.finish:
            parts.append(ChunkChoice(self._index, {}, self._parser.finish_reason(finish), finish.stop_reason))
        return [*parts]

    def whole(self, event: Event) -> ChatChoice:
        assert event.finish
        parser = self._parser
        parser.feed(event.text, final=True)
        content = parser.content or (None if parser.calls else "")
        reasoning = None if self._hidden else parser.reasoning or None
        shown = self._shown(event) or replace(event, tokens=[], logprobs=[])
        return ChatChoice(
            self._index,
            ReplyMessage("assistant", content, reasoning, reasoning, parser.calls or None),
            self._logprobs(shown),
            parser.finish_reason(event.finish),
            event.finish.stop_reason,
            self._token_ids(shown),
            self._prompt_ids,
        )

    def _shown(self, event: Event) -> Event | None:
        """Token ids and logprobs would spell out hidden reasoning."""
        return self._hidden.take_from(event) if self._hidden else event

    def _delta(self, delta: Delta) -> dict[str, Any]:
        match delta.kind:
            case "content":
                return {"content": delta.text}
            case "reasoning":
                return {"reasoning_content": delta.text, "reasoning": delta.text}
            case "call":
                function = {"name": delta.text, "arguments": ""}
                call = {"id": self._parser.calls[delta.index].id, "type": "function", "function": function}
                return {"tool_calls": [{"index": delta.index, **call}]}
            case "arguments":
                return {"tool_calls": [{"index": delta.index, "function": {"arguments": delta.text}}]}

    def _token_ids(self, event: Event) -> list[int] | None:
        return event.tokens if self._body.return_token_ids else None

    def _logprobs(self, event: Event) -> ChatLogprobs | None:
        return ChatLogprobs(token_logprobs(self._tokenizer, event.logprobs or [])) if self._body.logprobs else None
