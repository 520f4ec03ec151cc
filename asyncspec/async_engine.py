"""The Python API for asyncio programs: prompts in, a stream of outputs out, through the engine the server uses."""

import asyncio
import itertools
import logging
import os
import random
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, closing, nullcontext
from typing import Any, Self

from msgspec.structs import replace

from asyncspec.chat.conversation import ChatOptions, Conversation
from asyncspec.chat.messages import Message
from asyncspec.chat.prompt import Chat, ChatPrompt
from asyncspec.engine.defaults import load_defaults
from asyncspec.engine.driver import Engine
from asyncspec.engine.options import convert_option, engine_config
from asyncspec.inputs import ChatArguments, PromptLike, read, read_params, read_prompt
from asyncspec.models.files import ModelFiles
from asyncspec.outputs import CompletionOutput, RequestOutput, advance
from asyncspec.types.events import Stats
from asyncspec.types.request import Request, SamplingParams

logger = logging.getLogger(__name__)

Messages = Sequence[Mapping[str, Any] | Message]
Outputs = AsyncGenerator[RequestOutput, None]


class AsyncEngine:
    """Loads a model, and blocks until it is ready. Use it on one event loop; requests made at once share steps."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        seed: int | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        default_chat_template_kwargs: Mapping[str, Any] | None = None,
        tool_call_parser: str | None = None,
        reasoning_parser: str | bool | None = None,
        max_waiting_requests: int | None = None,
        **options: Any,
    ) -> None:
        """`options` are the flags of `asyncspec serve`. `seed` decides the seeds of requests that have none."""
        config = replace(engine_config({"model": model, **options}), max_waiting_requests=max_waiting_requests)
        template = convert_option("chat_template", chat_template or None, str | None)
        files = ModelFiles.of(config)
        if isinstance(reasoning_parser, bool) or reasoning_parser == "":
            reasoning_parser = "think" if reasoning_parser else "none"
        self._chat = Chat(
            files,
            template,
            tool_call_parser=convert_option("tool_call_parser", tool_call_parser, str | None),
            reasoning_parser=convert_option("reasoning_parser", reasoning_parser, str | None),
            template_variables=convert_option(
                "default_chat_template_kwargs", default_chat_template_kwargs, dict[str, Any] | None
            ),
        )
        self._tool_warnings = self._chat.warnings  # kept for a program that uses tools
        self._tokenizer = files.tokenizer
        self._default_params = SamplingParams(**load_defaults(config, files.checkpoint).fields)
        self._seeds = random.Random(seed)
        self._ids = itertools.count()
        # The wait for a compiler has a time limit. A large batch waits here, where none applies.
        self._compiling = asyncio.Semaphore(4)
        self._engine = Engine(config, files)  # last, so that no refusal leaves it running

    async def generate(
        self,
        prompt: PromptLike,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        output_type: Any = None,
        priority: int = 0,
    ) -> Outputs:
        """Yields the output so far after each step. Closing the generator or cancelling its task ends the request."""
        given = read_prompt(prompt)
        params, request_id = self._begin(sampling_params, output_type, request_id)
        tokens = given.prompt_token_ids
        if tokens is None:
            tokens = await asyncio.to_thread(self._tokenizer.encode, given.prompt or "", add_special_tokens=True)
        prediction = await asyncio.to_thread(self._tokenizer.encode, given.prediction) if given.prediction else []
        request = Request(tokens, params, prediction, given.cache_salt or "")
        async with aclosing(self._run(request_id, given.prompt, request, priority)) as outputs:
            async for output in outputs:
                yield output

    async def chat(
        self,
        messages: Messages,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        output_type: Any = None,
        priority: int = 0,
        **options: Any,
    ) -> Outputs:
        """As `generate`, for a conversation. `options` are the fields of ChatArguments."""
        checked = read(messages, list[Message], "messages")
        given = read(options, ChatArguments, "chat options")
        params, request_id = self._begin(sampling_params, output_type, request_id)
        while given.tools and self._tool_warnings:
            logger.warning("%s", self._tool_warnings.pop())
        conversation = Conversation(
            checked, ChatOptions.of(given), params, prediction=given.prediction or "", cache_salt=given.cache_salt or ""
        )
        prompt = await asyncio.to_thread(self._chat.prepare, conversation)
        async with aclosing(self._run(request_id, prompt.text, prompt.request, priority)) as outputs:
            async for output in outputs:
                yield replace(output, outputs=[_with_message(choice, prompt) for choice in output.outputs])

    def stats(self) -> Stats:
        return self._engine.stats()

    async def close(self) -> None:
        """Frees the model. Requests that are still running raise EngineError."""
        await self._engine.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _begin(
        self, params: SamplingParams | None, output_type: Any, request_id: str | None
    ) -> tuple[SamplingParams, str]:
        """Runs before a request first waits, so that ids and seeds follow the order of the calls."""
        params = read_params(params or self._default_params, output_type)
        if params.seed is None:
            params.seed = self._seeds.getrandbits(53)
        return params, request_id or str(next(self._ids))

    async def _run(self, request_id: str, text: str | None, request: Request, priority: int) -> Outputs:
        request = replace(request, priority=read(priority, int, "priority"))
        async with self._compiling if request.params.structured_outputs else nullcontext():
            stream = await self._engine.submit(request)
        with closing(stream):
            choices = [CompletionOutput(index) for index in range(request.params.n)]
            output = RequestOutput(request_id, text, request.prompt, choices, stream.seed, stream.guide)
            async for event in stream:
                output = advance(output, event, self._tokenizer)
                yield output


def _with_message(choice: CompletionOutput, prompt: ChatPrompt) -> CompletionOutput:
    if not choice.finished():
        return choice
    parser = prompt.parser()
    parser.feed(choice.text, final=True)
    return replace(choice, message=parser.message())
