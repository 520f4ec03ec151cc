"""One admitted request, from its text to its last event."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

import msgspec
from msgspec.structs import replace

from asyncspec.chat.conversation import Conversation
from asyncspec.chat.messages import text_of
from asyncspec.chat.prompt import ChatPrompt
from asyncspec.engine.stream import Stream
from asyncspec.types.errors import RequestError
from asyncspec.types.events import Event, Finish, Speculation
from asyncspec.types.guide import GuideReport, Steering
from asyncspec.types.request import Request
from gateway.http.errors import CLIENT_LEFT, REQUEST_ID, ApiError, as_api_error, logger
from gateway.http.service import Result, Service


class Job:
    """Made by `admit`, which also closes it."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.id = secrets.token_hex(12)
        self.created = int(time.time())
        self.started = time.monotonic()
        self.first_token_at: float | None = None
        self.error: ApiError | None = None
        self.prompt_tokens = 0
        self.completion_tokens = 0
        self.finishes: dict[int, Finish] = {}  # by choice
        self.hides_output = False  # for a client that wants only its prompt's logprobs
        self._cut: ApiError | None = None
        self._waiting: asyncio.Timeout | None = None
        self._streams: list[Stream] = []
        self._n = 1
        self._steered: list[Steering] = []

    def cut(self, error: ApiError) -> None:
        """Ends the request with this error, whatever it is waiting for."""
        self._cut = self._cut or error
        if self._waiting and not self._waiting.expired():
            self._waiting.reschedule(0)
        for stream in self._streams:
            stream.end(self._cut)

    @asynccontextmanager
    async def unless_cut(self) -> AsyncIterator[None]:
        """For every wait before the events."""
        try:
            if not self._cut:
                async with asyncio.timeout(None) as self._waiting:
                    yield
        except TimeoutError:
            if not self._cut:
                raise
        finally:
            self._waiting = None
        if self._cut:
            raise self._cut

    async def offload(self, work: Callable[[], Result]) -> Result:
        async with self.unless_cut():
            return await self.service.offload(work)

    async def prepare_chat(self, conversation: Conversation) -> ChatPrompt:
        """`Chat.prepare`, off the loop."""
        messages = conversation.messages
        calls = [message.tool_calls for message in messages if message.tool_calls]
        characters = sum(len(text_of(message.content)) for message in messages)
        characters += len(msgspec.json.encode([calls, conversation.options.tools, conversation.options.documents]))
        self.service.check_length(0 if conversation.kept_text else characters, len(messages))
        self.service.check_length(len(conversation.prediction))
        return await self.offload(lambda: self.service.chat.prepare(conversation))

    async def tokenize(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        self.service.check_length(len(text))
        tokenizer = self.service.tokenizer
        return await self.offload(lambda: tokenizer.encode(text, add_special_tokens=add_special_tokens))

    async def submit(self, *requests: Request, priority: object = None) -> None:
        """Raises whatever is wrong with a request, so call it before sending anything. All have the same `n`."""
        engine = self.service.engine
        if priority is None or engine.config.scheduling_policy != "priority":
            priority = 0
        if type(priority) is not int or not -(2**63) <= priority < 2**63:
            raise RequestError("priority must be a whole number of 64 bits.", "priority")
        for request in requests:
            if self._streams:  # so that one seed replays a whole batch
                request = replace(request, params=replace(request.params, seed=self.seed))
            elif request.params.seed is None and (seeds := self.service.seeds):
                request = replace(request, params=replace(request.params, seed=seeds.getrandbits(31)))
            async with self.unless_cut():
                stream = await engine.submit(replace(request, priority=priority, group=self.id))
                self._streams.append(stream)
            stream.read_timeout = self.service.config.stall_seconds
            self._n = request.params.n
            self.prompt_tokens += len(request.prompt)

    async def events(self) -> AsyncIterator[tuple[int, Event]]:
        """Each event with its choice's number, counted over all prompts. Raises ApiError."""
        source = _numbered(self._streams[0], 0) if len(self._streams) == 1 else _merged(self._streams, self._n)
        try:
            async for choice, event in source:
                self.first_token_at = self.first_token_at or time.monotonic()
                if self.hides_output:
                    event = _without_output(event)
                self.completion_tokens += len(event.tokens)
                if event.steered:
                    self._steered += [replace(steering, choice=choice) for steering in event.steered]
                if event.finish:
                    self.finishes[choice] = event.finish
                yield choice, event
        except Exception as error:
            self.error = as_api_error(error)
            raise self.error from None

    @property
    def seed(self) -> int:
        return self._streams[0].seed

    @property
    def guide(self) -> GuideReport | None:
        report = self._streams[0].guide
        return report and report.adding(self._steered)

    @property
    def cut_short(self) -> bool:
        return len(self.finishes) < len(self._streams) * self._n

    @property
    def cached_tokens(self) -> int:
        """Counts each prompt's first choice alone, since the others find its pages in the cache."""
        return sum(finish.cached_tokens for choice, finish in self.finishes.items() if choice % self._n == 0)

    def speculation(self) -> Speculation:
        total = Speculation()
        for finish in self.finishes.values():
            total.add(finish.speculation)
        return total

    def close(self) -> None:
        for stream in self._streams:
            stream.close()


@contextmanager
def admit(service: Service, route: str) -> Iterator[Job]:
    """However the block ends, the job's streams are closed, and it is logged and counted. Raises only ApiError."""
    job = Job(service)
    status = CLIENT_LEFT
    with service.in_progress(job.cut), _time_limit(job):
        try:
            service.check_health()
            service.engine.check_capacity()
            yield job
            status = CLIENT_LEFT if job.cut_short else 200
        except Exception as error:
            job.error = as_api_error(error)
            job.error.headers[REQUEST_ID] = job.id
            raise job.error from None
        finally:
            job.close()
            _record(job, route, job.error.status if job.error else status)


@contextmanager
def _time_limit(job: Job) -> Iterator[None]:
    if (seconds := job.service.config.max_request_seconds) is None:
        yield
        return
    error = ApiError(504, f"The request took longer than the limit of {seconds:g} seconds.", code="time_limit")
    timer = asyncio.get_running_loop().call_later(seconds, job.cut, error)
    try:
        yield
    finally:
        timer.cancel()


def _record(job: Job, route: str, status: int) -> None:
    """Logs nothing that the client wrote. That rules out error messages, which may quote it."""
    now, metrics = time.monotonic(), job.service.prometheus
    metrics.count(route, status)
    line = f"id={job.id} route={route} status={status} seconds={now - job.started:.3f}"
    if job.first_token_at is not None:
        first_token = job.first_token_at - job.started
        speculation = job.speculation()
        line += (
            f" first_token_seconds={first_token:.3f} prompt_tokens={job.prompt_tokens}"
            f" cached_tokens={job.cached_tokens} completion_tokens={job.completion_tokens}"
            f" drafted={sum(speculation.drafted.values())} accepted={sum(speculation.accepted.values())}"
        )
        metrics.first_token.observe(first_token)
        if status == 200:
            metrics.latency.observe(now - job.started)
            if (gaps := job.completion_tokens / len(job.finishes) - 1) > 0:
                metrics.per_token.observe((now - job.first_token_at) / gaps)
    logger.info(line)


def _without_output(event: Event) -> Event:
    finish = event.finish and replace(event.finish, reason="length", stop_reason=None, completion_tokens=0)
    return replace(event, tokens=[], text="", sources=[], logprobs=[], finish=finish, steered=())


async def _numbered(stream: Stream, first: int) -> AsyncIterator[tuple[int, Event]]:
    async for event in stream:
        yield first + event.index, event


async def _merged(streams: list[Stream], n: int) -> AsyncIterator[tuple[int, Event]]:
    """Reads one event ahead in each stream and no more, so that a slow client still pauses them all."""

    def read(number: int) -> asyncio.Future[Event | None]:
        return asyncio.ensure_future(anext(streams[number], None))

    reads = {read(number): number for number in range(len(streams))}
    try:
        while reads:
            done, _ = await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED)
            for future in done:
                number = reads.pop(future)
                if event := future.result():
                    reads[read(number)] = number
                    yield number * n + event.index, event
    finally:
        for future in reads:
            if not future.cancel():
                future.exception()  # or asyncio would log it as never retrieved
