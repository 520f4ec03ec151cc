"""Finished responses and their output items, kept in memory so that a later request can continue or cite them."""

from collections import OrderedDict

from msgspec import Struct

MAX_BYTES = 64 * 2**20


class Stored(Struct, frozen=True):
    """Encoded, so that its size is known and it shares nothing with a response that has been dropped."""

    response: bytes
    conversation: bytes  # a History, with the reply
    item_ids: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.response) + len(self.conversation)


class Store:
    """Drops what was used longest ago. The newest entry stays whatever its size.

    An item is an entry of its own. It is small, and a conversation that goes on citing it keeps it after its response
    is gone.
    """

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._entries: OrderedDict[str, Stored | bytes] = OrderedDict()
        self._room = max_bytes

    def put(self, key: str, entry: Stored | bytes) -> None:
        """A response, or an item as JSON."""
        self._entries[key] = entry
        self._room -= len(entry)
        while self._room < 0 and len(self._entries) > 1:
            self._drop(next(iter(self._entries)))

    def get(self, response_id: str) -> Stored | None:
        entry = self._used(response_id)
        return entry if isinstance(entry, Stored) else None

    def item(self, item_id: str) -> bytes | None:
        entry = self._used(item_id)
        return entry if isinstance(entry, bytes) else None

    def pop(self, response_id: str) -> Stored | None:
        """With its items."""
        if entry := self.get(response_id):
            for key in response_id, *entry.item_ids:
                self._drop(key)
        return entry

    def _used(self, key: str) -> Stored | bytes | None:
        if entry := self._entries.get(key):
            self._entries.move_to_end(key)
        return entry

    def _drop(self, key: str) -> None:
        self._room += len(self._entries.pop(key, b""))
