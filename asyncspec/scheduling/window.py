"""The pool for a runner with a window. A sequence holds window pages only for its window and the step's rows.

A cache hit needs the whole window before it, so most pages that a window has passed are of little use. Those before a
likely hit are marked, and outlive the others: the end of a prompt, the end of a sequence, and a fork, where a prompt
parts from those in the cache.
"""

from collections import OrderedDict
from collections.abc import Collection

from asyncspec.scheduling.pages import PagePool, page_digest
from asyncspec.scheduling.sequence import Sequence
from asyncspec.scheduling.store import PageStore
from asyncspec.types.plan import PAGE_SIZE, pages_for
from asyncspec.types.runner import RunnerInfo

_SLACK = 2  # pages by which a hit may fall short of a prompt's end: templates rewrite that in the next turn
_MARKED_SHARE = 0.75  # of the idle pages; the rest let a hit fall a little short, as it does after a preemption


def window_span(window: int) -> int:
    """The window pages that a sequence needs to run a token: the token's own, and those that any token on it sees."""
    return 1 + pages_for(window - 1)


def least_idle(window: int) -> int:
    """Idle window pages that serve two likely hits, such as a system prompt and the last prompt that began with it."""
    return 2 * (window_span(window) + _SLACK)


class WindowPool(PagePool):
    windowed = True

    def __init__(
        self, total: int, keep_idle: int | None, window: int, window_total: int, request_limit: int | None = None
    ) -> None:
        """`window_total` must be at least the window's span, or else `total`, for a lone sequence to go on."""
        super().__init__(total, keep_idle, request_limit)
        self.window_store = _WindowStore(window_total, keep_idle, least_idle(window))
        self._span = window_span(window)

    @property
    def pressure(self) -> int:
        return max(self.used, self.total * self.window_store.used // self.window_store.total)

    def filled_bytes(self, info: RunnerInfo) -> tuple[int, int]:
        return super().filled_bytes(info)[0] + self.window_store.filled * info.window_page_bytes, 0

    def admits(self, sequence: Sequence, running: Collection[Sequence]) -> bool:
        """Prompts take their window pages chunk by chunk, so those that they have yet to take count too."""
        owed = sum(
            max(0, min(pages_for(len(each.tokens)), self._span) - len(each.window_pages))
            for each in (sequence, *running)
        )
        return super().admits(sequence, running) and owed + len(running) <= self.window_store.free

    def reserve(self, sequence: Sequence) -> bool:
        """Also window pages, but only for its next token."""
        return super().reserve(sequence) and self.grow(sequence, sequence.computed + 1) > sequence.computed

    def grow(self, sequence: Sequence, tokens: int) -> int:
        tokens = super().grow(sequence, tokens)
        held, store = sequence.window_pages, self.window_store
        for _ in range(min(pages_for(tokens) - sequence.passed - len(held), store.free)):
            held.append(store.take(self._is_thrifty(sequence)))
        return min(tokens, (sequence.passed + len(held)) * PAGE_SIZE)

    def shrink(self, sequence: Sequence, tokens: int) -> None:
        """`tokens` is 0, or no less than what was last published: the window cannot move back."""
        if not tokens:
            if sequence.computed != sequence.fork * PAGE_SIZE:  # else it only looked in the cache, and never ran
                for page in sequence.window_pages:
                    self.window_store.mark(page)
            sequence.passed = 0
        self._cut(sequence, pages_for(tokens))
        super().shrink(sequence, tokens)

    def reuse(self, sequence: Sequence) -> int:
        """Goes as far as the last cached page that has its whole window cached too."""
        cached = self._cached(sequence)
        if not cached:
            return 0
        sequence.fork = cached.stop
        stop, last_missing = cached.start, -1
        for index in cached:
            if page_digest(sequence, index) not in self.window_store:
                last_missing = index
            if last_missing < self._first_seen(index + 1):
                stop = index + 1
        if stop == cached.start:
            return 0

        self._cut(sequence, cached.start)  # which frees the page that it was to write, so its next token has one
        saved = self._skip(sequence, range(cached.start, stop))
        self._slide(sequence)
        for index in range(sequence.passed + len(sequence.window_pages), stop):
            sequence.window_pages.append(self.window_store.share(page_digest(sequence, index)))
        return saved

    def publish(self, sequence: Sequence, since: int) -> None:
        """Also takes back the pages behind the window. No rejected draft goes back beyond final tokens."""
        self._merge_pages(sequence, since)
        held, passed = sequence.window_pages, sequence.passed
        for index in range(since // PAGE_SIZE, sequence.computed // PAGE_SIZE):
            held[index - passed] = self.window_store.merge(held[index - passed], page_digest(sequence, index))
        if since // PAGE_SIZE != sequence.computed // PAGE_SIZE:
            self._slide(sequence)

    def _first_seen(self, index: int) -> int:
        """The first page that tokens on this one see."""
        return max(0, index + 1 - self._span)

    def _slide(self, sequence: Sequence) -> None:
        passed = self._first_seen(sequence.computed // PAGE_SIZE)
        likely_hits = (sequence.fork, sequence.prompt_length // PAGE_SIZE)
        for index, page in enumerate(sequence.window_pages[: passed - sequence.passed], sequence.passed):
            if any(self._first_seen(hit - _SLACK) <= index < hit for hit in likely_hits):
                self.window_store.mark(page)
            self.window_store.drop(page)
        del sequence.window_pages[: passed - sequence.passed]
        sequence.passed = passed

    def _cut(self, sequence: Sequence, index: int) -> None:
        """Takes back the window pages from this index on."""
        while sequence.passed + len(sequence.window_pages) > index:
            self.window_store.drop(sequence.window_pages.pop())


class _WindowStore(PageStore):
    """Evicts unmarked pages first, so that one long prompt does not flush every conversation's window."""

    def __init__(self, total: int, keep_idle: int | None, least_marked: int) -> None:
        super().__init__(total, keep_idle)
        self._least_marked = least_marked  # so many are evicted only when nothing else is idle
        self._marked: set[int] = set()
        self._idle_marked: OrderedDict[int, None] = OrderedDict()  # these two divide `_idle` between them
        self._idle_unmarked: OrderedDict[int, None] = OrderedDict()

    def mark(self, page: int) -> None:
        """Marks a held page, for as long as it stays in the cache."""
        if page in self._digest_of:
            self._marked.add(page)

    def share(self, digest: bytes) -> int:
        page = super().share(digest)
        self._queue(page).pop(page, None)
        return page

    def drop(self, page: int) -> None:
        super().drop(page)
        if page in self._idle:
            self._queue(page)[page] = None

    def _queue(self, page: int) -> OrderedDict[int, None]:
        return self._idle_marked if page in self._marked else self._idle_unmarked

    def _evict(self) -> int:
        crowded = len(self._idle_marked) > max(self._least_marked, _MARKED_SHARE * len(self._idle))
        page, _ = (self._idle_marked if crowded or not self._idle_unmarked else self._idle_unmarked).popitem(last=False)
        self._marked.discard(page)
        del self._idle[page]
        return page
