"""Measures what quantizing costs: the mean KL divergence of a model's predictions from those of its exact weights."""

import argparse
import math
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

from asyncspec.models.files import ModelFiles
from asyncspec.runners.cpu.runner import NativeRunner
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import StartupError, UnsupportedError
from asyncspec.types.plan import Row, Run, Sampling, pages_for
from loadtest.table import table

_CHECKOUT = Path(__file__).parents[1]
_TEXTS = ["LICENSE", "docs/architecture.md", "loadtest/sample.jsonl", "asyncspec/engine/core.py"]
_COMPARED = 150  # of the likeliest tokens at a position; the others count as one
_SEARCHED = 1000  # of the quantized model's likeliest tokens, among which those are looked up

Logprobs = dict[int, float]


def _predictions(files: ModelFiles, config: EngineConfig, texts: list[list[int]], top: int) -> Iterator[list[Logprobs]]:
    """For each text, what follows each of its tokens."""
    runner = NativeRunner(files.checkpoint, config, files.tokenizer.vocab_size)
    most = pages_for(max(map(len, texts)))
    runner.allocate(most, most)
    for tokens in texts:
        pages, rows = list(range(pages_for(len(tokens)))), [Row(0, token) for token in [*tokens[1:], 0]]
        runner.forward([Run(tokens, 0, pages, rows, Sampling(logprobs=top), window_pages=pages)])
        (picks,) = runner.pick([[None] * len(rows)])
        yield [dict(logprob.top) for logprob in picks.logprobs]


def divergence(exact: Logprobs, other: Logprobs) -> float:
    """A token that `other` does not list counts as the least likely that it does."""
    floor = min(other.values())
    pairs = [(math.exp(logprob), math.exp(other.get(token, floor))) for token, logprob in exact.items()]
    rest = 1 - sum(p for p, _ in pairs), 1 - sum(q for _, q in pairs)
    return sum(p * math.log(p / q) for p, q in [*pairs, rest] if p > 0 and q > 0)


def _report(options: argparse.Namespace) -> None:
    files = ModelFiles(options.model)
    texts = [files.tokenizer.encode(path.read_text(), add_special_tokens=True) for path in options.texts]
    texts = [tokens[: options.tokens] for tokens in texts]
    exact = list(_predictions(files, EngineConfig(model=options.model, quantization="none"), texts, _COMPARED))
    rounded = _predictions(files, EngineConfig(model=options.model), texts, _SEARCHED)
    means = [statistics.fmean(map(divergence, *pair)) for pair in zip(exact, rounded, strict=True)]
    row = [options.model, f"{statistics.fmean(means):.4f}", f"{max(means):.4f}"]
    print(table([["Model", "Mean KL", "Worst text"], row]))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.divergence", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--texts", nargs="+", type=Path, default=[_CHECKOUT / name for name in _TEXTS])
    parser.add_argument("--tokens", type=int, default=256, help="of each text")
    try:
        _report(parser.parse_args(arguments))
    except (StartupError, UnsupportedError, OSError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
