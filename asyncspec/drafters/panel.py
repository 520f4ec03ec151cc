"""All the drafters' cursors at one position. The one place that calls them, so the one that has to distrust them."""

import logging
from collections.abc import Iterable
from itertools import islice

from asyncspec.decoding.choice import Choice
from asyncspec.drafters.protocol import Allows, Cursor, Drafter, Guess

logger = logging.getLogger(__name__)

_MAX_GUESSES = 8  # from one cursor


class Panel:
    """A cursor that fails is left out from there on."""

    __slots__ = ("_after", "_cursors")

    def __init__(self, cursors: list[Cursor]) -> None:
        self._cursors = cursors
        self._after: tuple[int, Panel] | None = None  # a commit mostly retraces the draft

    @classmethod
    def start(cls, drafters: Iterable[Drafter], choice: Choice) -> "Panel":
        cursors = []
        for drafter in drafters:
            try:
                cursors.append(drafter.start(choice))
            except Exception:
                report_failure(drafter)
        return cls([cursor for cursor in cursors if cursor is not None])

    def __bool__(self) -> bool:
        return bool(self._cursors)

    def guess(self, allows: Allows) -> list[Guess]:
        guesses = []
        for cursor in self._cursors:
            try:
                offered = islice(cursor.guess(allows), _MAX_GUESSES)
                guesses += [guess for guess in offered if 0 <= guess.chance <= 1 and allows(guess.token)]
            except Exception:
                self._dismiss(cursor)
        return guesses

    def after(self, token: int) -> "Panel":
        if not self._cursors:
            return self
        if not self._after or self._after[0] != token:
            cursors = []
            for cursor in self._cursors:
                try:
                    cursors.append(cursor.after(token))
                except Exception:
                    self._dismiss(cursor)
            self._after = token, Panel(cursors)
        return self._after[1]

    def learn(self, token: int) -> None:
        for cursor in self._cursors:
            try:
                cursor.learn(token)
            except Exception:
                self._dismiss(cursor)

    def _dismiss(self, cursor: Cursor) -> None:
        report_failure(cursor)
        self._cursors = [other for other in self._cursors if other is not cursor]


def report_failure(drafter: object) -> None:
    logger.exception("%s failed. Replies are unaffected, but may be slower.", type(drafter).__name__)
