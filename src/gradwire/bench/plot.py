"""Throughput against bandwidth, one panel for each case that was run over a link."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from textwrap import fill
from typing import TYPE_CHECKING

from gradwire.bench.results import ADVICE, Result
from gradwire.bench.summary import Standing, summarize
from gradwire.errors import UsageError, check_extra
from gradwire.files import writing

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SUFFIXES = (".png", ".svg", ".pdf")
_COLUMNS = 3
NOTHING_TO_PLOT = (
    "No row here times a link, so there is no bandwidth to plot. "
    "Run one over several rates, as in --wire-ratio 0.25,1,4."
)


def check(path: Path) -> None:
    """Raises now whatever would stop `plot` after the measuring."""
    check_extra("matplotlib", "plot", "--plot")
    if path.suffix.lower() not in _SUFFIXES:
        raise UsageError(f"Cannot plot to {path}. End the name in {', '.join(_SUFFIXES)}.")


def plot(results: Sequence[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    panels: dict[str, list[Result]] = defaultdict(list)
    for result in sorted(results, key=lambda result: result.link.rate or 0):
        if result.records and result.link.rate:
            panels[result.case.title].append(result)
    if not panels:
        raise UsageError(NOTHING_TO_PLOT)

    columns = min(len(panels), _COLUMNS)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(5.6 * columns, 4.2 * rows), layout="constrained")
    for index, title in enumerate(sorted(panels), start=1):
        _panel(figure.add_subplot(rows, columns, index), panels[title])
    save(figure, path, dpi=150)


def save(figure: "Figure", path: Path, dpi: int) -> None:
    with writing(path, ADVICE, UsageError):
        figure.savefig(path, dpi=dpi)


def _panel(axes: "Axes", results: Sequence[Result]) -> None:
    case = results[0].case
    # A paced model has no samples to count.
    unit, amount = ("Steps", 1) if case.paced else ("Samples", case.rank_batch * case.ranks)
    curves: dict[str, list[tuple[float, Standing]]] = defaultdict(list)
    rates, limits = [], []
    for result in results:
        summary = summarize(result)
        rates.append((result.link.rate or 0) / 1e6)
        limits.append(amount / summary.limit_seconds)
        for standing in summary.standings:
            if not standing.record.peer:
                curves[standing.record.name].append((rates[-1], standing))
        curves["best DDP"].append((rates[-1], summary.best_peer))

    axes.plot(rates, limits, "_--", color="gray", markersize=12, label="limit")
    for name, points in curves.items():
        speeds = [amount / standing.step_seconds for _, standing in points]
        # The bars span the slowest and the fastest round.
        below = [max(0, amount / s.step_seconds - amount / s.slowest) for _, s in points]
        above = [max(0, amount / s.fastest - amount / s.step_seconds) for _, s in points]
        axes.errorbar([rate for rate, _ in points], speeds, [below, above], fmt="o-", label=name)

    axes.set_xscale("log")
    axes.set_xticks(rates, [f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}" for rate in rates])
    axes.minorticks_off()
    axes.set_ylim(bottom=0)
    axes.set(xlabel="Link rate, Mbit/s", ylabel=f"{unit} a second")
    axes.set_title(fill(case.title, 56), fontsize="medium")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
