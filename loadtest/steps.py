"""Times the native runner alone: a step against its rows and context, and prefill."""

import argparse
import random
import statistics
import sys
import time
from typing import NamedTuple

from asyncspec.models.files import open_checkpoint
from asyncspec.models.tokenizer import Tokenizer
from asyncspec.runners.cpu.runner import NativeRunner
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import StartupError, UnsupportedError
from asyncspec.types.plan import Plan, Row, Run, Sampling, StateUse, pages_for
from gateway.commands.spelling import positive
from gateway.settings import DEFAULT_MODEL

_CHUNK = 512  # tokens in a step of prefill
_TOKENS = 256  # ids that every vocabulary has


class _Sequence(NamedTuple):
    first_page: int
    live: int | None  # its state, if the model has states


def _run(sequence: _Sequence, start: int, tokens: int, rows: int) -> Run:
    first_page, live = sequence
    pages = list(range(first_page, first_page + pages_for(start + tokens)))
    # The dearest case: the step before had as many guesses, and the state has yet to take them all in.
    guesses = max(0, rows - 1)
    state = None if live is None else StateUse(live, max(0, start - guesses), start + tokens - guesses)
    # Equal tokens would all wake the same experts. Each row's pick is the next token, so that no row is skipped.
    text = random.Random(start + first_page).choices(range(_TOKENS), k=tokens + 1)
    forced = [Row(0, token) for token in text[tokens + 1 - rows :]]
    return Run(text[:-1], start, pages, forced, Sampling(logprobs=0), window_pages=pages, state=state)


def _prefill(sequence: _Sequence, tokens: int) -> list[Plan]:
    return [
        [_run(sequence, start, min(_CHUNK, tokens - start), int(start + _CHUNK >= tokens))]
        for start in range(0, tokens, _CHUNK)
    ]


def _seconds(runner: NativeRunner, plans: list[Plan], repeats: int = 1) -> float:
    """The median time of all the plans."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        for plan in plans:
            runner.forward(plan)
            runner.pick([[None] * len(run.rows) for run in plan])()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def _report(options: argparse.Namespace) -> None:
    checkpoint = open_checkpoint(options.model)
    most = max(options.rows)
    config = EngineConfig(
        model=options.model,
        threads=options.threads,
        quantization=options.quantization,
        num_speculative_tokens=most,
        max_num_batched_tokens=max(most, _CHUNK),
    )
    runner = NativeRunner(checkpoint, config, Tokenizer(checkpoint).vocab_size)
    pages_each = pages_for(max(options.contexts) + most)
    sequences = [_Sequence(index * pages_each, index if runner.info.state_bytes else None) for index in range(most)]
    pages = max(most * pages_each, pages_for(options.prompt))
    runner.allocate(pages, pages, live_states=most)
    print(f"{options.model}, {runner.info.precision}, {runner.info.hardware}\n", flush=True)
    for sequence in sequences:  # pages never written would all be the system's one page of zeros, and always cached
        _seconds(runner, _prefill(sequence, max(options.contexts)))

    _print_row("Milliseconds a step, by rows", *options.rows)
    _print_row(*["---"] * (1 + len(options.rows)))
    for context in options.contexts:
        shapes = {
            "One sequence": [[_run(sequences[0], context, rows, rows)] for rows in options.rows],
            "A sequence a row": [[_run(each, context, 1, 1) for each in sequences[:rows]] for rows in options.rows],
        }
        for name, plans in shapes.items():
            times = [_seconds(runner, [plan], options.repeats) for plan in plans]
            _print_row(f"{name}, context {context}", *(f"{seconds * 1000:.1f}" for seconds in times))
    rate = options.prompt / _seconds(runner, _prefill(sequences[0], options.prompt), repeats=3)
    print(f"\nPrefill of {options.prompt} tokens: {rate:.0f} tokens a second")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.steps", description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--threads", type=positive)
    parser.add_argument("--quantization", choices=["int8", "int4", "none"], default="int8")
    parser.add_argument("--rows", type=positive, nargs="+", default=[1, 2, 4, 8, 16], help="rows in a step")
    parser.add_argument("--contexts", type=positive, nargs="+", default=[64, 512], help="tokens before a step")
    parser.add_argument("--prompt", type=positive, default=768, help="tokens to prefill")
    parser.add_argument("--repeats", type=positive, default=21, help="steps of which each figure is the median")
    try:
        _report(parser.parse_args(arguments))
    except (StartupError, UnsupportedError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
