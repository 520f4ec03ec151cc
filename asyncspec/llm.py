"""The blocking Python API, shaped like vLLM's LLM class."""

import asyncio
import os
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import aclosing, closing, contextmanager
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self, TypeVar

from tqdm.auto import tqdm

from asyncspec.async_engine import AsyncEngine, Messages, Outputs, Prepared
from asyncspec.chat.messages import Message
from asyncspec.inputs import PromptLike
from asyncspec.outputs import RequestOutput
from asyncspec.types.errors import EngineError, RequestError
from asyncspec.types.events import Stats
from asyncspec.types.request import SamplingParams

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

T = TypeVar("T")
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """Runs an AsyncEngine on a thread of its own, so it also works where a loop is running, as in a notebook."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        """Takes AsyncEngine's options. A batch of any size may wait, so there is no limit on the queue."""
        self._engine = AsyncEngine(model, **options | {"max_waiting_requests": None})
        self._thread = _EngineThread(self._engine)
        self._finalizer = weakref.finalize(self, self._thread.stop)  # also runs at exit

    def generate(
        self,
        prompts: PromptLike | Sequence[PromptLike],
        sampling_params: Params = None,
        *,
        output_type: Any = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. `sampling_params` is one for all, or one for each."""
        batch = [prompts] if isinstance(prompts, str | Mapping) else _batch(prompts, Integral)
        return self._run(self._engine._prepare, batch, sampling_params, use_tqdm, output_type=output_type)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        output_type: Any = None,
        use_tqdm: bool = True,
        **options: Any,
    ) -> list[RequestOutput]:
        """One output for each conversation. `options` are those of AsyncEngine.chat."""
        batch = _batch(messages, Mapping | Message)
        return self._run(
            self._engine._prepare_chat, batch, sampling_params, use_tqdm, output_type=output_type, **options
        )

    def get_tokenizer(self) -> "PreTrainedTokenizerFast":
        """See AsyncEngine.get_tokenizer."""
        return self._engine.get_tokenizer()

    def stats(self) -> Stats:
        async def read() -> Stats:
            return self._engine.stats()

        return self._thread.call(read)

    def close(self) -> None:
        """Frees the model now. Garbage collection and exit do so too."""
        self._finalizer()
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(
        self,
        prepare: Callable[..., Awaitable[Prepared]],
        batch: list[Any],
        params: Params,
        use_tqdm: bool,
        **options: Any,
    ) -> list[RequestOutput]:
        each = list(params) if isinstance(params, Sequence) else [params] * len(batch)
        if len(each) != len(batch):
            raise RequestError(f"There are {len(batch)} prompts and {len(each)} sampling_params.", "sampling_params")

        async def check(index: int) -> Prepared:
            prepared = await prepare(batch[index], each[index], **options)
            if len(batch) > 1:  # a lone prompt is refused before its first step anyway
                await self._engine._check(prepared)
            return prepared

        streams = [self._engine._run(one) for one in self._thread.call(lambda: _check_all(check, len(batch)))]
        with tqdm(total=len(batch), desc="Processed prompts", unit="prompt", disable=not use_tqdm) as bar:
            return self._thread.call(lambda: _collect(streams, bar))


class _EngineThread(threading.Thread):
    """Holds no reference to its LLM, so that the LLM can be collected."""

    def __init__(self, engine: AsyncEngine) -> None:
        super().__init__(name="asyncspec", daemon=True)
        self._engine = engine
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self.start()

    def run(self) -> None:
        with closing(self._loop):  # not asyncio.run: it starts a thread as it ends, which Python 3.12 forbids at exit
            self._loop.run_until_complete(self._serve())

    def call(self, work: Callable[[], Coroutine[None, None, T]]) -> T:
        if self._stopping.is_set():
            raise EngineError("This LLM is closed.")
        future = asyncio.run_coroutine_threadsafe(work(), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, this ends the requests

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._stopping.set)
        # The garbage collector may call this on one of the engine's threads, which must not wait for itself.
        if threading.current_thread() is threading.main_thread():
            self.join()

    async def _serve(self) -> None:
        await self._stopping.wait()
        await self._engine.close()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)


def _batch(given: Any, part: Any) -> list[Any]:
    """A list of tokens is one prompt, and a list of messages one conversation."""
    items = list(given)
    return [items] if items and isinstance(items[0], part) else items


async def _check_all(check: Callable[[int], Coroutine[None, None, Prepared]], count: int) -> list[Prepared]:
    """Raises the fault of the first prompt that has one."""
    tasks = [asyncio.create_task(check(index)) for index in range(count)]
    try:
        for index, task in enumerate(tasks):
            with _naming(index, count):
                await task
        return [task.result() for task in tasks]
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


@contextmanager
def _naming(index: int, count: int) -> Iterator[None]:
    try:
        yield
    except (RequestError, EngineError) as error:
        if count > 1:  # a note shows only in a traceback
            error.args = (f"Prompt at index {index}: {error}",)
        error.add_note(f"The prompt's index is {index}.")
        raise


async def _collect(streams: list[Outputs], bar: "tqdm[Any]") -> list[RequestOutput]:
    """The last output of each stream. One failure ends them all."""
    started = time.monotonic()
    tokens = 0

    async def finish(index: int, stream: Outputs) -> RequestOutput:
        nonlocal tokens
        with _naming(index, len(streams)):
            async with aclosing(stream):
                async for output in stream:
                    last = output
        tokens += sum(len(choice.token_ids) for choice in last.outputs)
        bar.set_postfix_str(f"{tokens / (time.monotonic() - started):.1f} output tokens/s", refresh=False)
        bar.update()
        return last

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(finish(index, stream)) for index, stream in enumerate(streams)]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]
