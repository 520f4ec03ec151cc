"""A semaphore that serves its latest waiter first, so that a backlog does not delay what comes after it."""

import asyncio


class NewestFirst:
    def __init__(self, slots: int) -> None:
        self._free = slots
        self._waiters: list[asyncio.Future[None]] = []

    async def __aenter__(self) -> None:
        if self._free:
            self._free -= 1
            return
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        try:
            await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled():  # it had just been given a slot
                await self.__aexit__()
            elif waiter in self._waiters:
                self._waiters.remove(waiter)
            raise

    async def __aexit__(self, *_: object) -> None:
        while self._waiters:
            if not (waiter := self._waiters.pop()).cancelled():
                waiter.set_result(None)
                return
        self._free += 1
