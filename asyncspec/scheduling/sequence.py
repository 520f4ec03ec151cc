"""A run of tokens and the pages that hold their keys and values."""


class Sequence:
    """`tokens[:computed]` are in `pages`. At least the last token is not: running it is what picks the next."""

    def __init__(self, tokens: list[int], salt: str) -> None:
        self.tokens = tokens
        self.salt = salt
        self.computed = 0
        self.pages: list[int] = []
        self.digests: list[bytes] = []  # the prefix cache's name for each whole page of `tokens`, filled on demand
        self.cached_tokens: int = 0  # found in the prefix cache instead of being computed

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
