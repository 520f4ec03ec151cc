"""Measures what quantizing costs: the mean KL divergence of a model's predictions from those of its exact weights."""

import argparse
import json
import math
import statistics
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

from asyncspec.models.files import ModelFiles
from asyncspec.runners.cpu.runner import NativeRunner
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import StartupError, UnsupportedError
from asyncspec.types.plan import Row, Run, Sampling, StateUse, pages_for
from loadtest.table import table

_CHECKOUT = Path(__file__).parents[1]
_TEXTS = ["LICENSE", "docs/architecture.md", "loadtest/sample.jsonl", "asyncspec/engine/core.py"]
_COMPARED = 150  # of the likeliest tokens at a position; the others count as one
_SEARCHED = 1000  # of the quantized model's likeliest tokens, among which those are looked up

Logprobs = dict[int, float]
Predictions = list[list[Logprobs]]  # for each text, what follows each of its tokens


def _load(model: str, quantization: Any) -> NativeRunner:
    files = ModelFiles(model)
    return NativeRunner(
        files.checkpoint, EngineConfig(model=model, quantization=quantization), files.tokenizer.vocab_size
    )


def _predictions(runner: NativeRunner, texts: list[list[int]], top: int) -> Iterator[list[Logprobs]]:
    most = pages_for(max(map(len, texts)))
    runner.allocate(most, most, live_states=1)
    for tokens in texts:
        pages, rows = list(range(pages_for(len(tokens)))), [Row(0, token) for token in [*tokens[1:], 0]]
        state = StateUse(0, 0, len(tokens)) if runner.info.state_bytes else None
        runner.forward([Run(tokens, 0, pages, rows, Sampling(logprobs=top), window_pages=pages, state=state)])
        (picks,) = runner.pick([[None] * len(rows)])()
        yield [dict(logprob.top) for logprob in picks.logprobs]


def divergence(exact: Logprobs, other: Logprobs) -> float:
    """A token that `other` does not list counts as the least likely that it does."""
    floor = min(other.values())
    pairs = [(math.exp(logprob), math.exp(other.get(token, floor))) for token, logprob in exact.items()]
    rest = 1 - sum(p for p, _ in pairs), 1 - sum(q for _, q in pairs)
    return sum(p * math.log(p / q) for p, q in [*pairs, rest] if p > 0 and q > 0)


def logprob_error(exact: Logprobs, other: Logprobs) -> float:
    """The mean absolute error of a token that is drawn from `exact`."""
    floor = min(other.values())
    return sum(math.exp(logprob) * abs(logprob - other.get(token, floor)) for token, logprob in exact.items())


def _ask_llama_cpp(url: str, tokens: list[int]) -> Logprobs:
    """The bias does not reach the logprobs. It keeps the reply from being half a character, which would have none."""
    body = {"prompt": tokens, "n_predict": 1, "n_probs": _SEARCHED, "logit_bias": [[tokens[0], 1000]]}
    with urlopen(Request(f"{url}/completion", json.dumps(body).encode()), timeout=600) as response:
        (position,) = json.load(response)["completion_probabilities"]
    return {each["id"]: each["logprob"] for each in position["top_logprobs"]}


def _figures(exact: Predictions, other: Iterable[list[Logprobs]]) -> list[str]:
    means = [
        [statistics.fmean(map(measure, *pair)) for measure in (divergence, logprob_error)]
        for pair in zip(exact, other, strict=True)
    ]
    divergences, errors = zip(*means, strict=True)
    return [f"{figure:.4f}" for figure in (statistics.fmean(divergences), max(divergences), statistics.fmean(errors))]


def _report(options: argparse.Namespace) -> None:
    tokenizer = ModelFiles(options.model).tokenizer
    texts = [tokenizer.encode(path.read_text(), add_special_tokens=True)[: options.tokens] for path in options.texts]
    exact = list(_predictions(_load(options.model, "none"), texts, _COMPARED))
    rows = [["Model", "Precision", "MB", "Mean KL", "Worst text", "Logprob error"]]
    for model, quantization in [
        *((options.model, q) for q in options.quantization),
        *((m, "int8") for m in options.files),
    ]:
        runner = _load(model, quantization)
        figures = _figures(exact, _predictions(runner, texts, _SEARCHED))
        rows.append([model, runner.info.precision, f"{runner.info.weight_bytes / 1e6:,.0f}", *figures])
        runner.close()
    if url := options.llama_cpp:
        theirs = ([_ask_llama_cpp(url, tokens[: end + 1]) for end in range(len(tokens))] for tokens in texts)
        rows.append([url, "", "", *_figures(exact, theirs)])
    print(table(rows))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.divergence", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantization", nargs="+", choices=["int8", "int4"], default=["int8"])
    parser.add_argument("--files", nargs="+", default=[], help="quantized forms of the model, to compare too")
    parser.add_argument("--llama-cpp", metavar="URL", help="a llama-server with the model, to compare too")
    parser.add_argument("--texts", nargs="+", type=Path, default=[_CHECKOUT / name for name in _TEXTS])
    parser.add_argument("--tokens", type=int, default=256, help="of each text")
    try:
        _report(parser.parse_args(arguments))
    except (StartupError, UnsupportedError, OSError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
