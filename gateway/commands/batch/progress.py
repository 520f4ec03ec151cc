"""A job's progress bar and summary, on standard error."""

import sys
import time

import msgspec
from msgspec import Struct
from tqdm import tqdm

from gateway.commands.batch.output import Response


class _Usage(Struct):
    """A protocol has one of the two."""

    completion_tokens: int = 0
    output_tokens: int = 0


class _Reply(Struct):
    usage: _Usage | None = None


class Progress:
    def __init__(self, total: int, done: int, errors: int) -> None:
        """`done` and `errors` are from earlier runs."""
        self.left = 0  # lines on which the server failed
        self._total = total
        self._errors = errors
        self._tokens = 0
        self._started = time.monotonic()
        interval = 0.1 if sys.stderr.isatty() else 10  # a log keeps every drawing
        self._bar = tqdm(total=total, initial=done, desc="Answered", unit="line", mininterval=interval, smoothing=0)

    def close(self) -> None:
        self._bar.close()

    def count(self, response: Response | None, *, failed: bool) -> None:
        if response and (usage := msgspec.json.decode(response.body, type=_Reply).usage):
            self._tokens += usage.completion_tokens + usage.output_tokens
        self._errors += failed
        self._bar.set_postfix_str(f"errors: {self._errors}" if self._errors else "", refresh=False)
        self._bar.update()

    def leave(self, message: str) -> None:
        self.left += 1
        self._bar.write(message, sys.stderr)

    def summary(self) -> str:
        seconds = time.monotonic() - self._started
        speed = f"{self._tokens:,} tokens in {seconds:,.1f} s, {self._tokens / seconds:,.1f} a second"
        return f"{counts(self._total - self.left, self._errors)} This run wrote {speed}."


def counts(lines: int, errors: int) -> str:
    return f"Replies: {lines - errors:,}. Errors: {errors:,}."
