"""Which sequences run in a step, and how many of their tokens. Drafts are added afterwards, in what room is left."""

from collections.abc import Callable, Hashable
from typing import Generic

from asyncspec.scheduling.costs import CostModel, RunSize
from asyncspec.scheduling.pages import PagePool
from asyncspec.scheduling.sequence import S, Sequence
from asyncspec.scheduling.shares import Share, Shares
from asyncspec.types.plan import PAGE_SIZE

# Prefill may make a step this many times as long as decoding alone would: running streams slow down by at most
# that, and prompts get most of the time.
_PREFILL_STRETCH = 4
_MIN_PREFILL_ROWS = 16
_STARTING_SHARE = 0.75  # of a request's limit on pages, above which no more of its sequences start
_PROGRESS = 16  # tokens that a preempted request writes before it gives its last seat to a newcomer again


class Scheduler(Generic[S]):
    def __init__(self, pool: PagePool, costs: CostModel, max_sequences: int, max_rows: int) -> None:
        self.pool = pool
        self._shares = Shares[S]()
        self.waiting = self._shares.waiting
        self.running = self._shares.running  # oldest first; each has the pages to run at least one token
        self.preemptions = 0
        self.costs = costs
        self._max_sequences = min(max_sequences, max_rows, pool.seats)
        self.max_rows = max_rows
        self._shortest_first = False
        self._begun: dict[S, None] = {}  # prompts that have had rows, as an ordered set

    def add(self, sequence: S) -> None:
        self._shares.add(sequence)

    def remove(self, sequence: S) -> None:
        """Frees its pages. It may be added again, and then recomputes whatever has left the cache."""
        self._shares.remove(sequence)
        self._begun.pop(sequence, None)
        self.pool.shrink(sequence, 0)

    def schedule(self, on_preempt: Callable[[S], None]) -> dict[S, int]:
        """How many pending tokens of each sequence the step runs."""
        self._make_room(on_preempt)
        self._admit(on_preempt)
        chunks = {sequence: 1 for sequence in self.running if sequence.pending == 1}
        if len(chunks) < len(self.running):
            chunks |= self._prefill(self._prefill_rows(list(chunks)))
        return chunks

    def advance(self, sequence: S, computed: int) -> None:
        """Records that `computed` tokens are in the pages, and takes back those of a rejected draft."""
        since, sequence.computed = sequence.computed, computed
        if computed > sequence.reached:
            sequence.reached = computed
        if since // PAGE_SIZE != computed // PAGE_SIZE or self.pool.stateful:
            self.pool.publish(sequence, since)
        if len(sequence.pages) * PAGE_SIZE >= len(sequence.tokens) + PAGE_SIZE:
            self.pool.shrink(sequence, len(sequence.tokens))

    def _make_room(self, on_preempt: Callable[[S], None]) -> None:
        """Preempts sequences until no request is over its limit, and the others have pages for their next token."""
        if self.pool.used + len(self.running) > self.pool.request_limit < self.pool.total:
            for share in self._shares.seated():
                while share.exceeds(self.pool.request_limit):
                    self._preempt(share.running[-1], on_preempt)
        for sequence in self.running[:]:
            while sequence not in self.waiting and not self.pool.reserve(sequence):
                self._preempt(self._shares.last_to_keep_pages(), on_preempt)

    def _admit(self, on_preempt: Callable[[S], None]) -> None:
        """Until the next in line can get no seat or no pages, either free or from a request that holds more."""
        limit = _STARTING_SHARE * self.pool.request_limit if self.pool.request_limit < self.pool.total else None
        at_limit: set[Share[S]] = set()
        while sequence := self._shares.next_to_start(at_limit):
            if len(self.running) >= self._max_sequences and not self._shares.giving_way_to(sequence):
                return
            self.pool.reuse(sequence)
            if limit and self._shares.of(sequence).exceeds(limit, sequence):
                self.pool.shrink(sequence, 0)
                at_limit.add(self._shares.of(sequence))
                continue
            while (full := len(self.running) >= self._max_sequences) or not self.pool.admits(sequence, self.running):
                if not (giver := self._shares.giving_way_to(sequence, None if full else self.pool.total)):
                    self.pool.shrink(sequence, 0)
                    return
                self._preempt(giver, on_preempt)
            _count_hits(sequence)
            self.pool.reserve(sequence)
            self._shares.start(sequence)

    def _preempt(self, sequence: S, on_preempt: Callable[[S], None]) -> None:
        self._shares.put_back(sequence)
        self.pool.shrink(sequence, 0)
        sequence.promised = len(sequence.tokens) + _PROGRESS
        self.preemptions += 1
        on_preempt(sequence)

    def _prefill_rows(self, decoding: list[S]) -> int:
        rows = self.max_rows - len(decoding)
        if not decoding:
            return rows
        sizes = [RunSize(1, 1, sequence.computed) for sequence in decoding]
        seconds = self.costs.seconds(sizes) * (_PREFILL_STRETCH - 1)
        context = max(sequence.computed for sequence in self.running if sequence.pending > 1)
        return min(rows, max(_MIN_PREFILL_ROWS, self.costs.rows_within(seconds, len(decoding), context)))

    def _prefill(self, rows: int) -> dict[S, int]:
        """Steps alternate between requests in turn and the shortest prompt first, so that no prompt starves."""
        prompts = [sequence for sequence in self.running if sequence.pending > 1]
        if self.pool.windowed:  # a prompt that waits for another's pages must keep up, or the window will have passed
            for sequence in prompts:
                self._catch_up(sequence)
        self._shortest_first = not self._shortest_first
        prompts.sort(
            key=lambda each: (each.group.priority, each.pending if self._shortest_first else self._shares.of(each).turn)
        )

        chunks: dict[S, int] = {}
        started: set[Hashable] = set()
        begun = self._begun = {each: None for each in prompts if each in self._begun}
        for prompt in prompts:
            if not rows:
                break
            if prompt in chunks:
                continue
            if not self.pool.windowed:
                self._catch_up(prompt)
            if (sequence := self.pool.leader(prompt, begun)) in chunks:
                continue
            if work := sequence.shared_work or self.pool.next_page(sequence):
                if work in started:  # another prompt begins the same way: wait a step, and share its pages
                    continue
                started.add(work)
            end = self.pool.grow(sequence, sequence.computed + min(rows, sequence.runnable))
            chunks[sequence], begun[sequence] = end - sequence.computed, None
            rows -= chunks[sequence]
            if chunks[sequence] == sequence.pending:
                self._shares.end_turn(sequence)
        return chunks

    def _catch_up(self, sequence: S) -> None:
        if self.pool.reuse(sequence):
            _count_hits(sequence)
            self.pool.reserve(sequence)


def _count_hits(sequence: Sequence) -> None:
    """Pages that it computed itself, and finds again after a preemption, do not count as hits."""
    sequence.cached_tokens += max(0, sequence.computed - sequence.reached)
    sequence.reached = max(sequence.reached, sequence.computed)
