"""Makes a guide of a position that may refuse a token of its own mask."""

from dataclasses import dataclass

from asyncspec.guides.positions.base import Position
from asyncspec.guides.positions.vocabulary import Vocabulary
from asyncspec.types.errors import GuideError
from asyncspec.types.guide import Steering
from asyncspec.types.mask import Mask, contains


@dataclass(slots=True)
class RetryingGuide:
    """A refused pick is made again under the same noise, without the tokens that start as wrongly as it did."""

    vocabulary: Vocabulary
    position: Position
    steered: tuple[Steering, ...] = ()
    remaining: Mask | None = None  # the mask, once a pick has been refused here
    retry: "RetryingGuide | None" = None

    def forced(self) -> int | None:
        return self.position.forced()

    def expected(self) -> int | None:
        return self.position.expected()

    def allows(self, token: int) -> bool:
        return self.position.allows(token) and (self.remaining is None or contains(self.remaining, token))

    def mask(self) -> Mask | None:
        return self.position.mask() if self.remaining is None else self.remaining

    def can_end_after(self, data: bytes) -> bool:
        return self.position.can_end_after(data)

    def after(self, token: int) -> "RetryingGuide":
        if moved := self.position.after(token):
            return RetryingGuide(self.vocabulary, moved, moved.steered)
        piece, last, size = self.vocabulary.tokens[token], self.position, 1
        while size < len(piece) and (moved := last.read(piece[size - 1 : size])):
            last, size = moved, size + 1
        mask = self.mask()
        remaining = (self.vocabulary.full_mask if mask is None else mask) & ~self.vocabulary.starting_with(piece[:size])
        if not remaining.any():
            raise GuideError("The guide cannot continue: it finds no item or key that is not a repeat.")
        retry = RetryingGuide(self.vocabulary, self.position, (last.steering("repeat"),), remaining)
        return RetryingGuide(self.vocabulary, self.position, retry=retry)
