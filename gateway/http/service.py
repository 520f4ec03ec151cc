"""What every endpoint shares: the engine, the chat template, the sampling defaults, the limits and the metrics."""

import asyncio
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from asyncspec.chat.prompt import Chat
from asyncspec.engine.defaults import SamplingDefaults
from asyncspec.models.files import ModelFiles
from asyncspec.types.errors import OverloadedError
from gateway.http.buffers import Buffers, Refuse
from gateway.http.engine import AnyEngine
from gateway.http.errors import ApiError
from gateway.http.metrics import PrometheusMetrics
from gateway.settings import GatewayConfig

Result = TypeVar("Result")

_TOKENIZER_THREADS = 2  # so that one long prompt does not hold up the short ones


class Service:
    def __init__(self, engine: AnyEngine, chat: Chat, defaults: SamplingDefaults, config: GatewayConfig) -> None:
        self.engine = engine
        self.config = config
        self.chat = chat
        self.defaults = defaults
        self.tokenizer = chat.tokenizer
        self.model_names = [name for name in config.served_model_names if name] or [engine.info.model]
        self.prometheus = PrometheusMetrics(self.model_names[0], engine.stats)
        self.seeds = None if config.seed is None else random.Random(config.seed)  # for requests that have none
        self.draining = False
        self.buffers = Buffers(config.buffered_bytes)
        self._jobs: set[Refuse] = set()  # the way to cut each short
        self._drained = asyncio.Event()
        self._threads = ThreadPoolExecutor(_TOKENIZER_THREADS, "tokenizer")
        self._offloaded = 0
        self.longest_token = max(map(len, chat.tokenizer.pieces))

    def model_name(self, asked: str) -> str:
        """The name to put in a reply."""
        if asked and asked not in self.model_names:
            message = f"The model {asked[:200]!r} is not served here; {self.model_names[0]!r} is."
            raise ApiError(404, message, param="model", code="model_not_found")
        return asked or self.model_names[0]

    def check_health(self) -> None:
        if self.draining:
            raise _shutting_down()
        if not self.engine.healthy:
            raise ApiError(503, "The engine has stopped.", code="engine_stopped")

    @contextmanager
    def in_progress(self, cut: Refuse) -> Iterator[None]:
        """`drain` waits for this block to end."""
        self._jobs.add(cut)
        try:
            yield
        finally:
            self._jobs.remove(cut)
            if self.draining and not self._jobs:
                self._drained.set()

    async def drain(self) -> None:
        """Refuses new requests, and returns when the others have ended."""
        self.draining = True
        if self._jobs:
            await self._drained.wait()

    def cut_all(self) -> None:
        for cut in self._jobs:
            cut(_shutting_down())

    async def offload(self, work: Callable[[], Result]) -> Result:
        """Runs work on another thread, since a client decides its cost. Cancelling drops work that has not begun."""
        limit = self.engine.config.max_waiting_requests
        if limit is not None and self._offloaded >= limit + self.engine.info.max_sequences:
            raise OverloadedError("Too many prompts are waiting to be tokenized.")
        self._offloaded += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        finally:
            self._offloaded -= 1

    def check_length(self, characters: int, messages: int = 1) -> None:
        """Refuses, without tokenizing it, a prompt that is too long even if every token were the longest."""
        context = self.engine.info.max_model_len
        if characters > context * self.longest_token or messages > context:
            size = f"{messages} messages" if messages > context else f"{characters} characters"
            message = f"A prompt of {size} cannot fit the model's maximum context length of {context} tokens."
            raise ApiError(400, message, param="prompt", code="context_length_exceeded")

    def check_choices(self, choices: int) -> None:
        if choices > self.config.max_choices:
            message = f"A request may ask for {self.config.max_choices} choices, counting n for each prompt."
            raise ApiError(400, message, param="n")


def _shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down.", code="shutting_down")


def load_chat(files: ModelFiles, config: GatewayConfig) -> Chat:
    """Call it before starting an engine: a bad template is then refused at once, with nothing to shut down."""
    return Chat(
        files,
        config.chat_template,
        tool_call_parser=config.tool_call_parser,
        reasoning_parser=config.reasoning_parser,
        template_variables=config.default_chat_template_kwargs,
    )
