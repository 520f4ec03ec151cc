"""The flags that `run-batch` has besides those of `serve`."""

import argparse
import os
import re
import sys
from collections.abc import Sequence

from msgspec import Struct

from asyncspec.types.errors import StartupError
from gateway.commands.arguments import Parser
from gateway.commands.spelling import add_flag, positive


class BatchConfig(Struct, frozen=True):
    input_file: str
    output_file: str
    max_inflight: int | None  # None: twice what the engines run at once


def read_batch_flags(arguments: Sequence[str]) -> tuple[BatchConfig, list[str]]:
    """Also returns the other words."""
    parser = Parser(
        prog="asyncspec run-batch",
        usage="%(prog)s -i FILE -o FILE [--model MODEL] [options]",
        description="Answers a JSONL file in OpenAI's batch format. The same command resumes a job that was stopped. "
        "It also takes the flags of asyncspec serve.",
        allow_abbrev=False,
    )
    add_flag(parser, "-i", "--input-file", metavar="FILE", help="a request on each line")
    add_flag(parser, "-o", "--output-file", metavar="FILE", help="gets a line for each, in order")
    add_flag(parser, "--max-inflight", type=positive, metavar="N", help="lines at once (default: twice --max-num-seqs)")
    add_flag(parser, "--output-tmp-dir", help=argparse.SUPPRESS)
    add_flag(parser, "--enable-metrics", action="store_true", help=argparse.SUPPRESS)
    given, rest = parser.parse_known_args(arguments)

    if not (given.input_file and given.output_file):
        parser.error("give both -i and -o")
    if given.enable_metrics:
        raise StartupError("--enable-metrics is not supported: a job opens no port.")
    if given.output_tmp_dir is not None:
        print("Not needed here, and ignored: --output-tmp-dir.", file=sys.stderr)
    files = given.input_file, given.output_file
    if any(re.match("https?://", file) for file in files):
        raise StartupError("A job takes no URL; use a file, or a pipe with -i /dev/stdin or -o /dev/stdout.")
    if all(map(os.path.isfile, files)) and os.path.samefile(*files):
        raise StartupError(f"{given.output_file} is the input; choose another output file.")
    source, target = ("/dev/stdin" if files[0] == "-" else files[0], "/dev/stdout" if files[1] == "-" else files[1])
    return BatchConfig(source, target, given.max_inflight), rest
