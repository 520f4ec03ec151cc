"""A run of tokens and the pages that hold their keys and values."""

from asyncspec.types.plan import pages_for


class Sequence:
    """`tokens[:computed]` are in `pages`. At least the last token is not: running it is what picks the next."""

    def __init__(self, tokens: list[int], salt: str) -> None:
        self.tokens = tokens
        self.salt = salt
        self.prompt_length = len(tokens)
        self.computed = 0
        self.pages: list[int] = []
        self.digests: list[bytes] = []  # the prefix cache's name for each whole page of `tokens`, filled on demand
        self.reached = 0  # the most that `computed` has been
        self.cached_tokens = 0  # that were first reached through the prefix cache
        # Only in a pool with a window:
        self.window_pages: list[int] = []  # beside `pages[passed:]`, as far as it is about to run
        self.passed = 0  # pages behind the window
        self.fork = 0  # pages that it last had in common with the prefix cache

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def reusable(self) -> int:
        """How many leading tokens may come from the prefix cache."""
        return len(self.tokens) - 1

    @property
    def runnable(self) -> int:
        """How many of the pending tokens may share one step."""
        return self.pending

    def pages_to(self, end: int) -> tuple[list[int], list[int]]:
        """The pages and the window pages of a run that ends before position `end`."""
        count = pages_for(end)
        return self.pages[:count], self.window_pages[: count - self.passed]
