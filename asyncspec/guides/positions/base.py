"""What the kinds of position have in common, so that one can be built from others."""

from abc import ABC, abstractmethod

from asyncspec.types.guide import Cause, Steering
from asyncspec.types.mask import Mask, contains


class Position(ABC):
    """A Guide that can also advance by bytes, because a marker can end, or an ending begin, in mid-token.

    Where a Guide has `retry`, a position refuses to move.
    """

    @property
    def steered(self) -> tuple[Steering, ...]:
        """What the last move steered."""
        return ()

    @property
    def in_string(self) -> bool:
        """Whether a JSON string is open."""
        return False

    @property
    def ends_unless_continued(self) -> bool:
        """Whether the model should pick freely here, and a pick outside the mask should end the reply."""
        return False

    def steering(self, cause: Cause) -> Steering:
        """For the value that is being written."""
        return Steering(cause)

    @property
    @abstractmethod
    def can_end(self) -> bool: ...

    @abstractmethod
    def mask(self) -> Mask | None: ...

    @abstractmethod
    def after(self, token: int) -> "Position | None":
        """Takes any token whose bytes the grammar allows, even where another is forced. None if it makes a repeat."""

    @abstractmethod
    def read(self, data: bytes) -> "Position | None":
        """The position after these bytes, or None if they cannot come next."""

    def forced(self) -> int | None:
        return None

    def expected(self) -> int | None:
        return None

    def can_end_after(self, data: bytes) -> bool:
        position = self.read(data)
        return position is not None and position.can_end

    def allows(self, token: int) -> bool:
        mask = self.mask()
        return mask is None or (0 <= token < 32 * len(mask) and contains(mask, token))


class Unconstrained(Position):
    """Text that nothing constrains any more."""

    can_end = True

    def mask(self) -> None:
        return None

    def after(self, token: int) -> Position:
        return self

    def read(self, data: bytes) -> Position:
        return self
