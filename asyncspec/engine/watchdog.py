"""For work that may hang: a watchdog that notices it from the event loop, and a thread that can be left behind."""

import asyncio
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
_Job = tuple[Callable[[], Any], Future[Any]]

_TICKS = 20


class DaemonThread:
    """Runs jobs in turn. A ThreadPoolExecutor would keep the process from exiting for as long as one of them hangs."""

    def __init__(self, name: str, exit_seconds: float) -> None:
        """Closing, which garbage collection and exit do too, waits up to `exit_seconds` for the job under way."""
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        thread = threading.Thread(target=_work, args=[self._jobs], name=name, daemon=True)
        thread.start()
        self.close = weakref.finalize(self, _finish, self._jobs, thread, exit_seconds)

    def run(self, job: Callable[[], T]) -> asyncio.Future[T]:
        future: Future[T] = Future()
        self._jobs.put((job, future))
        return asyncio.wrap_future(future)


def _work(jobs: SimpleQueue[_Job | None]) -> None:
    while _do(jobs.get()):  # no variable holds the last job, which would keep its owner alive
        pass


def _do(job: _Job | None) -> bool:
    if job and job[1].set_running_or_notify_cancel():
        try:
            job[1].set_result(job[0]())
        except BaseException as error:
            job[1].set_exception(error)
    return job is not None


def _finish(jobs: SimpleQueue[_Job | None], thread: threading.Thread, seconds: float) -> None:
    jobs.put(None)
    if thread is not threading.current_thread():
        thread.join(seconds)


class Watchdog:
    """Watches while it is entered. It counts ticks, so that time for which the whole process was paused is no hang."""

    def __init__(self, seconds: float, on_hang: Callable[[float], None]) -> None:
        self.fired = False
        self._seconds = seconds
        self._on_hang = on_hang
        self._ticks = 0

    def __enter__(self) -> None:
        self.feed()
        self._tick()

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()

    def feed(self) -> None:
        self._ticks = 0

    def _tick(self) -> None:
        self._ticks += 1
        if self._ticks > _TICKS:
            self.fired = True
            self._on_hang(self._seconds)
        else:
            self._timer = asyncio.get_running_loop().call_later(self._seconds / _TICKS, self._tick)
