"""Tables of what came after a context. A context is known by its hash, which includes the request's salt."""

from collections.abc import Callable, Iterable

Followers = tuple[int, ...]  # latest first

_REMEMBERED = 8
_SHARED_CONTEXTS = 50_000  # in each of two generations; about 15 MB in all


class NgramTable:
    """Forgets the contexts that have gone unseen for longest, a generation at a time."""

    def __init__(self, generation: int = _SHARED_CONTEXTS) -> None:
        self._generation = generation
        self._young: dict[int, Followers] = {}
        self._old: dict[int, Followers] = {}

    def __len__(self) -> int:
        return len(self._young) + len(self._old)

    def branch(self) -> "NgramTable":
        """A table that starts with this one's latest contexts, without copying them. Add no more to this one."""
        branch = NgramTable(self._generation)
        branch._old = self._young
        return branch

    def add(self, contexts: Iterable[int], follower: int) -> None:
        young, old, latest = self._young, self._old, (follower,)
        for context in contexts:
            known = young.get(context) or old.get(context)
            young[context] = latest + known[: _REMEMBERED - 1] if known else latest
        if len(young) > self._generation:
            self._young, self._old = {}, young

    def likeliest(self, contexts: list[int], usable: Callable[[int], bool]) -> tuple[int, int, int] | None:
        """Finds the last of the contexts that has a usable follower. Returns its index, the follower and a support.

        The support says how sure the table is. It is 2, 3 or 4 if no other follower is usable and this one was seen
        once, twice or more often. Otherwise it is 1 if this one has the majority, and 0 if not.
        """
        young, old = self._young, self._old
        for index in range(len(contexts) - 1, -1, -1):
            known = young.get(contexts[index]) or old.get(contexts[index])
            if known and known.count(known[0]) == len(known):  # a shortcut for the usual case, one follower
                if usable(known[0]):
                    return index, known[0], 1 + min(len(known), 3)
            elif known and (fit := set(filter(usable, set(known)))):
                followers = [follower for follower in known if follower in fit]
                best = max(followers, key=followers.count)
                count = followers.count(best)
                return index, best, 1 + min(count, 3) if len(fit) == 1 else 2 * count > len(followers)
        return None


def next_contexts(contexts: list[int], root: int, token: int, longest: int) -> list[int]:
    """Given the contexts of the last 1, 2, 3... tokens, those after one more token."""
    return [hash((context, token)) for context in (root, *contexts[: longest - 1])]
