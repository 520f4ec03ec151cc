"""Compares OpenAI-compatible servers, or engines in this process, on the same chat requests.

Each figure is the median of the rounds. Beside it stands the speed-up over the baseline: the median of the rounds'
ratios, then the lowest and the highest. Above 1 is better, for times too.
"""

import argparse
import json
import math
import sys
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path

import msgspec
import uvloop

from gateway.commands.spelling import positive
from loadtest.benchmark.figures import Comparison
from loadtest.benchmark.plan import Case, Load, Settings, plan
from loadtest.benchmark.report import describe
from loadtest.benchmark.run import Contenders, run
from loadtest.benchmark.servers import Servers
from loadtest.client import DEFAULT_URL, Server, open_session
from loadtest.reply import ReplyError
from loadtest.workload import SAMPLE, WorkloadError


def main(argv: list[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    settings = Settings(args.rounds, args.max_tokens, args.temperature, args.seed, args.skip)
    try:
        servers, loads = _servers(args), _loads(args)
        cases = [case for workload in args.workloads for case in plan(workload, loads, settings)]
        uvloop.run(_benchmark(args, servers, settings, cases))
    except argparse.ArgumentTypeError as error:
        parser.error(str(error))
    except (WorkloadError, ReplyError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


async def _benchmark(args: argparse.Namespace, servers: list[Server], settings: Settings, cases: list[Case]) -> None:
    comparisons: list[Comparison] = []
    async with AsyncExitStack() as cleanup:
        contenders: Contenders
        if args.engine:
            from loadtest.benchmark.engines import Engines  # comparing servers needs none of asyncspec

            fields = {server.name: {"model": server.url} | server.extra for server in servers}
            contenders = Engines(fields, cleanup.enter_context(ExitStack()))
        else:
            contenders = await Servers.warmed_up(await cleanup.enter_async_context(open_session(args.api_key)), servers)
        async for comparison in run(contenders, args.baseline or servers[0].name, cases):
            comparisons.append(comparison)
            print(describe(comparison), flush=True)
            if args.json:  # after each case, so that a long run that fails keeps what it measured
                report = {"servers": servers, "settings": settings, "comparisons": comparisons}
                args.json.write_bytes(msgspec.json.format(msgspec.json.encode(report)))
    if args.plot:
        from loadtest.benchmark.plot import save_plot  # matplotlib takes a second to import

        save_plot(comparisons, args.plot)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m loadtest.benchmark", description=__doc__)
    add = parser.add_argument
    either = parser.add_mutually_exclusive_group().add_argument
    either("--server", action="append", nargs="+", metavar=("NAME URL", "JSON"), help="and fields for its requests")
    either("--engine", action="append", nargs="+", metavar=("NAME MODEL", "JSON"), help="and its settings; run here")
    add("--baseline", metavar="NAME", help="the server that ratios are against (default: the first)")
    add("--workloads", nargs="+", default=[str(SAMPLE)], metavar="JSONL", help="a.jsonl+b.jsonl joins two into one")
    add("--clients", nargs="+", type=positive, default=[], metavar="N", help="requests at a time (default: 1)")
    add(
        "--rates",
        nargs="+",
        type=_rate,
        default=[],
        metavar="R",
        help="Poisson arrivals: 2.5 a second, or 60%% of capacity",
    )
    add("--rounds", type=positive, default=3, metavar="N", help="default: 3")
    add("--requests", nargs="+", type=positive, metavar="N", help="at most, a round: one number, or one for each load")
    add("--skip", type=_index, default=0, metavar="N", help="start this many requests into each workload")
    add("--max-tokens", type=positive, metavar="N", help="a cap on every request's own")
    add("--temperature", type=float, metavar="T", help="for every request (default: its own, or else 0)")
    add("--seed", type=int, default=0, help="decides the requests' seeds and the arrivals")
    add("--api-key", help="sent to every server")
    add("--json", type=_output, metavar="FILE", help="write every round's figures")
    add("--plot", type=_image, metavar="FILE", help="draw speed-up against load, as PNG, SVG or PDF")
    return parser


def _servers(args: argparse.Namespace) -> list[Server]:
    """An engine is described as a server whose address is its model."""
    if args.engine:
        servers = [_contender("--engine takes NAME MODEL", words) for words in args.engine]
    else:
        given = [_contender("--server takes NAME URL", words) for words in args.server or [["asyncspec", DEFAULT_URL]]]
        servers = [Server(s.name, s.url if "://" in s.url else f"http://{s.url}", s.extra) for s in given]
    names = [server.name for server in servers]
    if len(set(names)) < len(names):
        raise argparse.ArgumentTypeError("each --server or --engine needs a name of its own")
    if args.baseline not in (None, *names):
        raise argparse.ArgumentTypeError(f"--baseline must be one of {', '.join(names)}")
    return servers


def _contender(usage: str, words: list[str]) -> Server:
    try:
        name, url, *fields = words
        extra = dict(**json.loads(" ".join(fields) or "{}"))
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError(f"{usage} and an optional JSON object, not {words}") from None
    return Server(name, url, extra)


def _loads(args: argparse.Namespace) -> list[Load]:
    loads = [*(Load("clients", count) for count in args.clients), *args.rates] or [Load("clients", 1)]
    if not args.clients and any(load.kind == "capacity" for load in loads):
        raise argparse.ArgumentTypeError("a rate in % needs --clients too, whose rounds measure the capacity")
    sizes = args.requests or [None]
    if len(sizes) not in (1, len(loads)):
        raise argparse.ArgumentTypeError(f"--requests takes one number, or {len(loads)}: one for each load")
    return [Load(load.kind, load.value, sizes[index % len(sizes)]) for index, load in enumerate(loads)]


def _index(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is not a whole number")
    return int(text)


def _rate(text: str) -> Load:
    value = float(text.removesuffix("%"))
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError("must be above 0")
    return Load("capacity", value / 100) if text.endswith("%") else Load("rate", value)


def _output(text: str) -> Path:
    if Path(text).is_dir() or not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a file in an existing folder")
    return Path(text)


def _image(text: str) -> Path:
    if not text.lower().endswith((".png", ".svg", ".pdf")):
        raise argparse.ArgumentTypeError("must end in .png, .svg or .pdf")
    return _output(text)


if __name__ == "__main__":
    main()
