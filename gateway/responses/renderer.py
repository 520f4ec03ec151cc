"""One response, from its request to its last event. JSON, SSE and the WebSocket all send these events."""

import itertools
from collections.abc import AsyncIterator, Iterator

import msgspec
from msgspec.structs import asdict, replace

from asyncspec.chat.messages import Message
from asyncspec.chat.prompt import ChatPrompt
from asyncspec.types.events import Event
from gateway.http.errors import ApiError
from gateway.http.job import Job
from gateway.openai.reasoning import ReasoningTokens
from gateway.openai.usage import metrics_of, prediction_details
from gateway.responses.logprobs import MessageLogprobs
from gateway.responses.output import Output, WireEvent
from gateway.responses.reply import (
    IncompleteDetails,
    InputDetails,
    OutputDetails,
    Response,
    ResponseFailure,
    ResponseUsage,
)
from gateway.responses.request import ResponseRequest, TextFormat, TextOptions
from gateway.responses.store import Store, Stored
from gateway.responses.trace import Tracer


async def start_response(
    job: Job, body: ResponseRequest, shared: Store, private: Store | None = None
) -> "ResponseRenderer":
    """Raises whatever is wrong with the request. `private` is a WebSocket's own store, for `store: false`."""
    body.check()
    model = job.service.model_name(body.model)
    history = _history(body.previous_response_id, shared, private)
    messages = await job.offload(lambda: msgspec.json.decode(history, type=list[Message]) + body.messages())
    prompt = await job.prepare_chat(body.translate(messages, job.service.config, job.service.defaults))
    await job.submit(prompt.request, priority=body.priority)
    response = _new_response(job, body, prompt, model)
    return ResponseRenderer(job, body, response, prompt, messages, shared if body.store else private)


def response_id(job: Job) -> str:
    return f"resp_{job.id}"


class ResponseRenderer:
    def __init__(
        self,
        job: Job,
        body: ResponseRequest,
        response: Response,
        prompt: ChatPrompt,
        messages: list[Message],
        store: Store | None,
    ) -> None:
        self.response = response
        self._job = job
        self._messages = messages
        self._continues = body.continue_final_message
        self._store = store
        self._tokenizer = job.service.tokenizer
        self._parser = prompt.parser()
        self._logprobs = MessageLogprobs(self._tokenizer, self._parser, prompt.request.params.skip_special_tokens)
        self._output = Output(self._parser, self._logprobs)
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
                if events := self._stamped(self._step(event)):
                    yield events
        except ApiError as error:
            self.response = replace(self.response, error=ResponseFailure(error.detail.message))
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
        whole = finish is not None and finish.reason == "stop"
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
        if self._store and not response.error:
            self._store.put(response.id, self._to_store())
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

    def _to_store(self) -> Stored:
        *earlier, last = self._messages
        reply = [self._parser.appended_to(last)] if self._continues else [last, self._parser.message()]
        return Stored(msgspec.json.encode(self.response), msgspec.json.encode(earlier + reply))


def _history(previous_id: str | None, *stores: Store | None) -> bytes:
    if not previous_id:
        return b"[]"
    for store in stores:
        if store and (entry := store.get(previous_id)):
            return entry.conversation
    message = "The previous response was not stored, or has been dropped; send the whole conversation as input."
    raise ApiError(400, message, param="previous_response_id", code="previous_response_not_found")


def _new_response(job: Job, body: ResponseRequest, prompt: ChatPrompt, model: str) -> Response:
    text = body.text or TextOptions()
    return Response(
        id=response_id(job),
        created_at=job.created,
        model=model,
        instructions=body.instructions,
        previous_response_id=body.previous_response_id,
        store=body.store,
        metadata=body.metadata or {},
        max_output_tokens=prompt.request.params.max_tokens,
        temperature=prompt.request.params.temperature,
        top_p=prompt.request.params.top_p,
        text=replace(text, format=text.format or TextFormat("text")),
        tools=body.tools or [],
        tool_choice=body.tool_choice,
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning=body.reasoning,
        seed=job.seed,
        guide=job.guide,
    )
