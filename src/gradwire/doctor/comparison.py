"""Compares two runs: speed, memory, energy, quality at equal steps, and scaling efficiency."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from gradwire.doctor import diagnosis
from gradwire.doctor.diagnosis import Diagnosis, json_number
from gradwire.doctor.rules import levels
from gradwire.doctor.run import Curve, Floats, Run
from gradwire.doctor.speed import SpeedCurve, speeds
from gradwire.errors import UsageError, escaped
from gradwire.findings import Finding, finding

_QUALITY = (
    *("val_accuracy", "val_map", "val_score", "val_loss", "val_perplexity"),
    *("train_accuracy", "train_loss", "train_perplexity"),
)
# More workers are reported as no help if they give less than this share of the ideal gain.
_LITTLE = 0.35
_RESAMPLES = 2000


@dataclass(frozen=True)
class Measure:
    """A speed, a peak of memory or an energy in both runs."""

    a: float
    b: float
    unit: str
    #: The 95% interval of the ratio, where there are readings enough.
    interval: tuple[float, float] | None = None

    @property
    def ratio(self) -> float:
        return self.b / self.a


@dataclass(frozen=True)
class Quality:
    """A loss or a score in both runs, at the same step or epoch."""

    name: str
    #: The last step or epoch that both runs reach.
    at: float
    unit: str
    a: float
    b: float
    #: The standard error of the difference, where there are readings enough.
    noise: float | None


@dataclass(frozen=True)
class Comparison:
    """All that `gradwire compare` reports. Ratios are B over A."""

    a: Diagnosis
    b: Diagnosis
    measures: dict[str, Measure | None]
    quality: tuple[Quality, ...]
    #: The gain in speed over the gain in workers, where their numbers differ.
    efficiency: float | None
    findings: tuple[Finding, ...]
    #: What had to be assumed, or could not be compared.
    remarks: tuple[str, ...]


def compare(
    paths: Sequence[str], workers: Sequence[int] = (), classes: int | None = None
) -> Comparison:
    """Compare two logs, or the two runs of one. `workers` overrides what the logs show."""
    found = [diagnosis.examine([path], classes) for path in paths]
    if unread := [one for runs in found for one in runs if one.verdict == "unreadable"]:
        raise UsageError(unread[0].summary)
    if failed := [runs[-1] for runs in found if not any(one.run.series for one in runs)]:
        name = escaped(failed[0].run.source)
        raise UsageError(f"{name} holds errors, but no reading to compare. Run: gradwire doctor")
    if len(found) == 1 and len(found[0]) != 2:
        count = "one run" if len(found[0]) == 1 else f"{len(found[0])} runs"
        raise UsageError(f"{paths[0]} holds {count}. Give two logs, or one that holds two runs.")
    remarks = [
        f"{path} holds {len(runs)} runs; the last is compared."
        for path, runs in zip(paths, found, strict=True)
        if len(found) == 2 and len(runs) > 1
    ]
    pair = found[0] if len(found) == 1 else [runs[-1] for runs in found]
    if workers:
        pair = [
            replace(d, run=replace(d.run, workers=n)) for d, n in zip(pair, workers, strict=True)
        ]
    a, b = (one.run for one in pair)
    with np.errstate(all="ignore"):
        speed = _speed(a, b, remarks)
        measures = {"speed": speed, "memory": _memory(a, b), "energy": _energy(a, b)}
        quality = tuple(filter(None, (_quality(a, b, name) for name in _QUALITY)))
    if not quality:
        remarks.append("The runs have no loss or accuracy at a step that both reach.")
    more = b.workers / a.workers
    efficiency = None
    if speed and more != 1:
        efficiency = speed.ratio / more if more > 1 else more / speed.ratio
    findings = tuple(_no_speedup(a, b, speed))
    return Comparison(pair[0], pair[1], measures, quality, efficiency, findings, tuple(remarks))


def _speed(a: Run, b: Run, remarks: list[str]) -> Measure | None:
    pairs = [(p, q) for p in speeds(a) for q in speeds(b) if p.unit == q.unit]
    if a.workers != b.workers:
        # An epoch is the same work on any number of workers, and a step is not.
        pairs.sort(key=lambda pair: pair[0].unit == "steps/s")
    often = [pair for pair in pairs if min(len(pair[0].curve), len(pair[1].curve)) > 1]
    if not pairs:
        return None
    p, q = (often or pairs)[0]
    first, second = (
        _job_rates(run, speed, a.workers != b.workers) for run, speed in ((a, p), (b, q))
    )
    if a.workers != b.workers and p.unit == "steps/s":
        remarks.append("The logs count steps, so each worker is taken to keep its batch size.")
    elif p.unit != "epochs/s" and p.unit != "steps/s":
        if p.curve.series.shared or q.curve.series.shared:
            remarks.append("Where each worker prints a speed, the job's is their sum.")
        elif a.workers != b.workers and a.format not in ("gradwire", "torchtitan"):
            remarks.append("The printed speed is taken to be the whole job's.")
    interval = None
    if min(len(first), len(second)) > 2:
        draw = np.random.default_rng(0).choice
        medians = [
            np.median(draw(r, (_RESAMPLES, min(len(r), 300))), axis=1) for r in (first, second)
        ]
        low, high = np.quantile(medians[1] / medians[0], [0.025, 0.975]).tolist()
        interval = low, high
    return Measure(float(np.median(first)), float(np.median(second)), p.unit, interval)


def _job_rates(run: Run, speed: SpeedCurve, scaled: bool) -> Floats:
    """The whole job's speed at each reading. `scaled` counts the steps of every worker."""
    rates = speed.curve.value
    # The first reading includes setting up, and counts only if it is within the others' range.
    if run.from_start and len(rates) > 1 and rates[0] < 0.8 * rates[1:].min():
        rates = rates[1:]
    if speed.unit == "epochs/s":
        return rates
    if speed.unit == "steps/s":
        return rates * (run.workers if scaled else 1)
    each = speed.curve.series.shared or run.format == "torchtitan"
    return rates * (run.workers if each else 1)


