"""Numbered pages of one kind, or saved states. Each is held by sequences, or idle in the prefix cache, or blank."""

from collections import OrderedDict
from collections.abc import Callable


class PageStore:
    def __init__(self, total: int, keep_idle: int | None) -> None:
        """A page takes memory once it is used. So beyond `keep_idle` idle pages, those are reused before fresh ones."""
        self.total = total
        self._keep_idle = total if keep_idle is None else keep_idle
        self.touched = 0  # pages from this one up have never been used
        self.on_evict: Callable[[bytes], None] = lambda digest: None
        self._blank: list[int] = []
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # longest idle first
        self._by_digest: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._by_digest

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def free(self) -> int:
        return self.total - len(self._holders)

    @property
    def filled(self) -> int:
        return self.touched - len(self._blank)

    def take(self, thrifty: bool = False) -> int:
        """A page to write to. One must be free. A thrifty taker gets a fresh one only if none is idle."""
        if self._blank:
            page = self._blank.pop()
        elif self.touched < self.total and len(self._idle) <= (0 if thrifty else self._keep_idle):
            page = self.touched
            self.touched += 1
        else:
            page = self._evict()
            digest = self._digest_of.pop(page)
            del self._by_digest[digest]
            self.on_evict(digest)
        self._holders[page] = 1
        return page

    def share(self, digest: bytes) -> int:
        """Holds the cached page of that name."""
        page = self._by_digest[digest]
        self._idle.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1
        return page

    def drop(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        del self._holders[page]
        if page in self._digest_of:
            self._idle[page] = None
        else:
            self._blank.append(page)

    def name(self, page: int, digest: bytes) -> bool:
        """Puts a held page in the cache. False if another has that name already."""
        if self._by_digest.setdefault(digest, page) != page:
            return False
        self._digest_of[page] = digest
        return True

    def merge(self, page: int, digest: bytes) -> int:
        """Names a held page, or gives it up for its cached twin. A prefix may be computed twice, but is held once."""
        if self.name(page, digest):
            return page
        self.drop(page)
        return self.share(digest)

    def forget(self, digest: bytes) -> None:
        """Blanks the page of that name, if there is one. It must be idle."""
        if (page := self._by_digest.pop(digest, None)) is not None:
            del self._digest_of[page], self._idle[page]
            self._blank.append(page)

    def _evict(self) -> int:
        return self._idle.popitem(last=False)[0]
