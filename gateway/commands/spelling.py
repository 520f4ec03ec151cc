"""For the commands that have few flags of their own."""

import argparse
from typing import Any


def add_flag(parser: argparse.ArgumentParser, *names: str, **options: Any) -> None:
    """The last name may also be written with underscores, which the help does not show."""
    action = parser.add_argument(*names, **options)
    if "-" in action.option_strings[-1][2:]:
        options["help"] = argparse.SUPPRESS
        parser.add_argument(f"--{action.dest}", **options)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
