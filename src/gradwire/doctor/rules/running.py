"""Faults of the job and not of the model: it slows down, or waits for input."""

from collections.abc import Iterator, Mapping

import numpy as np

from gradwire.doctor.pace import paces
from gradwire.doctor.rules.case import Case
from gradwire.doctor.run import Curve, Ints, Series
from gradwire.findings import INPUT_SHARE, LEAST_SECONDS, Finding, Severity, finding

# Shared machines wander by a fifth or so, which is no fault of the run.
_SLOWER = 0.7
# A step of this many seconds averages such noise out, so a far smaller drop is real.
_LONG_STEP, _SLOWER_IF_STEADY = 10.0, 0.96
# An epoch's mean includes starting the loaders, which can take this long.
_LOADER_START_SECONDS = 300


def slowdown(case: Case) -> Iterator[Finding]:
    """The run ends clearly slower than it went before, at the same work a step."""
    run = case.run
    pace = next((pace for pace in paces(run) if len(pace.curve) >= 4), None)
    if not pace:
        return
    curve, steps = pace.curve, pace.curve.series.step[pace.curve.index]
    # An epoch's first reading includes starting its loaders.
    later = ~(np.diff(steps, prepend=0) < 0)
    curve = Curve(curve.series, curve.x[later], curve.value[later], curve.index[later])
    changes = list(run.marks.get("new_workload", ()))
    if (batch := run.series.get("batch_size")) and pace.unit == "steps/s":
        changes += batch.line[1:][np.diff(batch.value) != 0].tolist()
    lines = curve.series.line[curve.index]
    # The first reading of a run, or of new work, includes its setting up.
    since = max((line for line in changes if line < lines[-1]), default=0)
    first = int(np.searchsorted(lines, since)) + (run.from_start or since > lines[0])
    rate = curve.value[first:]
    step = run.curve("step_time")
    steady = step is not None and np.median(step.value) >= _LONG_STEP and not pace.by_clock
    side = 2 if steady else max(3, len(rate) // 10)
    if len(rate) < 2 * side or _rounded(curve):
        return
    cut = _change_point(np.log(rate), side)
    before, after = rate[:cut], rate[cut:]
    ratio = float(np.median(after[-max(side, len(after) // 2) :]) / np.median(before))
    if steady and ratio < _SLOWER_IF_STEADY and len(rate) < 50:
        clear = after.max() < before.min()
    else:
        limit = 0.9 if steady else 0.6 if pace.by_clock or curve.series.from_bar else _SLOWER
        clear = ratio < limit and np.quantile(after[-side:], 0.75) < np.quantile(before, 0.25)
        clear = clear and np.median(after[-3:]) < limit**0.5 * np.median(before)
    if clear:
        typical = int(np.argmin(abs(before - np.median(before))))
        late = cut + int(np.argmin(abs(after - ratio * np.median(before))))
        evidence = (
            f"The speed falls by {1 - ratio:.0%} from about {curve.where(first + cut)} on: the "
            f"{curve.series.title} was typically {curve.cite(first + typical)}, and is now "
            f"{curve.cite(first + late)}."
        )
        yield finding("slowdown", "warning", evidence, curve.series.name, curve.x[first + cut])


def _rounded(curve: Curve) -> bool:
    """Whether these are times such as 1 s and 2 s, whose ratio is mostly rounding."""
    printed = curve.series.value
    if curve.series.name.endswith("_sec"):
        return False
    return any(
        np.allclose(printed * scale, np.round(printed * scale)) and np.median(printed) * scale < 5
        for scale in (1, 1000)
    )


def _change_point(value: np.ndarray, side: int) -> int:
    """Where one step down explains the most, with at least `side` points on each side."""
    value = np.clip(value, *np.quantile(value, [0.02, 0.98]))
    cuts = np.arange(side, len(value) - side + 1)
    excess = np.cumsum(value - value.mean())[cuts - 1]
    return int(cuts[np.argmax(excess / np.sqrt(cuts * (len(value) - cuts)))])


def input_bound(case: Case) -> Iterator[Finding]:
    """A worker waits for its data for much of each step, and so all the others wait for it."""
    series = case.run.series
    data, step = series.get("data_time"), series.get("step_time") or series.get("time")
    if not data or not step or "elapsed" in step.label:
        return
    ranks = np.unique(data.worker[np.isfinite(data.worker)])[:1024].tolist() or [None]
    shares = {rank: found for rank in ranks if (found := _waiting(series, data, step, rank))}
    if not shares:
        return
    rank = max(shares, key=lambda rank: shares[rank][0])
    share, where = shares[rank]
    if share > 0.75 * INPUT_SHARE:
        whose = f" on worker {rank:g}" if len(ranks) > 1 else ""
        evidence = f"Waiting for data takes {share:.0%} of a step{whose} ({where})."
        severity: Severity = "warning" if share > INPUT_SHARE else "note"
        yield finding("input_bound", severity, evidence, "data_time")


def _waiting(
    series: Mapping[str, Series], data: Series, step: Series, rank: float | None
) -> tuple[float, str] | None:
    """The share of a step that one worker waits for data, and where the log shows it."""

    def own(one: Series) -> Ints:
        return np.flatnonzero(np.isfinite(one.value) & (rank is None or one.worker == rank))

    found = []
    # The first batch of an epoch waits for the loaders to start.
    later, steps = own(data), own(step)
    later = later[~(data.step[later] <= 1)]
    if len(later) >= 5 and len(steps):
        typical = np.median(data.value[later]), np.median(step.value[steps])
        found.append((*typical, data.where(int(later[-1]))))
    # Loaders deliver in bursts, which single steps miss and a running mean shows.
    mean, whole = series.get("mean_data_time"), series.get("mean_time")
    if mean and whole and len(mine := own(mean)) and len(wholes := own(whole)):
        last = int(mine[np.argsort(np.nan_to_num(mean.step[mine]), kind="stable")[-1]])
        same = wholes[whole.line[wholes] == mean.line[last]]
        if len(same) and mean.value[last] * mean.step[last] > _LOADER_START_SECONDS:
            found.append((mean.value[last], whole.value[same[0]], mean.where(last)))
    shares = [(wait / time, where) for wait, time, where in found if LEAST_SECONDS < wait <= time]
    return max(shares, default=None)
