"""One response, from its first event to its last. JSON, SSE and the WebSocket all send these events."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Iterator

import msgspec
from msgspec.structs import asdict, replace

from asyncspec.chat.prompt import ChatPrompt
from asyncspec.types.events import Event
from gateway.http.errors import ApiError
from gateway.http.job import Job
from gateway.http.sse import WireEvent
from gateway.openai.reasoning import ReasoningTokens
from gateway.openai.usage import metrics_of, prediction_details
from gateway.responses.history import History, InputItem
from gateway.responses.logprobs import MessageLogprobs
from gateway.responses.output import Output
from gateway.responses.reply import (
    IncompleteDetails,
    InputDetails,
    MessageItem,
    OutputDetails,
    OutputItem,
    ReasoningItem,
    Response,
    ResponseFailure,
    ResponseUsage,
)
from gateway.responses.request import ResponseRequest
from gateway.responses.store import Store, Stored
from gateway.responses.tools import Toolbox
from gateway.responses.trace import Tracer


class ResponseRenderer:
    def __init__(
        self,
        job: Job,
        body: ResponseRequest,
        response: Response,
        prompt: ChatPrompt,
        history: History,
        toolbox: Toolbox,
        store: Store | None,
        *,
        continues: bool,
    ) -> None:
        self.response = response
        self._job = job
        self._history = history
        self._generates = body.generates
        self._continues = continues  # the history's last message
        self._store = store
        self._tokenizer = job.service.tokenizer
        self._parser = prompt.parser()
        self._logprobs = MessageLogprobs(self._tokenizer, self._parser, prompt.request.params.skip_special_tokens)
        self._output = Output(self._parser, self._logprobs, toolbox, with_summary=body.wants_summary)
        self._tracer = Tracer(self._tokenizer) if body.trace else None
        self._numbers = itertools.count()
        self._reasoning = ReasoningTokens(prompt, self._tokenizer)
        self._shows_reasoning = body.include_reasoning

    async def steps(self) -> AsyncIterator[list[WireEvent]]:
        """The events, grouped by the step that gave them. Closing the job ends the response as cancelled."""
        opening = ({"type": f"response.{kind}", "response": self.response} for kind in ("created", "in_progress"))
        yield self._stamped(opening)
        try:
            async for _, event in self._job.events():
                if self._generates and (events := self._stamped(self._step(event))):
                    yield events
        except ApiError as error:
            self.response = replace(self.response, error=ResponseFailure(error.detail.message))
        except (asyncio.CancelledError, GeneratorExit):  # the client has left, but its next turn may cite what it got
            self._stamped(self._finish())
            raise
        yield self._stamped(self._finish())

    def _step(self, event: Event) -> Iterator[WireEvent]:
        answer = self._reasoning.take_from(event)
        if self._tracer and (shown := event if self._shows_reasoning else answer):
            self._tracer.add(shown)
        self._logprobs.add(event.logprobs or [])
        for delta in self._parser.feed(event.text, final=event.finish is not None):
            if self._shows_reasoning or delta.kind != "reasoning":
                yield from self._output.add(delta)

    def _finish(self) -> Iterator[WireEvent]:
        finish = self._job.finishes.get(0)
        whole = finish is not None and (finish.reason == "stop" or not self._generates)
        if self._generates:
            yield from self._output.finish("completed" if whole else "incomplete")

        response = replace(self.response, output=self._output.items, usage=self._usage(), metrics=metrics_of(self._job))
        response.guide = self._job.guide
        if finish:
            response.status = "completed" if whole else "incomplete"
            response.incomplete_details = None if whole else IncompleteDetails()
            response.stop_reason = finish.stop_reason
        else:
            response.status = "failed" if response.error else "cancelled"
        self.response = response
        if self._store:
            self._keep(self._store)
        last = "incomplete" if response.status == "cancelled" else response.status
        yield {"type": f"response.{last}", "response": response} | self._trace()

    def _stamped(self, events: Iterator[WireEvent]) -> list[WireEvent]:
        return [
            event | {"sequence_number": next(self._numbers)} | (self._trace() if "delta" in event else {})
            for event in events
        ]

    def _trace(self) -> WireEvent:
        return {"trace": self._tracer.take()} if self._tracer else {}

    def _usage(self) -> ResponseUsage:
        job, predicted = self._job, prediction_details(self._job)
        return ResponseUsage(
            input_tokens=job.prompt_tokens,
            input_tokens_details=InputDetails(job.cached_tokens),
            output_tokens=job.completion_tokens,
            output_tokens_details=OutputDetails(**asdict(predicted), reasoning_tokens=self._reasoning.count),
            total_tokens=job.prompt_tokens + job.completion_tokens,
        )

    def _keep(self, store: Store) -> None:
        messages, output = self._history.messages, self.response.output
        for item in output:
            store.put(item.id, _as_input(item))
        if self.response.error:
            return
        if self._generates and self._continues and messages:
            messages = [*messages[:-1], self._parser.appended_to(messages[-1])]
        elif self._generates:
            messages = [*messages, self._parser.message()]
        conversation = msgspec.json.encode(replace(self._history, messages=messages))
        ids = tuple(item.id for item in output)
        store.put(self.response.id, Stored(msgspec.json.encode(self.response), conversation, ids))


def _as_input(item: OutputItem) -> bytes:
    """Without logprobs or a summary, which no prompt needs."""
    if isinstance(item, MessageItem):
        return msgspec.json.encode(InputItem(role=item.role, content=item.content[0].text))
    return msgspec.json.encode(replace(item, summary=[]) if isinstance(item, ReasoningItem) else item)
