"""Results as a table, and as a plot of memory against time."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from textwrap import fill
from typing import Any

from gradwire.bench import plot as plots
from gradwire.bench.activations import rows
from gradwire.bench.activations.rows import RowUsage
from gradwire.bench.rounds import paired_ratio
from gradwire.errors import UsageError

_COLUMNS = 4
_STYLES = {
    rows.PLAIN: "ks",
    rows.CHUNKED: "C2D",
    rows.BLOCKS: "C1^",
    rows.SELECTIVE: "C3v",
    rows.CHEAP: "C0o",
    rows.DEEP: "C4o",
}


def describe(result: RowUsage) -> str:
    row, plain = result.row, result.records[0]
    step = statistics.geometric_mean(plain.seconds)
    lines = [
        f"{row.name}: {row.title}, batch {row.batch}",
        f"torch {result.torch}, CPU threads: {result.threads}, {len(plain.seconds)} rounds; "
        f"a plain step takes {step * 1000:,.{2 if step < 0.01 else 0}f} ms",
        f"{'':22}{'peak MiB':>9}{'memory':>8}{'time':>6}  {'95% interval':14}"
        f"{'process MiB':>11}{'ratio':>7}  same bits",
    ]
    for record in result.records:
        time = paired_ratio(record.seconds, plain.seconds)
        interval = "" if record is plain else f"{time.low:.2f}-{time.high:.2f}"
        process = f"{'-':>11}{'-':>7}"
        if record.process_bytes and plain.process_bytes:
            share = record.process_bytes / plain.process_bytes
            process = f"{record.process_bytes / 2**20:11,.0f}{share:7.2f}"
        exact = "yes" if record.exact else "no"
        lines.append(
            f"{record.name:22}{record.peak_bytes / 2**20:9,.2f}"
            f"{record.peak_bytes / plain.peak_bytes:8.3f}{time.value:6.2f}  {interval:14}{process}"
            f"  {'-' if record.name in (rows.PLAIN, rows.CHUNKED) else exact}"
        )
    if row.chunked:
        lines.append("All but plain use the chunked loss, and their bits are compared with its.")
    if not result.consistent:
        lines.append("Mirroring changed a gradient or a buffer. That is a bug in gradwire.")
    return "\n".join(lines)


def plot(results: Sequence[RowUsage], path: Path) -> None:
    from matplotlib.figure import Figure

    if not results:
        raise UsageError("There are no results to plot. Run a row first.")
    columns = min(len(results), _COLUMNS)
    lines = -(-len(results) // columns)
    figure = Figure(figsize=(max(6, 3.4 * columns), 3.1 * lines + 0.5), layout="constrained")
    legend: dict[str, Any] = {}
    for index, result in enumerate(results, start=1):
        axes, plain = figure.add_subplot(lines, columns, index), result.records[0]
        for record in result.records:
            time = paired_ratio(record.seconds, plain.seconds)
            legend[record.name] = axes.errorbar(
                record.peak_bytes / plain.peak_bytes,
                time.value,
                [[time.value - time.low], [time.high - time.value]],
                fmt=_STYLES.get(record.name, "x"),
            )
        axes.set_xlim(0, 1.1 * max(each.peak_bytes for each in result.records) / plain.peak_bytes)
        axes.set(xlabel="Peak activation memory / plain", ylabel="Step time / plain")
        axes.set_title(fill(result.row.title, 34), fontsize="medium")
        axes.grid(alpha=0.3)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=max(3, 2 * columns))
    plots.save(figure, path, dpi=110)
