"""The pool that gives sequences their KV pages, cached ones first.

Only a whole page of committed tokens is ever named and shared, so nothing writes to a shared page.
"""

import sys
from array import array
from collections.abc import Collection, Iterable, Mapping
from hashlib import blake2b

from asyncspec.scheduling.sequence import S, Sequence
from asyncspec.scheduling.store import PageStore
from asyncspec.types.plan import PAGE_SIZE, Plan, Run, pages_for
from asyncspec.types.runner import RunnerInfo


class PagePool:
    windowed = stateful = False
    seats = sys.maxsize

    def __init__(self, total: int, keep_idle: int | None = None, request_limit: int | None = None) -> None:
        """`request_limit` is the most pages that one request may hold, or add to those that take memory."""
        self.total = total
        self.request_limit = request_limit or total
        self._store = PageStore(total, keep_idle)
        self._seats = 0  # that have ever been in use at once
        self._free_seats: list[int] = []

    @property
    def used(self) -> int:
        return self._store.used

    @property
    def pressure(self) -> int:
        """How full the pool is, out of `total`, by whichever kind of memory is the nearest to running out."""
        return self.used

    def filled_bytes(self, info: RunnerInfo) -> tuple[int, int]:
        """The memory of the pages, and of the states, that sequences hold or the prefix cache has."""
        return self._store.filled * info.page_bytes, 0

    def admits(self, sequence: Sequence, running: Collection[Sequence]) -> bool:
        """Whether it fits, with a spare page for each running sequence so as not to preempt at once."""
        return pages_for(len(sequence.tokens)) - len(sequence.pages) + len(running) <= self._store.free

    def reserve(self, sequence: Sequence) -> bool:
        """Gives the sequence what it must hold to be running: pages for all its tokens. False if they ran out."""
        tokens = len(sequence.tokens)
        return tokens <= len(sequence.pages) * PAGE_SIZE or self._extend(sequence, tokens) == tokens

    def grow(self, sequence: Sequence, tokens: int) -> int:
        """Gives the sequence pages to run up to `tokens` tokens, as far as they last. Returns how many tokens fit."""
        return tokens if tokens <= len(sequence.pages) * PAGE_SIZE else self._extend(sequence, tokens)

    def shrink(self, sequence: Sequence, tokens: int) -> None:
        """Takes back the pages beyond `tokens` tokens, last first, so that a prefix outlives its continuations."""
        while len(sequence.pages) > pages_for(tokens):
            self._store.drop(sequence.pages.pop())
        sequence.computed = min(sequence.computed, tokens)
        sequence.kept_pages = min(sequence.kept_pages, len(sequence.pages))
        sequence.kept_output = min(sequence.kept_output, max(0, tokens - sequence.prompt_length))
        if not tokens and sequence.seat is not None:
            self._free_seats.append(sequence.seat)
            sequence.seat = None

    def reuse(self, sequence: Sequence) -> int:
        """Advances the sequence over cached pages. Returns how many tokens that saved."""
        return self._skip(sequence, self._cached(sequence))

    def next_page(self, sequence: Sequence) -> bytes | None:
        """The name of the page that the sequence fills next, if it could come from the cache."""
        index = sequence.computed // PAGE_SIZE
        return page_digest(sequence, index) if (index + 1) * PAGE_SIZE <= sequence.reusable else None

    def leader(self, sequence: S, others: Iterable[S]) -> S:
        """One of the others, if it is ahead on a prefix that they share and should run in its place; else itself."""
        return sequence

    def plan(self, runs: Mapping[S, Run]) -> Plan:
        """What the runner must then be given."""
        return list(runs.values())

    def publish(self, sequence: Sequence, since: int) -> None:
        """Offers to the cache the pages that were completed after position `since`. The computed tokens are final."""
        for index in range(since // PAGE_SIZE, sequence.computed // PAGE_SIZE):
            self._store.name(sequence.pages[index], page_digest(sequence, index))

    def _merge_pages(self, sequence: Sequence, since: int) -> None:
        """Publishes for a pool whose hits can fall short of the cached pages."""
        for index in range(since // PAGE_SIZE, sequence.computed // PAGE_SIZE):
            sequence.pages[index] = self._store.merge(sequence.pages[index], page_digest(sequence, index))
            sequence.kept_pages = min(sequence.kept_pages, index)

    def _extend(self, sequence: Sequence, tokens: int) -> int:
        if sequence.seat is None:
            if self._seats == self.seats and not self._free_seats:
                return sequence.computed
            sequence.seat = self._free_seats.pop() if self._free_seats else self._seats
            self._seats = max(self._seats, sequence.seat + 1)
        store = self._store
        for _ in range(min(pages_for(tokens) - len(sequence.pages), store.free)):
            touched = store.touched
            sequence.pages.append(store.take(self._is_thrifty(sequence)))
            sequence.group.fresh_pages += store.touched - touched
        return min(tokens, len(sequence.pages) * PAGE_SIZE)

    def _is_thrifty(self, sequence: Sequence) -> bool:
        return sequence.group.fresh_pages >= self.request_limit

    def _cached(self, sequence: Sequence) -> range:
        """The indices of the pages that the sequence fills next, as far as the cache has them."""
        start = stop = sequence.computed // PAGE_SIZE
        while stop < sequence.reusable // PAGE_SIZE and page_digest(sequence, stop) in self._store:
            stop += 1
        return range(start, stop)

    def _skip(self, sequence: Sequence, cached: range) -> int:
        before = sequence.computed
        for index in cached:
            page = self._store.share(page_digest(sequence, index))
            if index < len(sequence.pages):
                self._store.drop(sequence.pages[index])
            sequence.pages[index : index + 1] = [page]
            sequence.computed = (index + 1) * PAGE_SIZE
            sequence.kept_pages = min(sequence.kept_pages, index)
        return sequence.computed - before


def page_digest(sequence: Sequence, index: int) -> bytes:
    """Names a page by the salt and every token up to its end. Cryptographic, so that nobody can forge a hit."""
    digests = sequence.digests
    while len(digests) <= index:
        start = len(digests) * PAGE_SIZE
        parent = digests[-1] if digests else blake2b(sequence.salt.encode(errors="surrogatepass")).digest()
        tokens = array("i", sequence.tokens[start : start + PAGE_SIZE])
        digests.append(blake2b(parent + tokens.tobytes(), digest_size=16).digest())
    return digests[index]
