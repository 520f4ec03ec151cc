"""The asyncio driver: admission, the step loop, and one stream for each request.

Steps run on a thread of their own while the loop serves sockets. That thread and the loop take turns to change the
core, so there are no locks: the loop notes each change to a stream, and applies it once the thread has stopped.
"""

import asyncio
import logging
import threading
from contextlib import ExitStack
from copy import copy
from weakref import WeakValueDictionary

from msgspec.structs import replace

from asyncspec.decoding.choice import Choice, make_choices
from asyncspec.decoding.rules import make_group
from asyncspec.engine.core import Outcomes
from asyncspec.engine.defaults import as_configured
from asyncspec.engine.loading import load_core
from asyncspec.engine.stream import Stream
from asyncspec.engine.watchdog import DaemonThread, Watchdog
from asyncspec.guides.compiler.cache import GuideCompiler
from asyncspec.models.files import ModelFiles
from asyncspec.scheduling.costs import RunSize
from asyncspec.scheduling.sequence import Group
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import EngineError, GuideError, OverloadedError, UnavailableError
from asyncspec.types.events import Speculation, Stats
from asyncspec.types.guide import CompiledGuide
from asyncspec.types.request import Request

logger = logging.getLogger(__name__)

_HUNG_SECONDS, _HUNG_FACTOR = 60, 4  # a step has hung after so long, plus so many times the longest one's forecast
_ABORT_SECONDS = 5  # for a hung step to end, once its runner has been aborted


