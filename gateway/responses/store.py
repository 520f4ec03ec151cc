"""Finished responses, kept in memory so that a later request can continue one."""

from collections import OrderedDict

from msgspec import Struct

_MAX_BYTES = 64 * 2**20


class Stored(Struct, frozen=True):
    """Encoded, so that its size is known and it shares nothing with a response that has been dropped."""

    response: bytes
    conversation: bytes  # a list of Message: the history, the input and the reply, without the instructions

    @property
    def size(self) -> int:
        return len(self.response) + len(self.conversation)


class Store:
    """Drops what was used longest ago. The newest entry stays whatever its size, which the context length limits."""

    def __init__(self, max_bytes: int = _MAX_BYTES) -> None:
        self._entries: OrderedDict[str, Stored] = OrderedDict()
        self._room = max_bytes

    def put(self, response_id: str, entry: Stored) -> None:
        self._entries[response_id] = entry
        self._room -= entry.size
        while self._room < 0 and len(self._entries) > 1:
            self.pop(next(iter(self._entries)))

    def get(self, response_id: str) -> Stored | None:
        if entry := self._entries.get(response_id):
            self._entries.move_to_end(response_id)
        return entry

    def pop(self, response_id: str) -> Stored | None:
        if entry := self._entries.pop(response_id, None):
            self._room += entry.size
        return entry
