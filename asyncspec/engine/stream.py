"""One request's events on their way to its reader."""

import asyncio
from collections import deque
from collections.abc import Callable

from asyncspec.types.errors import EngineError
from asyncspec.types.events import Event
from asyncspec.types.guide import GuideReport

BACKLOG = 256  # unread events, or tokens with logprobs, for each choice, at which a request is paused


class Stream:
    """All choices interleaved. A reader that falls behind pauses its request, and one that stays away is dropped."""

    def __init__(self, seed: int, guide: GuideReport | None, choices: int, notify: Callable[["Stream"], None]) -> None:
        """`notify` is called whenever `paused` or `ended` changes."""
        self.seed = seed
        self.guide = guide
        self.read_timeout = 60.0  # seconds without a read for which a paused request is kept
        self._unfinished = choices
        self._backlog = BACKLOG * choices
        self._notify = notify
        self._events: deque[Event] = deque()
        self._unread = 0
        self._arrived = asyncio.Event()
        self._error: Exception | None = None
        self._deadline: asyncio.TimerHandle | None = None

    @property
    def paused(self) -> bool:
        return self._deadline is not None

    @property
    def ended(self) -> bool:
        """Whether the last event has been put."""
        return not self._unfinished

    def __aiter__(self) -> "Stream":
        return self

    async def __anext__(self) -> Event:
        """Ends after every choice's finish, or after `close`. Raises EngineError. Safe to cancel."""
        while not self._events:
            if self._error:
                raise self._error
            if self.ended:
                raise StopAsyncIteration
            self._arrived.clear()
            await self._arrived.wait()
        if self.paused and self._unread <= self._backlog // 2:
            self._unpause()
        elif self.paused:
            self._wait_for_reader()
        self._unread -= _weight(self._events[0])
        return self._events.popleft()

    def close(self) -> None:
        """Cancels the request, if it has not ended. Always call it."""
        self._events.clear()
        self.end()

    def put(self, event: Event) -> None:
        if self.ended:
            return
        self._events.append(event)
        self._unread += _weight(event)
        self._arrived.set()
        if event.finish:
            self._unfinished -= 1
        if self.ended:
            self._unpause()
        elif self._unread >= self._backlog and not self.paused:
            self._wait_for_reader()
            self._notify(self)

    def end(self, error: Exception | None = None) -> None:
        """The reader gets the events so far, and then the error."""
        if not self.ended:
            self._unfinished, self._error = 0, error
            self._arrived.set()
            self._unpause()

    def _wait_for_reader(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = asyncio.get_running_loop().call_later(self.read_timeout, self._drop)

    def _drop(self) -> None:
        self._events.clear()
        self.end(EngineError(f"The reply went unread for {self.read_timeout:.0f} seconds, so it was dropped."))

    def _unpause(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None
        self._notify(self)


def _weight(event: Event) -> int:
    return len(event.logprobs or ()) or 1
