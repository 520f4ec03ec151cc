"""What every endpoint shares: the engine, and the one way into and out of a request."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from asyncspec.chat.prompt import Chat
from asyncspec.types.errors import OverloadedError
from gateway.http.errors import REQUEST_ID, ApiError, as_api_error, logger
from gateway.http.job import Job
from gateway.http.metrics import Meters
from gateway.settings import GatewayConfig

if TYPE_CHECKING:
    from gateway.http.backend import AnyEngine

Result = TypeVar("Result")

CLIENT_LEFT = 499  # nginx's status for it
_TOKENIZER_THREADS = 2  # so that one long prompt does not hold up the short ones


class Service:
    def __init__(self, engine: AnyEngine, config: GatewayConfig) -> None:
        self.engine = engine
        self.config = config
        self.chat = Chat(engine.checkpoint, engine.tokenizer, config.chat_template, config.reasoning_parser)
        self.model_names = [name for name in config.served_model_names if name] or [engine.info.model]
        self.meters = Meters(self.model_names[0], engine.stats)
        self.draining = False
        self._jobs = 0
        self._drained = asyncio.Event()
        self._threads = ThreadPoolExecutor(_TOKENIZER_THREADS, "tokenizer")
        self._offloaded = 0
        self._longest_token = max(map(len, engine.tokenizer.pieces))

    def model_name(self, asked: str) -> str:
        """The name to put in a reply."""
        if asked and asked not in self.model_names:
            message = f"The model {asked[:200]!r} is not served here; {self.model_names[0]!r} is."
            raise ApiError(404, message, param="model", code="model_not_found")
        return asked or self.model_names[0]

    def check_health(self) -> None:
        if self.draining:
            raise ApiError(503, "The server is shutting down.", code="shutting_down")
        if not self.engine.healthy:
            raise ApiError(503, "The engine has stopped.", code="engine_stopped")

    @contextmanager
    def admit(self, route: str) -> Iterator[Job]:
        """However the block ends, the job's streams are closed, and it is logged and counted. Raises only ApiError."""
        job = Job(self)
        self._jobs += 1
        status = CLIENT_LEFT
        try:
            self.check_health()
            self.engine.check_capacity()
            yield job
            status = CLIENT_LEFT if job.cut_short else 200
        except Exception as error:
            job.error = as_api_error(error)
            job.error.headers[REQUEST_ID] = job.id
            raise job.error from None
        finally:
            job.close()
            self._record(job, route, job.error.status if job.error else status)
            self._jobs -= 1
            if self.draining and not self._jobs:
                self._drained.set()

    async def drain(self) -> None:
        """Refuses new requests, and returns when the others have ended."""
        self.draining = True
        if self._jobs:
            await self._drained.wait()

    async def offload(self, work: Callable[[], Result]) -> Result:
        """Runs work whose cost a client chooses on another thread. Cancelled before it starts, it never does."""
        limit = self.engine.config.max_waiting_requests
        if limit is not None and self._offloaded >= limit + self.engine.config.max_num_seqs:
            raise OverloadedError("Too many prompts are waiting to be tokenized.")
        self._offloaded += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        finally:
            self._offloaded -= 1

    def check_length(self, characters: int, messages: int = 1) -> None:
        """Refuses, without tokenizing it, a prompt that is too long even if every token were the longest."""
        context = self.engine.info.max_model_len
        if characters > context * self._longest_token or messages > context:
            size = f"{messages} messages" if messages > context else f"{characters} characters"
            message = f"A prompt of {size} cannot fit the model's maximum context length of {context} tokens."
            raise ApiError(400, message, param="prompt", code="context_length_exceeded")

    def check_choices(self, choices: int) -> None:
        if choices > self.config.max_choices:
            message = f"A request may ask for {self.config.max_choices} choices, counting n for each prompt."
            raise ApiError(400, message, param="n")

    def _record(self, job: Job, route: str, status: int) -> None:
        """The line holds nothing that the client wrote, so no error message either."""
        now = time.monotonic()
        self.meters.count(route, status)
        line = f"id={job.id} route={route} status={status} seconds={now - job.started:.3f}"
        if job.first_token_at is not None:
            first_token = job.first_token_at - job.started
            speculation = job.speculation()
            line += (
                f" first_token_seconds={first_token:.3f} prompt_tokens={job.prompt_tokens}"
                f" cached_tokens={job.cached_tokens} completion_tokens={job.completion_tokens}"
                f" drafted={sum(speculation.drafted.values())} accepted={sum(speculation.accepted.values())}"
            )
            self.meters.first_token.observe(first_token)
            if status == 200:
                self.meters.latency.observe(now - job.started)
                if (gaps := job.completion_tokens / len(job.finishes) - 1) > 0:
                    self.meters.per_token.observe((now - job.first_token_at) / gaps)
        logger.info(line)
