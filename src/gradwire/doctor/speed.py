"""How fast a run goes, from whatever its log offers: a rate, a duration or the time of day."""

from dataclasses import dataclass, replace

import numpy as np

from gradwire.doctor.run import Curve, Run, Series

_UNITS = {
    "samples_per_sec": "samples/s",
    "tokens_per_sec": "tokens/s",
    "steps_per_sec": "steps/s",
    "step_time": "steps/s",
    "epoch_time": "epochs/s",
}


@dataclass(frozen=True)
class SpeedCurve:
    """One measure of a run's speed. `curve` holds rates, but cites the values as printed."""

    unit: str
    curve: Curve
    #: Whether the rates come from the time of day, and so include every pause.
    by_clock: bool = False


def speeds(run: Run) -> list[SpeedCurve]:
    """Every measure of the run's speed, the most direct first."""
    found = []
    for name, unit in _UNITS.items():
        if (curve := run.curve(name)) and (curve := _positive(curve)):
            rates = curve.value if name.endswith("_sec") else 1 / curve.value
            found.append(SpeedCurve(unit, replace(curve, value=rates)))
    for name in ("time", "clock"):
        if not (curve := run.curve(name, least=2)):
            continue
        steps = np.diff(curve.value)
        counts_up = (steps > 0).mean() > 0.9 and np.ptp(curve.value) > 0.6 * len(steps) * np.median(
            steps
        )
        counts_up = counts_up and np.median(steps) * 4 * len(steps) > curve.value[0]
        # A time that is called elapsed may start again with each epoch.
        counts_up = counts_up or ("elapsed" in curve.series.label and (steps > 0).mean() > 0.7)
        if name == "clock" or (counts_up and len(curve) > 3):
            found += _from_elapsed(run, curve)
        elif curve := _positive(curve):
            stepped = np.isfinite(curve.series.step).any()
            if stepped and "elapsed" in curve.series.label:
                continue  # It runs from the epoch's start, and so does not time one step.
            found.append(
                SpeedCurve(
                    "steps/s" if stepped else "epochs/s", replace(curve, value=1 / curve.value)
                )
            )
    return found


def _positive(curve: Curve) -> Curve | None:
    kept = curve.value > 0
    return Curve(curve.series, curve.x[kept], curve.value[kept], curve.index[kept]) or None


def _from_elapsed(run: Run, elapsed: Curve) -> list[SpeedCurve]:
    seconds, progress = np.diff(elapsed.value), np.diff(elapsed.x)
    kept = (seconds > 0) & (progress > 0)
    # A clock that shows whole seconds cannot time shorter intervals.
    coarse = not (elapsed.series.value % 1).any() and np.median(seconds) < 5
    if run.unit == "reading" or coarse or kept.sum() < 2:
        return []
    index, source = elapsed.index[1:][kept], elapsed.series
    series = Series(
        name=f"{run.unit}s_per_sec",
        label=source.label,
        value=progress[kept] / seconds[kept],
        line=source.line[index],
        x=elapsed.x[1:][kept],
        epoch=source.epoch[index],
        step=source.step[index],
        worker=source.worker[index],
    )
    return [SpeedCurve(f"{run.unit}s/s", series.curve, by_clock=True)]
