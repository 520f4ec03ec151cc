"""A source of guesses. Whatever it returns or raises, the answer is the same."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from asyncspec.decoding.choice import Choice
from asyncspec.drafters.cursors import Cursor, CursorSet, report_failure
from asyncspec.drafters.draft import Draft
from asyncspec.scheduling.planner import Planner
from asyncspec.scheduling.sequence import Group
from asyncspec.types.events import Source
from asyncspec.types.plan import Likeliest


class Drafter(ABC):
    """Gives its guesses, and learns what was committed, through a cursor for each choice."""

    source: Source  # the name under which its guesses are counted
    learns_rows = False

    def read(self, group: Group) -> None:
        """Called once for a request, before its choices arrive and on another thread, for work that `start` needs."""
        return

    @abstractmethod
    def start(self, choice: Choice) -> Cursor | None:
        """The position after the choice's tokens, or None if this drafter has nothing for it."""

    def expected_chance(self, choice: Choice) -> float:
        """How often its guesses should be right, if it can tell before `start`.

        Under load it is started only if this, or the record of similar replies, is worth a row.
        """
        return 0.0

    def prepare(self, drafts: Sequence[Draft], planner: Planner) -> None:
        """Called once a step, for work that is done for many drafts at once, such as a model's forward pass.

        Keep each guess for the cursor to return, and call `draft.ask_cursors`. Only the planner may extend a draft.
        """
        return

    def learn_rows(self, draft: Draft, rows: list[Likeliest]) -> None:
        """Gets the target's likeliest tokens at each of the draft's slots, in free text, if it `learns_rows`."""
        return

    def forget(self, choice: Choice) -> None:
        """The choice has ended or been preempted."""
        return


def start_cursors(drafters: Sequence[Drafter], choice: Choice) -> CursorSet:
    cursors = []
    for drafter in drafters:
        try:
            if (cursor := drafter.start(choice)) is not None:
                cursors.append((drafter.source, cursor))
        except BaseException:
            report_failure(drafter)
    return CursorSet(cursors)
