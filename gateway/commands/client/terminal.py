"""What the user types, and what is shown of a reply."""

import io
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

from gateway.commands.client.remote import Chunk, RemoteError

# A terminal obeys control characters, so those from a server are shown as text.
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}
_CONTROLS[ord("\r")] = ""


def harmless(text: str) -> str:
    return text.translate(_CONTROLS)


def say(text: str) -> None:
    """Standard output is for replies alone."""
    print(harmless(text), file=sys.stderr)


def set_up() -> None:
    for stream in sys.stdin, sys.stdout:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")


def typed_lines() -> Iterator[str]:
    """Until Ctrl-D. `input` edits lines only if standard output is the terminal too."""
    with suppress(ImportError):
        import readline  # noqa: F401  (it gives `input` editing, and earlier lines on the arrow keys)
    on_screen = sys.stdout.isatty()
    while True:
        try:
            if not on_screen:
                print("> ", end="", file=sys.stderr, flush=True)
            line = input("> " if on_screen else "")
        except EOFError:
            say("")
            return
        except KeyboardInterrupt:
            say("")
            raise
        yield line


def show(chunks: Iterable[Chunk], *, stats: bool) -> str:
    """Prints a reply as it arrives, and returns it without its reasoning."""
    started, first = time.monotonic(), None
    answer: list[str] = []
    thinking, cut, tokens = False, False, 0
    try:
        for chunk in chunks:
            tokens = chunk.usage.completion_tokens if chunk.usage else tokens
            for choice in chunk.choices:
                cut = choice.finish_reason == "length"
                if thought := choice.delta.reasoning or choice.delta.reasoning_content:
                    _print(thought if thinking else f"<think>\n{thought}")
                    thinking = True
                if text := choice.delta.content or choice.text:
                    _print(f"\n</think>\n{text}" if thinking else text)
                    thinking = False
                    answer.append(text)
                if thought or text:
                    first = first or time.monotonic()
    except RemoteError:
        if first:
            _print("\n")
        raise
    _print("\n</think>\n" if thinking else "\n")
    if cut:
        say("The reply was cut at its limit of tokens; see --max-tokens.")
    if stats and first:
        seconds = time.monotonic() - started
        say(f"First token after {(first - started) * 1000:.0f} ms; {tokens} tokens at {tokens / seconds:.1f} a second.")
    return "".join(answer)


def _print(text: str) -> None:
    print(harmless(text), end="", flush=True)
