"""Notices, from the event loop, that work on another thread has stopped making progress."""

import asyncio
from collections.abc import Callable

_TICKS = 20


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
