"""One reply's events. A reply that is not streamed is the message that they leave behind."""

from collections.abc import AsyncIterator

from msgspec.structs import replace

from asyncspec.chat.prompt import ChatPrompt
from gateway.http.job import Job
from gateway.http.sse import WireEvent
from gateway.messages.content import Content
from gateway.messages.reply import MessageReply, MessageUsage, StopReason, ThinkingTokens
from gateway.messages.request import MessagesRequest
from gateway.openai.reasoning import ReasoningTokens
from gateway.openai.usage import metrics_of


class MessageRenderer:
    def __init__(self, job: Job, body: MessagesRequest, prompt: ChatPrompt, model: str, notes: list[str]) -> None:
        self._job = job
        self._params = prompt.request.params
        self._parser = prompt.parser()
        self._reasoning = ReasoningTokens(prompt, job.service.tokenizer)
        self._includes_reasoning = body.include_reasoning
        self._content = Content(displays_thinking=body.thinking.is_displayed)
        self.message = MessageReply(
            id=f"msg_{job.id}",
            role="assistant",
            model=model,
            content=[],
            stop_reason=None,
            stop_sequence=None,
            usage=self._usage(),
            seed=job.seed,
            notes=notes,
            guide=job.guide,
        )

    async def steps(self) -> AsyncIterator[list[WireEvent]]:
        """The events, grouped by the step that gave them. Raises ApiError."""
        yield [{"type": "message_start", "message": self.message}]
        async for _, event in self._job.events():
            self._reasoning.take_from(event)
            deltas = self._parser.feed(event.text, final=event.finish is not None)
            shown = [delta for delta in deltas if self._includes_reasoning or delta.kind != "reasoning"]
            if events := [each for delta in shown for each in self._content.add(delta)]:
                yield events
            if event.finish:
                yield [*self._content.end_block(), self._sum_up(), {"type": "message_stop"}]

    def _sum_up(self) -> WireEvent:
        reason, sequence = self._stop()
        ending = {"stop_reason": reason, "stop_sequence": sequence}
        figures = {"usage": self._usage(), "guide": self._job.guide, "metrics": metrics_of(self._job)}
        self.message = replace(self.message, content=self._content.blocks, **ending, **figures)
        return {"type": "message_delta", "delta": ending, **figures}

    def _stop(self) -> tuple[StopReason, str | None]:
        job, finish = self._job, self._job.finishes[0]
        if finish.reason == "length":
            is_full = job.prompt_tokens + finish.completion_tokens == job.service.engine.info.max_model_len
            by_context = is_full and finish.completion_tokens != self._params.max_tokens
            return "model_context_window_exceeded" if by_context else "max_tokens", None
        if self._parser.calls:
            return "tool_use", None
        if finish.stop_reason in self._params.stop_strings:
            return "stop_sequence", str(finish.stop_reason)
        return "end_turn", None

    def _usage(self) -> MessageUsage:
        """What was cached is known only at the end."""
        job, thinking = self._job, ThinkingTokens(self._reasoning.count)
        return MessageUsage(job.prompt_tokens - job.cached_tokens, job.cached_tokens, job.completion_tokens, thinking)
