"""Bytes in, whole characters out, with stop strings found on the way. Chunking changes nothing."""

import codecs
from collections.abc import Iterator


class Detokenizer:
    def __init__(self, stops: list[str]) -> None:
        self._stops = stops
        self._initials = {stop[0] for stop in stops}
        self._longest = max(map(len, stops), default=0)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.queued: list[bytes] = []  # pieces that are decoded only once text is asked for; not with stop strings
        self._released: list[str] = []
        self._held = ""
        self._newest = 0  # how many of the held characters the last piece added

    @property
    def held(self) -> int:
        """Characters not yet released."""
        return len(self._held)

    @property
    def mid_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def add(self, piece: bytes) -> str:
        """Returns the characters that the piece completes."""
        if self.queued:
            piece, self.queued = b"".join(self.queued) + piece, []
        text = self._decoder.decode(piece)
        self._held += text
        self._newest = len(text)
        return text

    def stops(self) -> Iterator[tuple[str, int]]:
        """Each stop string that the last piece completed, and where it starts in the held text. Earliest end first."""
        held = self._held
        if any(stop in held for stop in self._stops):
            for end in range(len(held) - self._newest + 1, len(held) + 1):
                yield from ((stop, end - len(stop)) for stop in self._stops if held.endswith(stop, 0, end))

    def text(self) -> str:
        """The whole reply."""
        if self.queued:
            self.add(b"")
        return "".join(self._released) + self._held

    def cut(self, end: int) -> None:
        self._held = self._held[:end]

    def release(self, *, final: bool) -> str:
        """The new text, but for a tail that may begin a stop string. A character left unfinished is dropped."""
        text, self._held = self._held, ""
        if self.queued:
            text += self._decoder.decode(b"".join(self.queued))
            self.queued.clear()
        if self._stops and not final:
            end = self._possible_stop(text)
            text, self._held = text[:end], text[end:]
        self._released.append(text)
        return text

    def _possible_stop(self, held: str) -> int:
        for start in range(max(0, len(held) - self._longest + 1), len(held)):
            if held[start] in self._initials and any(stop.startswith(held[start:]) for stop in self._stops):
                return start
        return len(held)
