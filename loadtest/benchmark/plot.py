"""Speed-up against load: a panel for each workload and kind of load."""

import itertools
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import StrMethodFormatter

from loadtest.benchmark.figures import FIGURES, Comparison

# For each kind of load, its axis and its figure. Arrivals fix the throughput, so there latency tells servers apart.
_PANELS = {
    "clients": ("Clients", "throughput"),
    "rate": ("Requests a second", "latency_median"),
    "capacity": ("Arrival rate, as a share of capacity", "latency_median"),
}
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]  # Okabe and Ito's, for colour blindness
_MARKERS = "osD^vP"
_GREY = "#666666"


def save_plot(comparisons: list[Comparison], path: Path) -> None:
    workloads = list(dict.fromkeys(comparison.workload for comparison in comparisons))
    kinds = list(dict.fromkeys(comparison.load.kind for comparison in comparisons))
    canvas = Canvas(figsize=(2 + 3.8 * len(workloads), 0.5 + 3.4 * len(kinds)), layout="constrained")
    grid = canvas.subplots(len(kinds), len(workloads), squeeze=False, sharey="row")
    for kind, row in zip(kinds, grid, strict=True):
        x_label, figure = _PANELS[kind]
        for workload, axes in zip(workloads, row, strict=True):
            points = [c for c in comparisons if (c.workload, c.load.kind) == (workload, kind)]
            _draw(axes, sorted(points, key=lambda c: c.load.value), figure)
            axes.set_title(workload, loc="left", fontweight="bold", parse_math=False)
            axes.set_xlabel(x_label)
        row[0].set_ylabel(f"Speed-up in {FIGURES[figure].label.lower()}")
        row[0].set_ylim(bottom=0)
    handles, labels = grid[0][0].get_legend_handles_labels()
    canvas.legend(handles, labels, loc="outside upper center", ncols=min(4, len(labels)), frameon=False)
    canvas.savefig(path, dpi=160)


def _draw(axes: Axes, points: list[Comparison], figure: str) -> None:
    """A line joins the medians of the rounds, and its bars run from the worst round to the best."""
    baseline, xs = points[0].baseline, range(len(points))
    axes.axhline(1, color=_GREY, linestyle="--", linewidth=1.2, label=baseline)
    for index, name in enumerate(name for name in points[0].results if name != baseline):
        speedups = [point.results[name].speedups[figure] for point in points]
        colour, marker = _COLOURS[index % len(_COLOURS)], _MARKERS[index % len(_MARKERS)]
        axes.vlines(xs, [s.low for s in speedups], [s.high for s in speedups], colour, linewidth=5, alpha=0.25)
        axes.plot(xs, [s.median for s in speedups], color=colour, marker=marker, linewidth=2, label=name)
    for x, point in enumerate(points):
        medians = [result.speedups[figure].median for name, result in point.results.items() if name != baseline]
        for colour, median in zip(itertools.cycle(_COLOURS), medians):
            offset, side = ((6, 6), "left") if median == max(medians) else ((-6, -13), "right")
            axes.annotate(f"{median:.2f}x", (x, median), offset, textcoords="offset points", color=colour, ha=side)
    axes.set_xticks(xs, [format(p.load.value, ".0%" if p.load.kind == "capacity" else "g") for p in points])
    axes.set_xlim(-0.6, len(points) - 0.4)
    axes.margins(y=0.2)
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}x"))
    axes.grid(axis="y", color="#e6e6e6")
    axes.set_axisbelow(True)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(length=0, colors=_GREY)
