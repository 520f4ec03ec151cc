"""Makes a guide of a position that may refuse a token of its own mask."""

from dataclasses import dataclass

from asyncspec.guides.positions.base import Position
from asyncspec.guides.positions.vocabulary import Vocabulary
from asyncspec.types.errors import GuideError
from asyncspec.types.guide import Steering
from asyncspec.types.mask import Mask, contains


@dataclass(slots=True)
class RetryingGuide:
    """A refused pick is made again under the same noise, without the tokens that start as wrongly as it did.

    A model that may not close a string takes the rest of its reply for part of that string, and never ends it. So after
    such a refusal, the string is closed as soon as it is no repeat, and if possible by the token that was refused.

    A model that would go on from its calls with other text must end instead. A mask alone would leave it the choice of
    ending or calling again, and it often calls again, for ever.
    """

    vocabulary: Vocabulary
    position: Position
    steered: tuple[Steering, ...] = ()
    remaining: Mask | None = None  # the mask, if it is smaller than the position's
    closing: bytes = b""  # the first pick that was refused for closing the current string
    retry: "RetryingGuide | None" = None

    def forced(self) -> int | None:
        return self.position.forced()

    def expected(self) -> int | None:
        return self.position.expected()

    def allows(self, token: int) -> bool:
        if self._is_free:
            return 0 <= token < self.vocabulary.size
        return self.position.allows(token) and (self.remaining is None or contains(self.remaining, token))

    def mask(self) -> Mask | None:
        if self._is_free:
            return None
        return self.position.mask() if self.remaining is None else self.remaining

    def can_end_after(self, data: bytes) -> bool:
        return self.position.can_end_after(data)

    def after(self, token: int) -> "RetryingGuide":
        if self._is_free and not self.position.allows(token):
            ending = RetryingGuide(self.vocabulary, self.position, remaining=self.vocabulary.eos_mask)
            return RetryingGuide(self.vocabulary, self.position, retry=ending)
        piece = self.vocabulary.tokens[token]
        moved = self.position.after(token)
        if moved is None:
            return RetryingGuide(self.vocabulary, self.position, retry=self._without(piece))
        guide = RetryingGuide(self.vocabulary, moved, moved.steered)
        guide.closing = b"" if b'"' in piece else self.closing
        if guide.closing and moved.forced() is None:
            for closing in guide.closing, b'"':
                if (
                    moved.read(closing)
                    and (remaining := guide._allowed() & self.vocabulary.starting_with(closing)).any()
                ):
                    guide.remaining = remaining
                    break
        return guide

    @property
    def _is_free(self) -> bool:
        return self.remaining is None and self.position.ends_unless_continued

    def _without(self, piece: bytes) -> "RetryingGuide":
        last, size = self.position, 1
        while size < len(piece) and (moved := last.read(piece[size - 1 : size])):
            last, size = moved, size + 1
        remaining = self._allowed() & ~self.vocabulary.starting_with(piece[:size])
        if not remaining.any():
            raise GuideError("The guide cannot continue: it finds no item or key that is not a repeat.")
        closing = self.closing or (piece if last.in_string and piece[:size] == b'"' else b"")
        return RetryingGuide(self.vocabulary, self.position, (last.steering("repeat"),), remaining, closing)

    def _allowed(self) -> Mask:
        mask = self.mask()
        return self.vocabulary.full_mask if mask is None else mask
