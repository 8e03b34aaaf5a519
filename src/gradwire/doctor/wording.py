"""The sentences and tables that the terminal and the page share."""

from gradwire.doctor.comparison import Comparison, Measure, Quality
from gradwire.doctor.diagnosis import Diagnosis
from gradwire.doctor.run import Run, Series
from gradwire.errors import escaped, escaped_lines

_VERDICTS = {"healthy": "Healthy", "faulty": "Not healthy", "unclear": "Unclear"}
_PACES = ("samples_per_sec", "tokens_per_sec", "steps_per_sec", "step_time", "epoch_time")


def printable(text: str) -> str:
    """Text from a log or a file name, with nothing in it that a terminal would obey."""
    return escaped_lines(text.replace("\t", " "))


def verdict(diagnosis: Diagnosis) -> str:
    if diagnosis.verdict == "unreadable":
        return f"Not read: {diagnosis.summary}"
    return f"{_VERDICTS[diagnosis.verdict]}: {diagnosis.summary}."


def origin(run: Run) -> str:
    first, last = run.lines
    workers = f", {run.workers:,} workers" if run.workers > 1 else ""
    return f"{escaped(run.source)} ({run.format}, lines {first:,}-{last:,}{workers})"


def panels(diagnosis: Diagnosis) -> dict[str, list[Series]]:
    """The curves worth drawing, grouped by what they measure."""
    series = diagnosis.run.series
    cited = [finding.series for finding in diagnosis.findings]
    loss = "loss" if {"train_loss", "val_loss"} & series.keys() else "perplexity"
    groups = {
        loss: [f"train_{loss}", f"val_{loss}"],
        "accuracy": ["train_accuracy", "val_accuracy", "val_map", "val_score"],
        "reward": ["reward"],
        "speed": [name for name in (*cited, *_PACES) if name in _PACES and name in series][:1],
        "learning rate": ["lr"],
    }
    shown = {name for names in groups.values() for name in names}
    groups |= {series[n].title: [n] for n in cited if n in series and n not in shown}
    found = {title: [series[n] for n in names if n in series] for title, names in groups.items()}
    return {
        title: group
        for title, group in found.items()
        if any(len(one.value) > 1 and len(one.curve) for one in group)
    }


def headline(comparison: Comparison) -> str:
    speed = comparison.measures["speed"]
    if not speed:
        return "The logs share no measure of speed."
    if speed.interval and speed.interval[0] <= 1 <= speed.interval[1]:
        return f"B runs at {speed.ratio:.2f} times the speed of A, which is within the noise."
    scaling = comparison.efficiency
    suffix = "" if scaling is None else f", a scaling efficiency of {scaling:.0%}"
    return f"B runs at {speed.ratio:.2f} times the speed of A{suffix}."


def table(comparison: Comparison) -> list[tuple[str, str, str, str]]:
    """A heading, and a row for each measure."""
    rows = [("", "A", "B", "B against A")]
    a, b = comparison.a.run, comparison.b.run
    if a.workers > 1 or b.workers > 1:
        rows.append(
            ("workers", f"{a.workers:,}", f"{b.workers:,}", f"{b.workers / a.workers:.3g} x")
        )
    for name, measure in comparison.measures.items():
        rows.append((name, *_cells(measure)) if measure else (name, "", "", "not in both logs"))
    return rows + [_quality_row(a.series[quality.name], quality) for quality in comparison.quality]


def _cells(measure: Measure) -> tuple[str, str, str]:
    def amount(value: float) -> str:
        if measure.unit == "bytes":
            return f"{value / 2**20:,.0f} MiB"
        if measure.unit == "epochs/s":
            return f"{1 / value:,.4g} s an epoch"
        return f"{value:,.0f} {measure.unit}" if value >= 1e3 else f"{value:.4g} {measure.unit}"

    interval = " (95%: {:.3g}-{:.3g})".format(*measure.interval) if measure.interval else ""
    return amount(measure.a), amount(measure.b), f"{measure.ratio:.3g} x{interval}"


def _quality_row(series: Series, quality: Quality) -> tuple[str, str, str, str]:
    difference = quality.b - quality.a
    said = f"{'-' if difference < 0 else '+'}{series.show(abs(difference))}".replace("%", " points")
    if quality.noise:
        within = ", within" if abs(difference) <= 2 * quality.noise else ", beyond"
        said += f"{within} the noise of {series.show(2 * quality.noise)}".replace("%", "")
    name = f"{series.title} at {quality.unit} {quality.at:,.10g}"
    return name, series.show(quality.a), series.show(quality.b), said
