"""Runs one check against an asyncspec server that nobody else is using. Exits with 1 unless every claim holds."""

import argparse
import os
import sys
from collections.abc import Awaitable, Callable

import aiohttp
import uvloop

from asyncspec.types.errors import StartupError
from loadtest.checks.flood import flood
from loadtest.checks.greedy import GREEDY
from loadtest.checks.monitor import Finding, ServerMonitor
from loadtest.checks.neighbours import neighbours
from loadtest.checks.scaling import scaling
from loadtest.checks.soak import soak
from loadtest.client import DEFAULT_URL, Server, open_session
from loadtest.reply import ReplyError
from loadtest.table import table

Check = Callable[..., Awaitable[list[Finding]]]

# Each check's options, with their defaults.
_CHECKS: dict[Check, dict[str, float]] = {
    soak: {"minutes": 20.0, "users": 28, "pause": 20.0, "growth": 600.0},
    flood: {"connections": 1000, "seconds": 15.0},
    neighbours: {"seconds": 60.0},
    scaling: {"prompt_tokens": 400, "properties": 20, "output_tokens": 100, "repeats": 3},
}


def main(argv: list[str] | None = None) -> None:
    parser = _parser()
    options = vars(parser.parse_args(argv))
    check, url = options.pop("check"), options.pop("url")
    if not all(options[name] > 0 for name in _CHECKS[check]):
        parser.error("every number must be above 0")
    try:
        findings = uvloop.run(_run(check, url, options))
    except* (ReplyError, StartupError, aiohttp.ClientError, OSError, EOFError) as errors:
        print(f"The check could not go on: {_first(errors)}", file=sys.stderr)
        findings = []
    if findings:
        rows = [[finding.claim, finding.measured, "yes" if finding.holds else "NO"] for finding in findings]
        print(table([["Claim", "Measured", "Holds"], *rows]))
    sys.exit(0 if findings and all(finding.holds for finding in findings) else 1)


async def _run(check: Check, url: str, options: dict[str, float]) -> list[Finding]:
    async with open_session(os.environ.get("ASYNCSPEC_API_KEY")) as session:
        return await check(ServerMonitor(session, Server("the server", url)), **options)


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m loadtest.checks", description=__doc__)
    commands = parser.add_subparsers(required=True)
    for check, defaults in _CHECKS.items():
        command = commands.add_parser(check.__name__, help=sys.modules[check.__module__].__doc__)
        command.set_defaults(check=check)
        command.add_argument("url", nargs="?", default=DEFAULT_URL, help="default: %(default)s")
        for name, value in defaults.items():
            command.add_argument(
                f"--{name.replace('_', '-')}", type=type(value), default=value, help=f"default: {value:g}"
            )
        if check is soak:
            command.add_argument("--default-cache", action="store_true", help="the server's is too large to preempt")
        if check is neighbours:
            command.add_argument("--only", choices=["all", *GREEDY], default="all", help="default: %(default)s")
    return parser


if __name__ == "__main__":
    main()
