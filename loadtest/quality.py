"""Sends chat requests greedily to OpenAI-compatible servers, and counts the fields that equal the expected JSON.

A field is a member of the expected object, compared whole. A leaf is a scalar or an empty container, at any depth.
A request that fails, or a reply that is not JSON, gets every field wrong. A reply is right if all its fields are.
"""

import argparse
import asyncio
import json
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp
import uvloop
from tqdm.asyncio import tqdm

from asyncspec.guides.schema.terms import freeze
from gateway.commands.spelling import positive
from loadtest.client import DEFAULT_URL, Server, chat, open_session, served_model
from loadtest.reply import ReplyError
from loadtest.table import table
from loadtest.workload import Body, WorkloadError, read_records, read_workload

JsonPath = tuple[str | int, ...]  # the keys and indices that lead to a value


def score(text: str, expected: Any) -> Counter[str]:
    """Numbers are equal by value, and true is not 1."""
    wanted = dict(_values(expected))
    fields: list[JsonPath] = [path for path in wanted if len(path) == 1] or list(wanted)
    leaves = [path for path, value in wanted.items() if not (value and isinstance(value, dict | list))]
    try:
        given = dict(_values(json.loads(text)))
    except (ValueError, RecursionError):
        given = {}
    right = {path for path in given.keys() & wanted if _equal(given[path], wanted[path])}
    totals = Counter(fields=len(fields), leaves=len(leaves), replies=1, parsed=int(bool(given)))
    totals["right_replies"] = right.issuperset(fields)
    return totals + Counter(right_fields=len(right.intersection(fields)), right_leaves=len(right.intersection(leaves)))


def _equal(given: Any, wanted: Any) -> bool:
    return bool(given == wanted) and freeze(given) == freeze(wanted)


def _values(value: Any, path: JsonPath = ()) -> Iterator[tuple[JsonPath, Any]]:
    yield path, value
    if isinstance(value, dict | list):
        for step, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _values(child, (*path, step))


async def measure(session: aiohttp.ClientSession, url: str, pairs: list[tuple[Body, Any]], clients: int) -> list[str]:
    """The server's row of the table."""
    server = Server(url, url if "://" in url else f"http://{url}", {"temperature": 0})
    model = await served_model(session, server)
    slots = asyncio.Semaphore(clients)

    async def ask(body: Body, expected: Any) -> Counter[str]:
        try:
            async with slots:
                reply = await chat(session, server, body | {"model": model})
        except ReplyError as error:
            tqdm.write(str(error), file=sys.stderr)
            return score("", expected) + Counter(failed=1)
        return score(reply.calls[min(reply.calls)].arguments if reply.calls else reply.text, expected)

    total = sum(await tqdm.gather(*(ask(*pair) for pair in pairs), desc=url, disable=None), Counter[str]())

    def share(part: str, whole: str) -> str:
        return f"{total[part]} of {total[whole]} ({total[part] / total[whole]:.1%})"

    shares = [share("right_fields", "fields"), share("right_leaves", "leaves"), share("parsed", "replies")]
    return [url, *shares, str(total["failed"]), share("right_replies", "replies")]


async def _compare(args: argparse.Namespace) -> None:
    requests, expected = read_workload(args.requests), [value for _, value in read_records(args.expected)]
    if len(requests) != len(expected):
        raise WorkloadError(f"{args.requests} has {len(requests)} requests, but {args.expected} has {len(expected)}.")
    pairs = list(zip(requests, expected, strict=True))[: args.limit]
    async with open_session(args.api_key) as session:
        rows = [await measure(session, url, pairs, args.clients) for url in args.urls]
    print(
        table([["Server", "Right fields", "Right leaves", "JSON replies", "Failed requests", "Right replies"], *rows])
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.quality", description=__doc__)
    parser.add_argument("requests", type=Path, help="a JSONL of chat requests")
    parser.add_argument("expected", type=Path, help="a JSONL of the right value for each")
    parser.add_argument("urls", nargs="*", default=[DEFAULT_URL], metavar="URL", help=f"default: {DEFAULT_URL}")
    parser.add_argument("--limit", type=positive, metavar="N", help="use the first N requests")
    parser.add_argument("--clients", type=positive, default=1, metavar="N", help="requests at a time (default: 1)")
    parser.add_argument("--api-key", help="sent to every server")
    args = parser.parse_args(argv)
    try:
        uvloop.run(_compare(args))
    except (WorkloadError, ReplyError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
