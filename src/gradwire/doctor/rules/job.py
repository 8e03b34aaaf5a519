"""Faults of the job rather than the model: lost speed, slow input, and workers that differ."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from gradwire.doctor.reading.names import RATES
from gradwire.doctor.rules import levels
from gradwire.doctor.rules.context import Context
from gradwire.doctor.run import Curve, Floats, Ints, Series
from gradwire.doctor.speed import speeds
from gradwire.findings import INPUT_SHARE, LEAST_SECONDS, Finding, Severity, finding

# The speed of a shared machine varies by about a fifth, which is not the run's fault.
_SLOWER = 0.7
# A step of this many seconds averages such noise out, so a far smaller drop is real.
_LONG_STEP, _SLOWER_IF_STEADY = 10.0, 0.96
# An epoch's mean includes starting the loaders, which can take this long.
_LOADER_START_SECONDS = 300
_TIMES = ("step_time", "time", "epoch_time")


def slowdown(context: Context) -> Iterator[Finding]:
    """The run ends clearly slower than it went before, at the same work a step."""
    run = context.run
    speed = next((speed for speed in speeds(run) if len(speed.curve) >= 4), None)
    if not speed:
        return
    curve, steps = speed.curve, speed.curve.series.step[speed.curve.index]
    # An epoch's first reading includes starting its loaders.
    later = ~(np.diff(steps, prepend=0) < 0)
    curve = Curve(curve.series, curve.x[later], curve.value[later], curve.index[later])
    changes = list(run.marks.get("new_workload", ()))
    if (batch := run.series.get("batch_size")) and speed.unit == "steps/s":
        changes += batch.line[1:][np.diff(batch.value) != 0].tolist()
    lines = curve.series.line[curve.index]
    # The first reading of a run, or of new work, includes its setting up.
    since = max((line for line in changes if line < lines[-1]), default=0)
    first = int(np.searchsorted(lines, since)) + (run.from_start or since > lines[0])
    rate = curve.value[first:]
    step = run.curve("step_time")
    steady = step is not None and np.median(step.value) >= _LONG_STEP and not speed.by_clock
    side = 2 if steady else max(3, len(rate) // 10)
    if len(rate) < 2 * side or _rounded(curve):
        return
    cut = _change_point(np.log(rate), side)
    before, after = rate[:cut], rate[cut:]
    ratio = float(np.median(after[-max(side, len(after) // 2) :]) / np.median(before))
    if steady and ratio < _SLOWER_IF_STEADY and len(rate) < 50:
        clear = after.max() < before.min()
    else:
        limit = 0.9 if steady else 0.6 if speed.by_clock or curve.series.from_bar else _SLOWER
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


def input_bound(context: Context) -> Iterator[Finding]:
    """A worker waits for its data for much of each step, and so all the others wait for it."""
    series = context.run.series
    data, step = series.get("data_time"), series.get("step_time") or series.get("time")
    if not data or not step or "elapsed" in step.label:
        return
    ranks = np.unique(data.worker[np.isfinite(data.worker)])[:1024].tolist() or [None]
    shares = {rank: found for rank in ranks if (found := _data_wait(series, data, step, rank))}
    if not shares:
        return
    rank = max(shares, key=lambda rank: shares[rank][0])
    share, where = shares[rank]
    if share > 0.75 * INPUT_SHARE:
        whose = f" on worker {rank:g}" if len(ranks) > 1 else ""
        evidence = f"Waiting for data takes {share:.0%} of a step{whose} ({where})."
        severity: Severity = "warning" if share > INPUT_SHARE else "note"
        yield finding("input_bound", severity, evidence, "data_time")


def _data_wait(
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


def _printed_by_several(context: Context, *names: str) -> Iterator[Series]:
    found = (context.run.series.get(name) for name in names)
    return (series for series in found if series and series.shared and len(series.curve))


def _extremes(series: Series) -> tuple[Ints, Floats, Floats]:
    """For each step that several workers report: one of its indices, the least and the most."""
    order, starts = series.groups
    several = np.diff(starts, append=len(order)) > 1
    value = series.value[order]
    low, high = np.minimum.reduceat(value, starts), np.maximum.reduceat(value, starts)
    return order[starts][several], low[several], high[several]


def duplicate_data(context: Context) -> Iterator[Finding]:
    """Workers print the same changing values step after step, which different batches never do."""
    for series in _printed_by_several(context, "train_loss", "train_perplexity", "train_accuracy"):
        index, low, high = _extremes(series)
        edges = np.flatnonzero(np.diff(low == high, prepend=False, append=False)).reshape(-1, 2)
        if not len(edges):
            continue
        first, last = edges[np.argmax(edges[:, 1] - edges[:, 0])]
        # An accuracy has few possible values, so it also matches by luck: about as often as it
        # does in the other steps, or from one step to the next.
        elsewhere = np.delete(low == high, slice(first, last))
        luck = max(
            0.03,
            elsewhere.sum() / (len(elsewhere) + 5),
            float((low[1:] == high[:-1]).sum() / len(low)),
        )
        changing = len(np.unique(low[first:last]))
        if changing < 3 or ((low != high).any() and min(luck, 0.7) ** changing * len(low) > 1e-3):
            continue
        evidence = (
            f"All workers print the same {series.title} for {last - first:,} steps in a row, from "
            f"{series.cite(index[first])} to {series.cite(index[last - 1])}."
        )
        always = (low == high).mean() > 0.9
        if always and (
            context.run.averaged or any(w in series.label for w in ("global", "reduced"))
        ):
            return
        if always:
            evidence += " If your script averages it over the workers, this is no fault."
        yield finding("duplicate_data", "warning", evidence, series.name, series.x[index[first]])
        return


def workers_disagree(context: Context) -> Iterator[Finding]:
    """Workers' scores stay far apart. One model would score about the same on all of them."""
    for series in _printed_by_several(
        context, "val_accuracy", "val_loss", "train_loss", "train_accuracy"
    ):
        index, low, high = _extremes(series)
        training = series.name.startswith("train")
        apart = high - low > (0.05 + 0.1 * training if "accuracy" in series.name else 0.2 * high)
        lasting = levels.run_at_end(apart)
        if training:
            # Batches differ, so the gap must be wide, lasting, and large beside each end's noise.
            lasting = max(4, len(index) // 3)
            gap = float(np.median((high - low)[-lasting:])) if len(index) else 0.0
            jitter = max(levels.noise(low[-2 * lasting :]), levels.noise(high[-2 * lasting :]))
            if len(index) < 6 or not apart[-lasting:].all() or gap < 8 * jitter:
                continue
            if "loss" in series.name and gap < 0.1 * abs(high[0]):
                continue
        if lasting < 2:
            continue
        evidence = (
            f"The workers' {series.title} differs in each of the last {lasting:,} readings, and "
            f"ends between {series.show(low[-1])} and {series.show(high[-1])} "
            f"({series.where(index[-1])})."
        )
        found = finding(
            "workers_disagree", "error", evidence, series.name, series.x[index[-lasting]]
        )
        uneven = "\n3. Each worker scores its own part of a set that is sorted. Shuffle it first."
        yield replace(found, advice=found.advice + uneven)
        return


def straggler(context: Context) -> Iterator[Finding]:
    """One worker is much slower than the rest, nearly every time."""
    for series in _printed_by_several(context, *RATES, *_TIMES):
        if not (series.value > 0).all():
            continue
        speed = series.value if series.name in RATES else 1 / series.value
        index, low, high = _extremes(replace(series, value=speed))
        behind = low < 0.75 * high
        recent = behind[-max(3, len(behind) // 3) :]
        if len(behind) < 3 or recent.mean() < 0.8:
            continue
        late = series.x >= series.x[index[-len(recent)]]
        ranks = np.unique(series.worker[late & np.isfinite(series.worker)])[:1024]
        if len(ranks) > 1:
            rates = np.array([np.median(speed[late & (series.worker == rank)]) for rank in ranks])
            slowest, usual = rates.min(), float(np.median(np.delete(rates, rates.argmin())))
            who = f"Worker {ranks[rates.argmin()]:g}"
        else:
            slowest, usual = float(np.median(low[-len(recent) :])), float(np.median(speed[late]))
            usual = usual if context.run.workers > 2 else float(np.median(high[-len(recent) :]))
            who = "One worker"
        if slowest < 0.75 * usual:
            first = index[len(behind) - max(len(recent), levels.run_at_end(behind))]
            shown = (slowest, usual) if series.name in RATES else (1 / slowest, 1 / usual)
            evidence = (
                f"{who} runs at {slowest / usual:.0%} of the others' speed from "
                f"{series.where(first)} on: its {series.title} is {series.show(shown[0])} "
                f"against {series.show(shown[1])}."
            )
            yield finding("straggler", "warning", evidence, series.name, series.x[first])
            return
