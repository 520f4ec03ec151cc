"""What a job says on standard error."""

import sys
import time
from collections.abc import Callable

from tqdm import tqdm

from asyncspec.types.events import Stats


class Progress:
    def __init__(self, total: int, done: int, errors: int, stats: Callable[[], Stats]) -> None:
        """`done` and `errors` are from earlier runs."""
        self.left = 0  # lines on which the server failed
        self._total = total
        self._errors = errors
        self._stats = stats
        self._started = time.monotonic()
        interval = 0.1 if sys.stderr.isatty() else 10  # a log keeps every drawing
        self._bar = tqdm(total=total, initial=done, desc="Answered", unit="line", mininterval=interval, smoothing=0)

    def close(self) -> None:
        self._bar.close()

    def count(self, *, failed: bool) -> None:
        self._errors += failed
        self._bar.set_postfix_str(f"errors: {self._errors}" if self._errors else "", refresh=False)
        self._bar.update()

    def leave(self, message: str) -> None:
        self.left += 1
        self._bar.write(message, sys.stderr)

    def summary(self) -> str:
        stats, seconds = self._stats(), time.monotonic() - self._started
        return (
            f"{counts(self._total - self.left, self._errors)} This run took {seconds:,.1f} s for "
            f"{stats.prompt_tokens:,} prompt tokens and {stats.generation_tokens:,} output tokens, "
            f"{stats.generation_tokens / seconds:,.1f} a second."
        )


def counts(lines: int, errors: int) -> str:
    return f"Replies: {lines - errors:,}. Errors: {errors:,}."
