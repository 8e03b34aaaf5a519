"""Reports as plain text. The HTML page uses the same sentences, tables and choice of curves."""

import textwrap
from collections.abc import Iterable, Sequence

import numpy as np

from gradwire.doctor.comparison import Comparison, Measure, Quality
from gradwire.doctor.diagnosis import Diagnosis
from gradwire.doctor.run import Run, Series
from gradwire.errors import escaped, escaped_lines
from gradwire.findings import Finding

_BLOCKS, _ASCII = "▁▂▃▄▅▆▇█", "_.,-~=*#"
_WIDTH, _CURVE = 100, 40
_VERDICTS = {"healthy": "Healthy", "faulty": "Not healthy", "unclear": "Unclear"}
_SPEEDS = ("samples_per_sec", "tokens_per_sec", "steps_per_sec", "step_time", "epoch_time")


def report(diagnoses: Sequence[Diagnosis], encoding: str = "utf-8") -> str:
    return _encodable("\n\n".join(_one(diagnosis) for diagnosis in diagnoses), encoding)


def problems(diagnoses: Sequence[Diagnosis]) -> str:
    """Why none of the paths could be read."""
    return printable("\n".join(diagnosis.summary for diagnosis in diagnoses))


def comparison(compared: Comparison, encoding: str = "utf-8") -> str:
    rows = comparison_table(compared)
    widths = [max(len(row[column]) for row in rows) for column in range(4)]
    lines = [headline(compared), ""]
    lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines += [*_findings(compared.findings), *([""] if compared.remarks else []), *compared.remarks]
    for letter, diagnosis in (("A", compared.a), ("B", compared.b)):
        lines += ["", f"{letter}: {origin(diagnosis.run)}", verdict(diagnosis)]
        lines += _curves(diagnosis)
    return _encodable("\n".join(lines), encoding)


def _encodable(text: str, encoding: str) -> str:
    if "?" in _BLOCKS.encode(encoding, "replace").decode(encoding):
        text = text.translate(str.maketrans(_BLOCKS, _ASCII))
    return printable(text).encode(encoding, "replace").decode(encoding)


def _one(diagnosis: Diagnosis) -> str:
    if diagnosis.verdict == "unreadable":
        return verdict(diagnosis)
    lines = [origin(diagnosis.run), verdict(diagnosis)]
    return "\n".join([*lines, *_curves(diagnosis), *_findings(diagnosis.findings)])


def _findings(findings: Iterable[Finding]) -> list[str]:
    lines = []
    for finding in findings:
        lines += ["", f"{finding.severity}: {finding.code}"]
        for paragraph in (finding.evidence, *finding.advice.splitlines()):
            hanging = " " * (5 if paragraph[1:3] == ". " else 2)
            lines += textwrap.wrap(
                paragraph, _WIDTH, initial_indent="  ", subsequent_indent=hanging
            )
    return lines


def _curves(diagnosis: Diagnosis) -> list[str]:
    drawn = [s for group in panels(diagnosis).values() for s in group if _drawable(s)]
    width = max((len(series.title) for series in drawn), default=0)
    return [
        f"  {s.title:<{width}}  {_spark(s):<{_CURVE}}  "
        f"{s.show(s.value[0])} -> {s.show(s.value[-1])}"
        for s in drawn
    ]


def _drawable(series: Series) -> bool:
    return len(series.curve) > 1 or not np.isfinite(series.value).all()


def _spark(series: Series) -> str:
    """A block for each part of the readings, or `x` where one of them is not finite."""
    value = series.curve.value if np.isfinite(series.value).all() else series.value
    parts = np.array_split(value, min(_CURVE, len(value)))
    levels = np.array([np.median(p) if np.isfinite(p).all() else np.nan for p in parts])
    known = levels[np.isfinite(levels)]
    low, high = (known.min(), known.max()) if len(known) else (0.0, 0.0)
    # Noise around a level must look flat.
    span = max(high - low, 0.5 * abs(high), 0.25 * series.name.endswith("accuracy"), 1e-12)
    with np.errstate(all="ignore"):
        heights = np.nan_to_num((levels - low) / span * 7.99, nan=-1).clip(-1, 7).astype(int)
    return "".join("x" if height < 0 else _BLOCKS[height] for height in heights)


def printable(text: str) -> str:
    """Text from a log or a file name, with control characters escaped."""
    return escaped_lines(text.replace("\t", " "))


def verdict(diagnosis: Diagnosis) -> str:
    if diagnosis.verdict == "unreadable":
        return f"Not read: {diagnosis.summary}"
    return f"{_VERDICTS[diagnosis.verdict]}: {diagnosis.summary}."


def origin(run: Run) -> str:
    """The file, format, lines and workers of a run, in one line."""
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
        "speed": [name for name in (*cited, *_SPEEDS) if name in _SPEEDS and name in series][:1],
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


def comparison_table(comparison: Comparison) -> list[tuple[str, str, str, str]]:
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
