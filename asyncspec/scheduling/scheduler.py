"""Which sequences run in a step, and how many of their tokens. Drafts are added afterwards, in what room is left."""

from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from asyncspec.scheduling.costs import CostModel, RunSize
from asyncspec.scheduling.pages import PagePool, next_digest
from asyncspec.scheduling.sequence import Sequence

S = TypeVar("S", bound=Sequence)

# Prefill may make a step this many times as long as decoding alone would: running streams slow down by at most
# that, and prompts get most of the time.
_PREFILL_STRETCH = 4
_MIN_PREFILL_ROWS = 16


class Scheduler(Generic[S]):
    def __init__(self, pool: PagePool, costs: CostModel, max_sequences: int, max_rows: int) -> None:
        self.pool = pool
        self.waiting: deque[S] = deque()
        self.running: list[S] = []  # oldest first; each has the pages to run at least one token
        self.preemptions = 0
        self.costs = costs
        self._max_sequences = min(max_sequences, max_rows)
        self.max_rows = max_rows
        self._shortest_first = False

    def add(self, sequence: S) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        """Frees its pages. It may be added again, and then recomputes whatever has left the cache."""
        if sequence in self.running:
            self.running.remove(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        self.pool.shrink(sequence, 0)

    def schedule(self, on_preempt: Callable[[S], None]) -> dict[S, int]:
        """How many pending tokens of each sequence the step runs."""
        self._make_room(on_preempt)
        self._admit()
        chunks = {sequence: 1 for sequence in self.running if sequence.pending == 1}
        if len(chunks) < len(self.running):
            chunks |= self._prefill(self._prefill_rows(list(chunks)))
        return chunks

    def advance(self, sequence: S, computed: int) -> None:
        """Records that `computed` tokens are in the pages, and takes back those of a rejected draft."""
        since, sequence.computed = sequence.computed, computed
        sequence.reached = max(sequence.reached, computed)
        self.pool.publish(sequence, since)
        self.pool.shrink(sequence, len(sequence.tokens))

    def _make_room(self, on_preempt: Callable[[S], None]) -> None:
        """Preempts the youngest sequences until the others have pages for their next token."""
        for sequence in self.running:  # preemption shortens this list from its end meanwhile
            while not self.pool.reserve(sequence):
                youngest = self.running.pop()
                self.pool.shrink(youngest, 0)
                self.waiting.appendleft(youngest)
                self.preemptions += 1
                on_preempt(youngest)
                if youngest is sequence:
                    return

    def _admit(self) -> None:
        """In order of arrival."""
        while self.waiting and len(self.running) < self._max_sequences:
            sequence = self.waiting[0]
            self.pool.reuse(sequence)
            if not self.pool.admits(sequence, self.running):
                self.pool.shrink(sequence, 0)
                return
            _count_hits(sequence)
            self.pool.reserve(sequence)
            self.running.append(self.waiting.popleft())

    def _prefill_rows(self, decoding: list[S]) -> int:
        rows = self.max_rows - len(decoding)
        if not decoding:
            return rows
        sizes = [RunSize(1, 1, sequence.computed) for sequence in decoding]
        seconds = self.costs.seconds(sizes) * (_PREFILL_STRETCH - 1)
        context = max(sequence.computed for sequence in self.running if sequence.pending > 1)
        return min(rows, max(_MIN_PREFILL_ROWS, self.costs.rows_within(seconds, len(decoding), context)))

    def _prefill(self, rows: int) -> dict[S, int]:
        """Steps alternate between oldest first and shortest first, so that neither long nor short prompts starve."""
        prompts = [sequence for sequence in self.running if sequence.pending > 1]
        if self.pool.windowed:  # a prompt that waits for another's pages must keep up, or the window will have passed
            for sequence in prompts:
                self._catch_up(sequence)
        self._shortest_first = not self._shortest_first
        if self._shortest_first:
            prompts.sort(key=lambda sequence: sequence.pending)

        chunks: dict[S, int] = {}
        started: set[bytes] = set()
        for sequence in prompts:
            if not rows:
                break
            if not self.pool.windowed:
                self._catch_up(sequence)
            if digest := next_digest(sequence):
                if digest in started:  # another prompt begins the same way: wait a step, and share its pages
                    continue
                started.add(digest)
            end = self.pool.grow(sequence, sequence.computed + min(rows, sequence.runnable))
            chunks[sequence] = end - sequence.computed
            rows -= chunks[sequence]
        return chunks

    def _catch_up(self, sequence: S) -> None:
        if self.pool.reuse(sequence):
            _count_hits(sequence)
            self.pool.reserve(sequence)


def _count_hits(sequence: Sequence) -> None:
    """Pages that it computed itself, and finds again after a preemption, do not count as hits."""
    sequence.cached_tokens += max(0, sequence.computed - sequence.reached)
    sequence.reached = max(sequence.reached, sequence.computed)
