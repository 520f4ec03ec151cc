"""A run of tokens and the pages that hold their keys and values."""


class Sequence:
    """`tokens[:computed]` are in `pages`. At least the last token is not: running it is what picks the next."""

    def __init__(self, tokens: list[int], salt: str) -> None:
        self.tokens = tokens
        self.salt = salt
        self.computed = 0
        self.pages: list[int] = []
        self.digests: list[bytes] = []  # the prefix cache's name for each whole page of `tokens`, filled on demand
        self.reached = 0  # the most that `computed` has been
        self.cached_tokens = 0  # that were first reached through the prefix cache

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
