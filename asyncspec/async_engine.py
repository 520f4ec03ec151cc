"""The Python API for asyncio programs: prompts in, a stream of outputs out, through the engine the server uses."""

import asyncio
import itertools
import logging
import os
import random
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, closing, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from msgspec import Struct
from msgspec.structs import replace

from asyncspec.chat.conversation import ChatOptions, Conversation
from asyncspec.chat.messages import Message
from asyncspec.chat.prompt import Chat, ChatPrompt
from asyncspec.chat.template import load_templates
from asyncspec.engine.defaults import load_defaults
from asyncspec.engine.driver import Engine
from asyncspec.engine.options import convert_option, engine_config
from asyncspec.engine.stream import Stream
from asyncspec.inputs import ChatArguments, PromptLike, read, read_params, read_prompt
from asyncspec.models.files import ModelFiles
from asyncspec.outputs import CompletionOutput, RequestOutput, advance
from asyncspec.types.events import Stats
from asyncspec.types.request import Request, SamplingParams

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

logger = logging.getLogger(__name__)

Messages = Sequence[Mapping[str, Any] | Message]
Outputs = AsyncGenerator[RequestOutput, None]


class Prepared(Struct, frozen=True):
    id: str
    text: str | None
    request: Request
    chat: ChatPrompt | None = None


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
        self._template = convert_option("chat_template", chat_template or None, str | None)
        files = ModelFiles.of(config)
        if isinstance(reasoning_parser, bool) or reasoning_parser == "":
            reasoning_parser = "think" if reasoning_parser else "none"
        self._chat = Chat(
            files,
            self._template,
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
        prepared = await self._prepare(prompt, sampling_params, request_id, output_type, priority)
        async with aclosing(self._run(prepared)) as outputs:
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
        prepared = await self._prepare_chat(messages, sampling_params, request_id, output_type, priority, **options)
        async with aclosing(self._run(prepared)) as outputs:
            async for output in outputs:
                yield output

    def get_tokenizer(self) -> "PreTrainedTokenizerFast":
        """One of transformers', with the engine's vocabulary and template. Changing it does not change the engine."""
        return self._for_transformers

    def stats(self) -> Stats:
        return self._engine.stats()

    async def close(self) -> None:
        """Frees the model. Requests that are still running raise EngineError."""
        await self._engine.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @cached_property
    def _for_transformers(self) -> "PreTrainedTokenizerFast":
        """Built from the engine's own parts, so that a GGUF file and `tokenizer=` need no path of their own."""
        from transformers import PreTrainedTokenizerFast  # takes seconds

        tokenizer = self._tokenizer
        sources = {name: one.source for name, one in load_templates(self._engine.files, self._template).items()}
        roles = PreTrainedTokenizerFast.SPECIAL_TOKENS_ATTRIBUTES
        specials = {role: text for role in roles if (text := tokenizer.special_token(role))}
        specials.setdefault("eos_token", tokenizer.decode(tokenizer.eos_ids[:1]))
        return PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
            tokenizer_object=tokenizer.backend,  # which it copies
            chat_template=sources if "tool_use" in sources else sources.get("default"),
            model_max_length=self._engine.info.max_model_len,
            name_or_path=self._engine.files.tokenizer_files.name,
            **specials,
        )

    # LLM takes these steps one at a time for a whole batch: prepare, check, run.

    async def _prepare(
        self,
        prompt: PromptLike,
        sampling_params: SamplingParams | None,
        request_id: str | None = None,
        output_type: Any = None,
        priority: int = 0,
    ) -> Prepared:
        given = read_prompt(prompt)
        params, request_id = self._begin(sampling_params, output_type, request_id)
        tokens = given.prompt_token_ids
        if tokens is None:
            tokens = await asyncio.to_thread(self._tokenizer.encode, given.prompt or "", add_special_tokens=True)
        prediction = await asyncio.to_thread(self._tokenizer.encode, given.prediction) if given.prediction else []
        request = Request(tokens, params, prediction, given.cache_salt or "", priority=read(priority, int, "priority"))
        return Prepared(request_id, given.prompt, request)

    async def _prepare_chat(
        self,
        messages: Messages,
        sampling_params: SamplingParams | None,
        request_id: str | None = None,
        output_type: Any = None,
        priority: int = 0,
        **options: Any,
    ) -> Prepared:
        checked = read(messages, list[Message], "messages")
        given = read(options, ChatArguments, "chat options")
        params, request_id = self._begin(sampling_params, output_type, request_id)
        while given.tools and self._tool_warnings:
            logger.warning("%s", self._tool_warnings.pop())
        conversation = Conversation(
            checked, ChatOptions.of(given), params, prediction=given.prediction or "", cache_salt=given.cache_salt or ""
        )
        prompt = await asyncio.to_thread(self._chat.prepare, conversation)
        request = replace(prompt.request, priority=read(priority, int, "priority"))
        return Prepared(request_id, prompt.text, request, prompt)

    async def _check(self, prepared: Prepared) -> None:
        """Raises what `_run` would before its first step. A stream that is closed at once never reaches a step."""
        (await self._submit(prepared.request)).close()

    async def _run(self, prepared: Prepared) -> Outputs:
        request, chat = prepared.request, prepared.chat
        with closing(await self._submit(request)) as stream:
            choices = [CompletionOutput(index) for index in range(request.params.n)]
            output = RequestOutput(prepared.id, prepared.text, request.prompt, choices, stream.seed, stream.guide)
            async for event in stream:
                output = advance(output, event, self._tokenizer)
                yield replace(output, outputs=[_with_message(one, chat) for one in output.outputs]) if chat else output

    def _begin(
        self, params: SamplingParams | None, output_type: Any, request_id: str | None
    ) -> tuple[SamplingParams, str]:
        """Runs before a request first waits, so that ids and seeds follow the order of the calls."""
        params = read_params(params or self._default_params, output_type)
        if params.seed is None:
            params.seed = self._seeds.getrandbits(53)
        return params, request_id or str(next(self._ids))

    async def _submit(self, request: Request) -> Stream:
        async with self._compiling if request.params.structured_outputs else nullcontext():
            return await self._engine.submit(request)


def _with_message(choice: CompletionOutput, prompt: ChatPrompt) -> CompletionOutput:
    if not choice.finished():
        return choice
    parser = prompt.parser()
    parser.feed(choice.text, final=True)
    return replace(choice, message=parser.message())
