"""Bounds the bytes of all requests in progress together."""

from collections.abc import Callable

from gateway.http.errors import ApiError

FREE_BYTES = 16 * 1024  # of each request, so that a small one is never refused; the limit on connections bounds these
REFUSAL = "refusal"  # in a scope's state: the error for a request whose body was dropped to make room

Refuse = Callable[[ApiError], None]


class Buffers:
    """Until a request's last byte has arrived, it may be refused to make room. The longest silent goes first."""

    def __init__(self, limit: int) -> None:
        self.used = 0
        self._limit = limit
        self._sizes: dict[object, int] = {}
        self._arriving: dict[object, Refuse] = {}  # the longest silent first

    def add(self, holder: object, size: int, refuse: Refuse) -> None:
        """`refuse` may be called at once or later, and must drop what has arrived."""
        before = self._sizes.get(holder, 0)
        self._sizes[holder] = before + size
        if more := _counted(before + size) - _counted(before):
            self.used += more
            self.complete(holder)
            self._arriving[holder] = refuse
        while self.used > self._limit:
            silent, refuse = next(iter(self._arriving.items()))
            self.release(silent)
            refuse(ApiError(429, "The server holds too many large requests.", code="buffers_full"))

    def complete(self, holder: object) -> None:
        self._arriving.pop(holder, None)

    def release(self, holder: object) -> None:
        self.complete(holder)
        self.used -= _counted(self._sizes.pop(holder, 0))


def _counted(size: int) -> int:
    return max(0, size - FREE_BYTES)