def _memory(a: Run, b: Run) -> Measure | None:
    peaks = [float(np.nanmax(c.series.value)) for run in (a, b) if (c := run.curve("memory"))]
    return Measure(peaks[0], peaks[1], "bytes") if len(peaks) == 2 and min(peaks) > 0 else None


def _energy(a: Run, b: Run) -> Measure | None:
    """Each run's energy up to the last step that both reach."""
    curves = [curve for run in (a, b) if (curve := run.curve("energy"))]
    if len(curves) < 2 or a.unit != b.unit:
        return None
    end, totals = min(curve.x[-1] for curve in curves), []
    for run, curve in zip((a, b), curves, strict=True):
        x, joules = curve.series.x, np.nan_to_num(curve.series.value)
        running = run.format != "gradwire" and (np.diff(curve.value) >= 0).all()
        if running:
            x, joules = curve.x, curve.value * (run.workers if curve.series.shared else 1)
        totals.append(float(np.interp(end, x, joules if running else np.cumsum(joules))))
    return Measure(totals[0], totals[1], "J") if min(totals) > 0 else None


def _quality(a: Run, b: Run, name: str) -> Quality | None:
    curves = [curve for run in (a, b) if (curve := run.curve(name))]
    if len(curves) < 2:
        return None
    unit = a.unit
    if a.unit != b.unit:
        curves = [replace(c, x=c.series.epoch[c.index]) for c in curves]
        unit = "epoch"
    end = min(curve.x[-1] for curve in curves)
    if not end >= max(curve.x[0] for curve in curves):
        return None
    (first, noise_a), (second, noise_b) = (_level_at(curve, end) for curve in curves)
    printed = min(curves, key=lambda curve: curve.x[-1])
    epoch = printed.series.epoch[printed.index[-1]]
    at = epoch if unit == "epoch" and np.isfinite(epoch) else end
    return Quality(name, float(at), unit, first, second, float(np.hypot(noise_a, noise_b)) or None)


def _level_at(curve: Curve, x: float) -> tuple[float, float]:
    """The value at `x` and its standard error. A noisy training curve's last few are averaged."""
    value = np.append(curve.value[curve.x < x], np.interp(x, curve.x, curve.value))
    width = min(15, levels.window(len(value))) if curve.series.name.startswith("train") else 1
    recent = value[-max(8, 4 * width) :]
    return float(value[-width:].mean()), levels.noise(recent) / width**0.5


def _no_speedup(a: Run, b: Run, speed: Measure | None) -> list[Finding]:
    if not speed or a.workers == b.workers:
        return []
    few, many = sorted((a.workers, b.workers))
    gain = speed.ratio if b.workers > a.workers else 1 / speed.ratio
    if gain - 1 >= _LITTLE * (many / few - 1):
        return []
    evidence = (
        f"{many:,} workers are {gain:.2f} times as fast as {few:,}, where {many / few:.3g} times "
        f"is possible: a scaling efficiency of {gain * few / many:.0%}."
    )
    return [finding("no_speedup", "warning", evidence)]


def as_json(comparison: Comparison) -> dict[str, Any]:
    measures = comparison.measures
    return {
        "ratios": {name: m and json_number(m.ratio) for name, m in measures.items()},
        "measures": {name: m and asdict(m) for name, m in measures.items()},
        "quality": [asdict(quality) for quality in comparison.quality],
        "workers": [comparison.a.run.workers, comparison.b.run.workers],
        "scaling_efficiency": comparison.efficiency,
        "findings": list(map(diagnosis.finding_as_json, comparison.findings)),
        "remarks": list(comparison.remarks),
        "runs": [diagnosis.as_json(comparison.a), diagnosis.as_json(comparison.b)],
    }