class Engine:
    def __init__(self, config: EngineConfig, files: ModelFiles | None = None) -> None:
        """Blocks while the model loads. The engine then belongs to the event loop of its first request."""
        self.config = config
        self.files = files or ModelFiles.of(config)
        self.tokenizer = self.files.tokenizer
        with ExitStack() as cleanup:
            self._guides = GuideCompiler(self.tokenizer, config.guided_decoding_backend)  # starts as the model loads
            cleanup.callback(self._guides.close)
            self._core, self.info = load_core(config, self.files, cleanup)
            self._step_thread = DaemonThread("step", _ABORT_SECONDS)
            cleanup.callback(self._step_thread.close)
            self._cleanup = cleanup.pop_all()

        self._choices: dict[Stream, list[Choice]] = {}  # of every request that has not ended
        self._streams: dict[Choice, Stream] = {}  # of every choice in the core
        self._groups: WeakValueDictionary[str, Group] = WeakValueDictionary()
        self._groups_lock = threading.Lock()
        self._changed: dict[Stream, None] = {}  # an ordered set
        self._open = 0  # choices in `_choices`
        self._submitting = 0  # choices of requests that are not there yet
        self._posted = False  # a step's outcomes are on their way from the step thread to the loop
        self._driver: asyncio.Task[None] | None = None
        self._stopped: EngineError | None = None
        longest = self._core.scheduler.costs.seconds([RunSize(self.info.max_rows, 1, self.info.max_model_len)])
        self._watchdog = Watchdog(config.hung_step_seconds or _HUNG_SECONDS + _HUNG_FACTOR * longest, self._give_up)

    @property
    def healthy(self) -> bool:
        return self._stopped is None and self._core.runner.healthy

    def check_capacity(self) -> None:
        """Raises what `submit` would raise for any request now, so that a caller can spare itself the tokenizing."""
        if not self.healthy:
            raise UnavailableError(str(self._stopped or "The engine has stopped, since it has lost part of its model."))
        queue = self.config.max_waiting_requests
        if queue is not None and self._open + self._submitting >= self.info.max_sequences + queue:
            raise OverloadedError("The queue is full.")

    async def submit(self, request: Request) -> Stream:
        """Raises RequestError, OverloadedError or EngineError. Safe to cancel."""
        self.check_capacity()
        request = as_configured(request, self.config)
        self._submitting += request.params.n
        try:
            constraint = request.params.structured_outputs
            guide = await self._guides.compile(constraint) if constraint else None
            choices = await asyncio.to_thread(self._make_choices, request, guide)
        finally:
            self._submitting -= request.params.n
        if self._stopped:
            raise UnavailableError(str(self._stopped))

        stream = Stream(choices[0].rules.seed, guide.report if guide else None, len(choices), self._note)
        self._choices[stream] = choices
        self._open += len(choices)
        self._note(stream)
        for choice in choices:
            if choice.finish_reason:  # its committed output had already ended
                stream.put(choice.event([], 0, []))
        return stream

    def stats(self) -> Stats:
        scheduler, totals = self._core.scheduler, self._core.totals
        counts = totals.speculation
        page_bytes, state_bytes = scheduler.pool.filled_bytes(self.info.runner)
        return replace(
            totals,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            pages_used=scheduler.pool.pressure,
            page_bytes=page_bytes,
            state_bytes=state_bytes,
            preemptions=scheduler.preemptions,
            draft_length=totals.draft_length if self._core.busy else 0.0,
            speculation=Speculation(counts.steps, dict(counts.drafted), dict(counts.accepted)),
        )

    async def close(self) -> None:
        """Ends every stream with an error, and frees the model."""
        self._stop(UnavailableError("The engine has been shut down."))
        while self._driver and not self._driver.done():
            aborted = self._watchdog.fired
            await asyncio.wait([self._driver], timeout=_ABORT_SECONDS)
            if aborted and self._driver.cancel():
                self._cleanup.pop_all()  # the hung step may yet use the model's memory
                self._guides.close()
        self._cleanup.close()

    def _make_choices(self, request: Request, guide: CompiledGuide | None) -> list[Choice]:
        """Runs on neither the loop nor the step's thread, since a client decides its cost."""
        if not (group := self._groups.get(request.group)):
            group = make_group(request, self.tokenizer)
            self._core.speculator.read(group)
            if request.group:
                with self._groups_lock:  # when their replica is lost, a group's prompts all arrive at once
                    group = self._groups.setdefault(request.group, group)
        request = replace(request, prediction=group.prediction)  # a replica gets a copy with each prompt
        return make_choices(request, guide, self.tokenizer, self.info.max_model_len, group)

    def _note(self, stream: Stream) -> None:
        self._changed[stream] = None
        if not self._stopped and (self._driver is None or self._driver.done()):
            self._driver = asyncio.create_task(self._drive())

    async def _drive(self) -> None:
        """Runs for as long as there is work, so an idle engine costs nothing."""
        loop = asyncio.get_running_loop()
        try:
            self._apply_changes()
            with self._watchdog:
                while self._core.busy:
                    self._deliver(await self._step_thread.run(lambda: self._take_steps(loop)))
                    self._apply_changes()
        except Exception as error:
            logger.exception("The engine cannot go on.")
            self._stop(EngineError(f"The engine has stopped after an internal error ({type(error).__name__})."))

    def _give_up(self, seconds: float) -> None:
        reason = f"The engine has stopped, since a step has hung for {seconds:.3g} s."
        logger.error(reason)
        self._stop(UnavailableError(reason))
        self._core.runner.abort(reason)

    def _take_steps(self, loop: asyncio.AbstractEventLoop) -> Outcomes:
        """Steps on while the loop keeps up and has nothing to change, which spares each step two wake-ups."""
        while True:
            outcomes = self._core.step(self._may_go_on)
            if self._changed or self._posted or not self._core.busy:
                return outcomes
            self._posted = True
            loop.call_soon_threadsafe(self._deliver, outcomes)

    def _may_go_on(self) -> bool:
        """Whether the next step may be launched without the changes that are waiting. On a CPU, a step is too long."""
        return self.info.runner.on_gpu or not self._changed

    def _apply_changes(self) -> None:
        """A paused request leaves the core like an ended one. The prefix cache makes its return cheap."""
        changed, self._changed = self._changed, {}
        for stream in changed:
            for choice in self._choices.get(stream, ()):
                if stream.ended or stream.paused:
                    if self._streams.pop(choice, None):
                        self._core.remove(choice)
                elif choice not in self._streams and not choice.finish_reason:
                    self._streams[choice] = stream
                    self._core.add(choice)
            if stream.ended:
                self._open -= len(self._choices.pop(stream, ()))

    def _deliver(self, outcomes: Outcomes) -> None:
        self._watchdog.feed()
        for choice, outcome in outcomes.items():
            stream = self._streams[choice]
            if isinstance(outcome, GuideError):
                stream.end(EngineError(str(outcome)))
            elif isinstance(outcome, Exception):
                stream.end(EngineError(f"The request failed on an internal error ({type(outcome).__name__})."))
            else:
                stream.put(outcome)
        self._posted = False

    def _stop(self, error: EngineError) -> None:
        self._stopped = self._stopped or error
        for stream in self._choices:
            stream.end(copy(self._stopped))
