"""`/v1/chat/completions`."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from asyncspec.chat.conversation import ChatOptions, Conversation
from asyncspec.chat.messages import Message, ToolCall, text_of
from asyncspec.chat.parser import Delta
from asyncspec.chat.prompt import ChatPrompt
from asyncspec.engine.defaults import SamplingDefaults
from asyncspec.types.errors import RequestError
from asyncspec.types.events import Event
from gateway.completions.reply import ReplyRenderer, finish_reason
from gateway.completions.request import CompletionFields
from gateway.http.job import Job
from gateway.http.service import Service
from gateway.openai.chat_options import with_chat_options
from gateway.openai.logprobs import TokenLogprob, token_logprobs
from gateway.openai.reasoning import ReasoningTokens
from gateway.settings import GatewayConfig


@with_chat_options()
class ChatRequest(CompletionFields, kw_only=True):
    messages: list[Message]
    max_completion_tokens: int | None = None
    max_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    include_reasoning: bool = True
    return_prompt_text: bool = False

    def translate(self, config: GatewayConfig, defaults: SamplingDefaults) -> Conversation:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        max_tokens = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        logprobs = self.top_logprobs if self.logprobs else None
        params = self.params(
            config, defaults, max_tokens=max_tokens, logprobs=logprobs, prompt_logprobs=self.prompt_logprobs
        )
        return self.to_conversation(self.messages, ChatOptions.of(self), params)

    @property
    def echoed(self) -> str:
        """With `echo`, the content begins with that of the last message, if it is the assistant's."""
        last = self.messages[-1]
        return text_of(last.content) if self.echo and last.role == "assistant" else ""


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
    finish_reason: Literal["stop", "length", "tool_calls", "repetition"]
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
    truncation = body.truncation
    conversation = body.translate(service.config, service.defaults)
    prompt = await job.prepare_chat(replace(conversation, kept_text=truncation and truncation.characters(service)))
    request, text = prompt.request, prompt.text
    if truncation:
        has_added = bool(conversation.options.add_special_tokens)
        kept = truncation.apply(service, request.prompt, request.params, has_added=has_added)
        prompt = replace(prompt, request=replace(request, prompt=kept))
    await job.submit(prompt.request, priority=body.priority)
    if len(prompt.request.prompt) < len(request.prompt):
        text = service.tokenizer.decode(prompt.request.prompt)
    renderers = [_ChoiceRenderer(index, body, prompt, service) for index in range(body.n)]
    reply = ReplyRenderer(
        job,
        body.reply_id("chatcmpl", job.id),
        model,
        "chat.completion",
        "chat.completion.chunk",
        prompt.request.prompt if body.return_token_ids else None,
        text if body.return_prompt_text else None,
        body.prompt_logprobs,
    )
    return await reply.render(body, renderers)


class _ChoiceRenderer:
    def __init__(self, index: int, body: ChatRequest, prompt: ChatPrompt, service: Service) -> None:
        self._index = index
        self._body = body
        self._prompt_ids = prompt.request.prompt if body.return_token_ids else None
        self._parser = prompt.parser()
        self._tokenizer = tokenizer = service.tokenizer
        self._as_ids = body.names_tokens_by_id(service.config)
        self._hidden = None if body.include_reasoning else ReasoningTokens(prompt, tokenizer)

    def opening(self) -> list[object]:
        delta = {"role": "assistant", "content": self._body.echoed}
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
            reason = finish_reason(self._parser.finish_reason(finish), finish)
            parts.append(ChunkChoice(self._index, {}, reason, finish.stop_reason))
        return [*parts]

    def whole(self, event: Event) -> ChatChoice:
        assert event.finish
        parser = self._parser
        parser.feed(event.text, final=True)
        content = self._body.echoed + parser.content or (None if parser.calls else "")
        reasoning = None if self._hidden else parser.reasoning or None
        shown = self._shown(event) or replace(event, tokens=[], logprobs=[])
        return ChatChoice(
            self._index,
            ReplyMessage("assistant", content, reasoning, reasoning, parser.calls or None),
            self._logprobs(shown),
            finish_reason(parser.finish_reason(event.finish), event.finish),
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
        if not self._body.logprobs:
            return None
        return ChatLogprobs(token_logprobs(self._tokenizer, event.logprobs or [], as_ids=self._as_ids))
