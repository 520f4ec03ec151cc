"""A drafter's position in a reply, and the set of all drafters' positions that a draft asks for guesses."""

import logging
import sys
from collections.abc import Callable, Hashable, Iterable
from itertools import islice
from typing import NamedTuple, Protocol

from asyncspec.drafters.calibration import Calibration, Vote
from asyncspec.types.events import Source

logger = logging.getLogger(__name__)

Allows = Callable[[int], bool]  # whether the guide allows a token

_MAX_GUESSES = 8  # from one cursor
_reported: set[tuple[type, type]] = set()


class Guess(NamedTuple):
    token: int
    chance: float  # of being right: the drafter's own estimate, which calibration corrects
    kind: Hashable  # guesses of one kind are calibrated together; there must be few kinds


class Cursor(Protocol):
    """A drafter's position in one reply. `after` gives a new one, so a rejected draft leaves no trace.

    These methods run for every token, so each must be cheap, however long the context.
    """

    def guess(self, allows: Allows) -> Iterable[Guess]:
        """Candidates for the token here."""

    def after(self, token: int) -> "Cursor": ...

    def learn(self, token: int) -> None:
        """This is the token that was committed here."""


class CursorSet:
    """Every drafter's cursor at one position. One that raises, or returns nonsense, is left out from there on.

    Nothing that a cursor returns gets past this class unchecked: a guess leaves it as a Vote.
    """

    __slots__ = ("_after", "_cursors")

    def __init__(self, cursors: list[tuple[Source, Cursor]]) -> None:
        self._cursors = cursors
        self._after: tuple[int, CursorSet] | None = None  # the latest result, since a commit mostly repeats the draft

    def __bool__(self) -> bool:
        return bool(self._cursors)

    def votes(self, allows: Allows, calibration: Calibration) -> list[Vote]:
        votes = []
        for source, cursor in self._cursors:
            try:
                for token, chance, kind in islice(cursor.guess(allows), _MAX_GUESSES):
                    if 0 <= chance <= 1 and allows(token):
                        votes.append((token, calibration.weight(source, kind, chance), source))
            except BaseException:
                self._drop(cursor)
        return votes

    def after(self, token: int) -> "CursorSet":
        if not self._cursors:
            return self
        if not self._after or self._after[0] != token:
            cursors = []
            for source, cursor in self._cursors:
                try:
                    cursors.append((source, cursor.after(token)))
                except BaseException:
                    self._drop(cursor)
            self._after = token, CursorSet(cursors)
        return self._after[1]

    def learn(self, token: int) -> None:
        for _, cursor in self._cursors:
            try:
                cursor.learn(token)
            except BaseException:
                self._drop(cursor)

    def _drop(self, cursor: Cursor) -> None:
        report_failure(cursor)
        self._cursors = [(source, other) for source, other in self._cursors if other is not cursor]


NO_CURSORS = CursorSet([])


def report_failure(drafter: object) -> None:
    """Logs the exception that is being handled, once for each type of drafter and of exception.

    Callers catch BaseException, since a panic in a Rust library is no Exception. Only Ctrl-C is raised again.
    """
    error = sys.exception()
    if isinstance(error, KeyboardInterrupt):
        raise error
    if (kind := (type(drafter), type(error))) not in _reported:
        _reported.add(kind)
        logger.exception("%s failed. Replies are unaffected, but may be slower.", type(drafter).__name__)
