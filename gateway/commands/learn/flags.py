"""The flags that `learn` has besides those of `serve`, and the file of prompts."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from asyncspec.chat.messages import Message
from asyncspec.types.errors import StartupError
from gateway.commands.arguments import Parser

Prompt = list[Message] | str  # a conversation, or a text to continue


class LearnConfig(Struct, frozen=True):
    minutes: float
    prompts: list[Prompt]  # if there are none, the model writes its own


class _Line(Struct):
    """A request's body, or a line of a batch file."""

    messages: list[Message] | None = None
    prompt: str | None = None
    input: str | None = None
    body: "_Line | None" = None


def read_learn_flags(arguments: Sequence[str]) -> tuple[LearnConfig, list[str]]:
    """Also returns the other words."""
    parser = Parser(
        prog="asyncspec learn",
        usage="%(prog)s [MODEL] [--minutes N] [--prompts FILE] [options]",
        description="Learns to guess a model's free text, which makes serving it faster and changes no answer. "
        "Each run goes on from the last. It also takes the flags of asyncspec serve.",
        allow_abbrev=False,
    )
    parser.add_argument("--minutes", type=float, default=10.0, metavar="N", help="for how long (default: 10)")
    parser.add_argument(
        "--prompts", metavar="FILE", help="a user's message on each line, or JSON lines with messages or a prompt"
    )
    given, rest = parser.parse_known_args(arguments)
    if not 0 < given.minutes < math.inf:
        parser.error(f"--minutes must be a number above 0, not {given.minutes:g}")
    return LearnConfig(given.minutes, [] if given.prompts is None else _read_prompts(given.prompts)), rest


def _read_prompts(path: str) -> list[Prompt]:
    try:
        text = Path(path).read_text(encoding="utf-8")
    except OSError as error:
        raise StartupError(f"The prompts in {path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise StartupError(f"{path} is not UTF-8 text.") from None
    if "\0" in text:
        raise StartupError(f"{path} is not UTF-8 text.")
    if path.lower().endswith((".csv", ".tsv")):
        raise StartupError(f"{path} is a table; put one prompt on each line of a .txt or .jsonl file.")
    text = text.replace("\ufeff", "")  # files that were joined have a mark each
    lines = {number: line.strip() for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if not lines:
        raise StartupError(f"{path} has no prompts.")
    if re.match(r'\s*(\{|\[\s*[{"])', text) or path.endswith((".json", ".jsonl")):
        return [_from_json(line, f"Line {number} of {path}") for number, line in lines.items()]
    return [[Message("user", line)] for line in lines.values()]


def _from_json(text: str, place: str) -> Prompt:
    try:
        line = msgspec.json.decode(text, type=_Line)
    except (msgspec.DecodeError, RecursionError) as error:
        raise StartupError(f"{place} is not one JSON object with messages or a prompt: {error}.") from None
    line = line.body or line
    messages = line.messages or ([Message("user", line.input)] if line.input else [])
    while messages and messages[-1].role == "assistant":  # as in a file for fine-tuning; the model writes its own
        messages.pop()
    if not (prompt := messages or line.prompt):
        raise StartupError(f"{place} has neither messages nor a prompt.")
    return prompt
