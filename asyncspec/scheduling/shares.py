"""Fairness between requests: whose sequence starts next, and whose gives way. A request is a Group of sequences."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Container, Iterator
from itertools import count
from operator import attrgetter
from typing import Generic

from asyncspec.scheduling.sequence import Group, S
from asyncspec.types.plan import pages_for

_RANK = attrgetter("rank")


class Share(Generic[S]):
    """The sequences of one request."""

    def __init__(self, priority: int, arrival: int) -> None:
        self.priority = priority
        self.rank = priority, arrival  # the least comes first
        self.turn = arrival  # among the prompts; it goes to the back once one of its own has been read
        self.running: list[S] = []  # oldest first
        self.waiting: deque[S] = deque()

    @property
    def pages(self) -> int:
        return _distinct_pages(self.running)

    def exceeds(self, limit: float, *joining: S) -> bool:
        """Whether it holds more pages, once these have theirs. A lone sequence may hold any number."""
        sequences = [*self.running, *joining]
        if len(sequences) < 2 or sum(pages_for(len(sequence.tokens)) for sequence in sequences) <= limit:
            return False
        missing = sum(pages_for(len(sequence.tokens)) - len(sequence.pages) for sequence in sequences)
        return _distinct_pages(sequences) + missing > limit


class Shares(Generic[S]):
    def __init__(self) -> None:
        self.running: list[S] = []  # oldest first
        self.waiting: set[S] = set()
        self._shares: dict[Group, Share[S]] = {}
        self._queue: list[Share[S]] = []  # those with a waiting sequence, by rank
        self._clock = count()

    def of(self, sequence: S) -> Share[S]:
        return self._shares[sequence.group]

    def add(self, sequence: S) -> None:
        if sequence.group not in self._shares:
            self._shares[sequence.group] = Share(sequence.group.priority, next(self._clock))
        self._enqueue(sequence).append(sequence)

    def remove(self, sequence: S) -> None:
        if sequence in self.waiting:
            self._dequeue(sequence)
        elif sequence in self.running:
            self._stop(sequence)
        else:
            return
        if not (self.of(sequence).running or self.of(sequence).waiting):
            del self._shares[sequence.group]

    def start(self, sequence: S) -> None:
        self._dequeue(sequence)
        self.of(sequence).running.append(sequence)
        self.running.append(sequence)

    def put_back(self, sequence: S) -> None:
        self._stop(sequence)
        self._enqueue(sequence).appendleft(sequence)

    def end_turn(self, sequence: S) -> None:
        self.of(sequence).turn = next(self._clock)

    def next_to_start(self, passed: Container[Share[S]]) -> S | None:
        """Of the oldest request among those with the fewest seats."""
        contenders = (share for share in self._contenders() if share not in passed)
        best = min(contenders, key=lambda share: (share.priority, len(share.running)), default=None)
        return best.waiting[0] if best else None

    def giving_way_to(self, sequence: S, total_pages: int | None = None) -> S | None:
        """The running sequence whose seat this waiting one may take or, given the pool's size, whose pages."""
        own = self.of(sequence)

        def gives_way(other: Share[S]) -> bool:
            if other.priority < own.priority:
                return False
            if len(other.running) > 1:
                return other.priority > own.priority or len(other.running) > len(own.running) + 1
            needed = pages_for(len(sequence.tokens))
            hoards = total_pages is not None and not own.running and 2 * other.pages > total_pages >= 2 * needed
            return (other.priority > own.priority or hoards) and other.running[0].has_progressed

        def holding(share: Share[S]) -> tuple[int, int, tuple[int, int]]:
            return share.priority, share.pages if total_pages else len(share.running), share.rank

        giver = max(filter(gives_way, self.seated()), key=holding, default=None)
        return giver.running[-1] if giver else None

    def last_to_keep_pages(self) -> S:
        """Of the request with the most pages, among the youngest and those with several seats.

        So the oldest request's first sequence always goes on, and every request becomes the oldest in time.
        """
        seated = self.seated()
        youngest = max(seated, key=_RANK)
        rivals = [share for share in seated if len(share.running) > 1 and share.priority == youngest.priority]
        return max([*rivals, youngest], key=lambda share: (share.pages, share.rank)).running[-1]

    def seated(self) -> list[Share[S]]:
        return list({self.of(sequence): None for sequence in self.running})

    def _contenders(self) -> Iterator[Share[S]]:
        """None behind the first without a seat can win, so a long queue costs nothing."""
        for share in self._queue:
            yield share
            if not share.running:
                return

    def _enqueue(self, sequence: S) -> deque[S]:
        share = self.of(sequence)
        if not share.waiting:
            insort(self._queue, share, key=_RANK)
        self.waiting.add(sequence)
        return share.waiting

    def _dequeue(self, sequence: S) -> None:
        share = self.of(sequence)
        share.waiting.remove(sequence)
        self.waiting.remove(sequence)
        if not share.waiting:
            del self._queue[bisect_left(self._queue, share.rank, key=_RANK)]

    def _stop(self, sequence: S) -> None:
        self.of(sequence).running.remove(sequence)
        self.running.remove(sequence)


def _distinct_pages(sequences: list[S]) -> int:
    if len(sequences) == 1:  # asked of every request in each step that another waits for pages
        return len(sequences[0].pages)
    return len(set().union(*(sequence.pages for sequence in sequences)))
