"""The boundary between the engine and a constraint."""

from collections.abc import Collection
from typing import Literal, Protocol

from msgspec import Struct, field
from msgspec.structs import replace

from asyncspec.types.mask import Mask

Cause = Literal["digits", "budget", "narrowing", "repeat"]
_MAX_DIGIT_NOTES = 20


class Steering(Struct, frozen=True):
    """A value that the guide may have made other than the model meant it."""

    cause: Cause
    pointer: str | None = None  # a JSON pointer; None outside any JSON value
    call: int | None = None  # for a pointer into a tool call's arguments or a tag's value: which, from 0
    choice: int = 0


class Guide(Protocol):
    """A position in a constraint. It never changes: `after` gives the next one.

    So a draft walks ahead on positions of its own, a rejection drops them, and a commit is one assignment.
    Every answer is a pure function of the tokens so far and the budget, whichever calls came before.
    The tokenizer's EOS ids, all of them, are allowed exactly where the reply may end. Methods raise GuideError.
    """

    def forced(self) -> int | None:
        """The only token allowed here, if that is cheap to know. Where no more text is allowed, it is an EOS id."""

    def expected(self) -> int | None:
        """A guess: the token that starts the next required key, where an optional key may come instead."""

    def allows(self, token: int) -> bool:
        """Whether `token` is in the mask, found without computing it. Asked only where nothing is forced."""

    def mask(self) -> Mask | None:
        """The allowed tokens, never empty, or None for all. Callers do not write to it."""

    def after(self, token: int) -> "Guide":
        """The position after an allowed token that is not EOS."""

    def can_end_after(self, data: bytes) -> bool:
        """Whether the reply could end after these further bytes, as it does where a stop string cuts a token."""

    @property
    def steered(self) -> tuple[Steering, ...]:
        """What was steered in coming here, or is steered here. An earlier position may have said the same."""

    @property
    def retry(self) -> "Guide | None":
        """None, unless the last token repeats an item or a key, strays from calls, or leaves no room in the budget.

        In that case, drop the token and pick again from the position returned, which does not allow it.
        """


class GuideReport(Struct, frozen=True, omit_defaults=True):
    """What a reply says about its guide."""

    backend: str
    # A change of back end, a keyword that was narrowed or relaxed, or a number that was cut. Sent even when empty.
    notes: list[str] = field(default_factory=lambda: [])
    steered: list[Steering] = []

    def adding(self, steered: Collection[Steering]) -> "GuideReport":
        if not steered:
            return self
        every = list(dict.fromkeys([*self.steered, *steered]))
        cut = [steering.pointer for steering in every if steering.cause == "digits"][:_MAX_DIGIT_NOTES]
        notes = [f"The number at #{pointer} was ended by the limit on its digits." for pointer in cut]
        return replace(self, notes=list(dict.fromkeys(self.notes + notes)), steered=every)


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
