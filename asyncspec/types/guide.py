"""The boundary between the engine and a constraint."""

from typing import Protocol

from msgspec import Struct

from asyncspec.types.mask import Mask


class Guide(Protocol):
    """A position in a constraint. It never changes: `after` gives the next one.

    So a draft walks ahead on positions of its own, a rejection drops them, and a commit is one assignment.
    Every answer is a pure function of the tokens so far and the budget, whichever calls came before.
    The tokenizer's EOS ids, all of them, are allowed exactly where the reply may end. Methods raise GuideError.
    """

    def forced(self) -> int | None:
        """The only token allowed here, if that is cheap to know. Where no more text is allowed, it is an EOS id."""

    def allows(self, token: int) -> bool:
        """Whether `token` is in the mask, found without computing it. Asked only where nothing is forced."""

    def mask(self) -> Mask | None:
        """The allowed tokens, never empty, or None for all. Callers do not write to it."""

    def after(self, token: int) -> "Guide":
        """The position after an allowed token that is not EOS."""

    def can_end_after(self, data: bytes) -> bool:
        """Whether the reply could end after these further bytes, as it does where a stop string cuts a token."""

    @property
    def steered(self) -> bool:
        """Whether the budget has restricted a token here or earlier, in which case a value may be cut short."""

    @property
    def retry(self) -> "Guide | None":
        """None, unless the token that led here leaves no room to finish within the budget.

        In that case, drop the token and continue from the position returned, which forces one that leaves room.
        """


class GuideReport(Struct, frozen=True):
    """What a reply says about its guide."""

    backend: str
    notes: list[str] = []  # a change of back end, or a keyword that was relaxed


class CompiledGuide(Protocol):
    """A constraint ready for use, shared by the requests that have it."""

    @property
    def report(self) -> GuideReport: ...

    def start(self, budget: int) -> Guide:
        """The first position of a reply of at most `budget` tokens, EOS included.

        Raises RequestError if the reply must finish within the budget and cannot.
        """

    def check(self, text: str) -> None:
        """Raises GuideError unless `text` is a whole reply that satisfies the constraint as the user gave it."""
