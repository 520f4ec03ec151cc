"""A guided reply's latest positions, which say whether it may end where a stop would cut it."""

from collections import deque

from asyncspec.types.guide import Guide


class Trail:
    def __init__(self, stops: list[str]) -> None:
        self._reach = max(map(len, stops), default=0)  # how far before the latest token a cut can be, in characters
        self._text = ""  # the end of the reply, from the oldest position on
        self._length = 0  # of the whole reply
        self._positions: deque[tuple[int, Guide]] = deque()  # each with the number of characters before it

    def add(self, guide: Guide | None, text: str) -> None:
        """Takes a token's text and the position before it, which is None in the middle of a character."""
        positions = self._positions
        if guide:
            positions.append((self._length, guide))
        while len(positions) > 1 and positions[1][0] <= self._length - self._reach:
            start, _ = positions.popleft()
            self._text = self._text[positions[0][0] - start :]
        self._text += text
        self._length += len(text)

    def can_end_without(self, characters: int) -> bool:
        """Whether the reply could end if it lost its last few characters."""
        end, first = self._length - characters, self._positions[0][0]
        start, guide = next(position for position in reversed(self._positions) if position[0] <= end)
        return guide.can_end_after(self._text[start - first : end - first].encode())
