"""A comparison as text."""

import math

from loadtest.benchmark.figures import FIGURES, Comparison, Result
from loadtest.table import number, table


def describe(comparison: Comparison) -> str:
    results = comparison.results
    rows = [["", *results]]
    for key, figure in FIGURES.items():
        cells = [_cell(result, key, name != comparison.baseline) for name, result in results.items()]
        rows.append([f"{figure.label}, {figure.unit}", *cells])
    rows += [
        ["Output tokens a request", *(number(r.tokens / r.requests) for r in results.values())],
        ["Prompt tokens cached", *(f"{r.cached_tokens / r.prompt_tokens:.0%}" for r in results.values())],
        ["Valid guided replies", *map(_validity, results.values())],
        [f"Same reply as {comparison.baseline}", *(f"{r.same}/{r.requests}" for r in results.values())],
    ]
    title = f"{comparison.workload}, {comparison.load}"
    if comparison.load.kind == "capacity":
        title += f" ({comparison.rate:.3g} a second)"
    text = f"\n{title}\n\n{table(rows)}"
    if comparison.repeats:
        text += f"\n\n{comparison.repeats} requests repeat an earlier round's: a server that ignores cache_salt gains."
    return text


def _cell(result: Result, key: str, with_speedup: bool) -> str:
    value, speedup = number(result.figures[key].median), result.speedups[key]
    if not with_speedup or math.isnan(speedup.median):
        return value
    return f"{value:<6} {speedup.median:.2f}x ({speedup.low:.2f}-{speedup.high:.2f})"


def _validity(result: Result) -> str:
    if not result.guided:
        return "-"
    return f"{result.valid}/{result.guided}" + (f", {result.cut} cut short" if result.cut else "")
