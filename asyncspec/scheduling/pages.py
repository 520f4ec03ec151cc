"""The pool of KV pages, and the prefix cache over it.

A page is held by sequences, or idle in the cache, or blank. Only a whole page of committed tokens is ever named and
shared, so nothing writes to a shared page.
"""

from array import array
from collections import OrderedDict
from hashlib import blake2b

from asyncspec.scheduling.sequence import Sequence
from asyncspec.types.plan import PAGE_SIZE, pages_for


class PagePool:
    def __init__(self, total: int, keep_idle: int | None = None) -> None:
        """A page takes memory once it is used. So beyond `keep_idle` idle pages, those are reused before fresh ones."""
        self.total = total
        self._keep_idle = total if keep_idle is None else keep_idle
        self._touched = 0  # pages from this one up have never been used
        self._blank: list[int] = []
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # next to be evicted first
        self._by_digest: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def free(self) -> int:
        return self.total - len(self._holders)

    def grow(self, sequence: Sequence, tokens: int) -> int:
        """Gives the sequence pages for `tokens` tokens, as far as they last. Returns how many tokens fit."""
        for _ in range(min(pages_for(tokens) - len(sequence.pages), self.free)):
            sequence.pages.append(self._take())
        return min(tokens, len(sequence.pages) * PAGE_SIZE)

    def shrink(self, sequence: Sequence, tokens: int) -> None:
        """Takes back the pages beyond `tokens` tokens, last first, so that a prefix outlives its continuations."""
        while len(sequence.pages) > pages_for(tokens):
            self._drop(sequence.pages.pop())
        sequence.computed = min(sequence.computed, tokens)

    def reuse(self, sequence: Sequence) -> int:
        """Advances the sequence over cached pages. Returns how many tokens that saved."""
        before = sequence.computed
        while (digest := next_digest(sequence)) and (page := self._by_digest.get(digest)) is not None:
            index = sequence.computed // PAGE_SIZE
            self._idle.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1
            if index < len(sequence.pages):
                self._drop(sequence.pages[index])
            sequence.pages[index : index + 1] = [page]
            sequence.computed = (index + 1) * PAGE_SIZE
        return sequence.computed - before

    def publish(self, sequence: Sequence, since: int) -> None:
        """Offers to the cache the pages that were completed after position `since`."""
        for index in range(since // PAGE_SIZE, sequence.computed // PAGE_SIZE):
            digest, page = _digest(sequence, index), sequence.pages[index]
            if self._by_digest.setdefault(digest, page) == page:
                self._digest_of[page] = digest

    def _take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        elif self._touched < self.total and len(self._idle) <= self._keep_idle:
            page = self._touched
            self._touched += 1
        else:
            page, _ = self._idle.popitem(last=False)
            del self._by_digest[self._digest_of.pop(page)]
        self._holders[page] = 1
        return page

    def _drop(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        del self._holders[page]
        if page in self._digest_of:
            self._idle[page] = None
        else:
            self._blank.append(page)


def next_digest(sequence: Sequence) -> bytes | None:
    """The name of the page that the sequence fills next, if it could come from the cache."""
    index = sequence.computed // PAGE_SIZE
    return _digest(sequence, index) if (index + 1) * PAGE_SIZE <= sequence.reusable else None


def _digest(sequence: Sequence, index: int) -> bytes:
    """Names a page by the salt and every token up to its end. Cryptographic, so that nobody can forge a hit."""
    digests = sequence.digests
    while len(digests) <= index:
        start = len(digests) * PAGE_SIZE
        parent = digests[-1] if digests else blake2b(sequence.salt.encode(errors="surrogatepass")).digest()
        tokens = array("i", sequence.tokens[start : start + PAGE_SIZE])
        digests.append(blake2b(parent + tokens.tobytes(), digest_size=16).digest())
    return digests[index]
