"""A run of tokens and the pages that hold their keys and values."""

from collections.abc import Hashable
from typing import TypeVar

from asyncspec.types.plan import PAGE_SIZE, Row, Run, Sampling

_SLOW_GUIDE_SECONDS = 0.002


class Group:
    """What all the sequences of one request have in common, whichever of its prompts they continue."""

    def __init__(self, priority: int = 0, prediction: list[int] | None = None) -> None:
        self.priority = priority
        self.prediction = prediction or []
        self.fresh_pages = 0  # that it was the first to use
        self.guide_seconds = 0.0  # that its guide has recently taken for a row
        self.guided_at = 0.0  # when that was last measured

    @property
    def has_slow_guide(self) -> bool:
        return self.guide_seconds > _SLOW_GUIDE_SECONDS


class Sequence:
    """`tokens[:computed]` are in `pages`. At least the last token is not: running it is what picks the next."""

    def __init__(self, tokens: list[int], salt: str, group: Group | None = None) -> None:
        self.tokens = tokens
        self.salt = salt
        self.group = group or Group()
        self.prompt_length = len(tokens)
        self.preamble = 0  # leading tokens that other prompts are likely to have too
        self.computed = 0
        self.pages: list[int] = []
        self.digests: list[bytes] = []  # the prefix cache's name for each whole page of `tokens`, filled on demand
        self.reached = 0  # the most that `computed` has been
        self.cached_tokens = 0  # that were first reached through the prefix cache
        self.promised = 0  # the length that it may reach before it gives its request's last seat away again
        self.seat: int | None = None  # where the runner remembers it, for as long as it has pages
        self.kept_pages = 0  # how much of `pages`, and of its output, is right in the runner's memory
        self.kept_output = 0
        # Only in a pool with a window:
        self.window_pages: list[int] = []  # beside `pages[passed:]`, as far as it is about to run
        self.passed = 0  # pages behind the window
        self.fork = 0  # pages that it last had in common with the prefix cache

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def settled(self) -> int:
        """How many leading tokens are never run again. The last may be, if its pick is taken back."""
        return len(self.tokens) - 1

    @property
    def has_progressed(self) -> bool:
        return len(self.tokens) >= self.promised

    @property
    def shared_work(self) -> Hashable:
        """Names what it must do next, if one sequence can do that for several, other than by filling pages."""
        return None

    @property
    def reusable(self) -> int:
        """How many leading tokens may come from the prefix cache."""
        return len(self.tokens) - 1

    @property
    def runnable(self) -> int:
        """How many of the pending tokens may share one step."""
        return self.pending

    def run(self, tokens: list[int], rows: list[Row], sampling: Sampling) -> Run:
        """The run of these tokens after the computed ones, which the runner must then be given."""
        end = self.computed + len(tokens)
        count = -(-end // PAGE_SIZE)
        kept_pages, kept_output = self.kept_pages if self.kept_pages < count else count, 0
        self.kept_pages = count
        prompt: list[int] = []
        output: list[int] = []
        if rows and sampling.penalised:
            kept_output, self.kept_output = self.kept_output, end - len(rows) + 1 - self.prompt_length
            prompt = [] if kept_output else self.tokens[: self.prompt_length]
            output = self.tokens[self.prompt_length + kept_output : self.prompt_length + self.kept_output]
        pages, window_pages = self.pages[kept_pages:count], self.window_pages[: count - self.passed]
        return Run(
            tokens,
            self.computed,
            pages,
            rows,
            sampling,
            prompt,
            output,
            window_pages,
            self.seat,
            kept_pages,
            kept_output,
        )


S = TypeVar("S", bound=Sequence)
