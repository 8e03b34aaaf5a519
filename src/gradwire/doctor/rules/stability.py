"""Runs that get worse after they have begun: NaN, divergence, collapse and overfitting."""

from collections.abc import Iterator

import numpy as np

from gradwire.doctor.rules import levels
from gradwire.doctor.rules.context import Context
from gradwire.doctor.run import Curve, Series
from gradwire.findings import Finding, Severity, finding

# Caffe's softmax loss cannot exceed -ln(FLT_MIN), so that is how it prints an overflow.
_CAFFE_CEILING = 87.3365


def nan(context: Context) -> Iterator[Finding]:
    """A loss or a gradient that stays NaN or infinite. One that recovers is only a note."""
    run = context.run
    names = ("train_loss", "train_perplexity", "grad_norm", "val_loss", "val_perplexity")
    watched = [*(run.series[name] for name in names if name in run.series), *run.other_losses]
    found = [result for series in watched if (result := _not_finite(context, series))]
    skipped = run.curve("nan_steps", least=3)
    if skipped and skipped.value[-3:].all():
        evidence = f"Steps keep giving NaN: the count is {skipped.cite(-1)}."
        found.append(finding("nan", "error", evidence))
    yield from sorted(found, key=lambda result: result.severity == "note")[:1]


def _not_finite(context: Context, series: Series) -> Finding | None:
    bad = ~np.isfinite(series.value)
    if not bad.any():
        return None
    # One worker may print NaN while the others' lines come after it.
    workers = context.run.workers if series.shared else 1
    steps = np.maximum.reduceat(bad[::-1], np.arange(0, len(bad), workers))[::-1]
    lasting, first = levels.run_at_end(steps), int(np.argmax(bad))
    main = series.name.startswith("train") and series is context.run.series.get(series.name)
    severity: Severity = "note"
    if main and (lasting or (bad.sum() > 2 and bad[len(bad) // 2 :].mean() > 0.3)):
        severity = "error"
    elif series.name == "grad_norm":
        zero = context.loss is not None and context.loss.value[-1] == 0
        severity = "error" if lasting >= 3 or (lasting and zero) else "note"
    elif series is context.run.series.get(series.name) and lasting >= min(2, len(steps)):
        severity = "warning"
    elif not main and bad.all():
        return None  # A part of the loss that this run does not use.
    if severity != "note" and lasting:
        start = max(first, len(bad) - lasting * workers)
        first = start + int(np.argmax(bad[start:]))
    title = series.title if series is context.run.series.get(series.name) else series.label
    whose = (
        f" on worker {series.worker[first]:g}"
        if series.shared and series.worker[first] >= 0
        else ""
    )
    evidence = f"The {title} is {series.value[first]}{whose} at {series.where(first)}"
    evidence += f", after {series.cite(first - 1)}." if first else ", its first reading."
    evidence += f" {bad.sum():,} of its {len(bad):,} readings are not finite."
    if severity == "note":
        advice = "Nothing, while it stays rare: loss scaling skips such steps."
        return Finding("passing_nan", "note", evidence, advice, series.name, series.x[first])
    return finding("nan", severity, evidence, series.name, series.x[first])


def zero_loss(context: Context) -> Iterator[Finding]:
    """The loss drops straight to exactly 0, or starts there. A converging one shrinks first."""
    loss = context.loss
    if not loss or loss.series.name != "train_loss" or not context.descends:
        return
    zeros = levels.run_at_end(loss.value == 0)
    before = loss.value[: len(loss) - zeros][-3:]
    if zeros >= 3 and (before > 0.1).all() and (len(before) or context.run.from_start):
        evidence = f"The training loss is exactly 0 from {loss.where(-zeros)} on"
        evidence += f", straight after {loss.cite(-zeros - 1)}." if len(before) else "."
        yield finding("zero_loss", "error", evidence, "train_loss", loss.x[-zeros])


def diverged(context: Context) -> Iterator[Finding]:
    """The loss ends far above its best, for longer than a spike, and validation agrees."""
    loss = context.loss or context.val_loss
    if not loss or len(loss) < 3 or not context.descends:
        return
    value = loss.value
    # The last readings count by themselves, since people stop a run as soon as it blows up.
    level = levels.smooth(value)
    best = int(np.argmin(level))
    low, start = float(level[best]), abs(float(max(value[0], level[best])))
    if context.run.from_start and value[:2].max() < low and np.ptp(value[:2]) < 0.02 * abs(low):
        low, start = float(value[:2].max()), abs(float(value[0]))
    jitter = levels.noise(value[max(0, best - 20) : best + 1])
    margin = max(0.35 * abs(low), 0.1 * start, 3 * jitter)
    if not context.run.from_start:
        # A late loss is small and mostly noise, and nothing says what a large one would be.
        brief = 0 < context.run.steps < 50 and (np.diff(value) < 0).any()
        margin = max(margin, 0.3, 3 * abs(low) * brief)
    end = max(levels.tail(value), float(value[-3:].min()))
    if len(value) < 12:
        end = float(value[-2:].min())
    high = levels.run_at_end(value > low + margin / 2)
    rose = end > low + margin and high >= 2 and (loss is context.loss or end > 1.2 * start)
    if rose and end < 0.5 * start:
        # A restart of the schedule, or new data, sets a run back a little and it recovers.
        since = value[-high:]
        rose = end > low + 2 * margin and levels.tail(since) > 0.8 * levels.smooth(since).max()
    uniform = context.uniform_loss
    ceiling = abs(value[-1] - _CAFFE_CEILING) < 1e-3 and abs(value[-2] - _CAFFE_CEILING) < 1e-3
    worse_than_guessing = bool(uniform and 0.9 * uniform < value[0] < 1.2 * uniform < 0.8 * end)
    exploded = value[-1] > 100 * max(start, float(np.median(value[:-1]))) > 0
    if (
        exploded
        or ceiling
        or worse_than_guessing
        or (end > 10 * value[0] > 0 and end > low + margin)
    ):
        rose, high = True, max(high, 1)
    # A handful of batches can differ by this much with no trend at all.
    if len(value) < 5 and end < 3 * abs(low) and not ceiling:
        rose = False
    if rose and not _validation_holds(context, loss, float(loss.x[-high])):
        lowest = (
            int(np.argmin(value[: max(1, len(value) - high)])) if not worse_than_guessing else 0
        )
        peak = lowest + int(np.argmax(value[lowest:]))
        evidence = f"The {loss.series.title} rises from {loss.cite(lowest)} to {loss.cite(peak)}"
        evidence += "." if peak == len(value) - 1 else f", and ends at {loss.cite(-1)}."
        x = loss.x[min(lowest + 1, len(value) - 1) if worse_than_guessing else -high]
        yield finding("diverged", "error", evidence, loss.series.name, x)
        return
    yield from _spike(loss, level, start)


def _validation_holds(context: Context, loss: Curve, since: float) -> bool:
    """Whether validation stays good, as when harder samples or added terms raise the loss."""
    for curve in (
        context.run.curve("val_accuracy", "val_map", "val_score", least=2),
        context.val_loss,
    ):
        if curve and curve is not loss and len(curve) > 1 and curve.x[-1] > since:
            value = -curve.value if curve is context.val_loss else curve.value
            gained = value.max() - value[0]
            if gained > 0.05 * abs(value[0]) and value[-1] > value.max() - 0.1 * gained:
                return True
    return False


def _spike(loss: Curve, level: np.ndarray, start: float) -> Iterator[Finding]:
    """A single jump of the loss, far beyond its noise."""
    value = loss.value
    before = np.maximum(np.minimum.accumulate(level), np.minimum.accumulate(value))
    jump = value - before
    peak = int(np.argmax(jump))
    if jump[peak] > max(before[peak], 0.3 * start, 10 * levels.noise(value)):
        evidence = f"The {loss.series.title} jumps to {loss.cite(peak)}"
        if peak == len(value) - 1:
            evidence += ". The log ends there, so it does not show whether the run recovers."
            yield finding("cannot_judge", "note", evidence, loss.series.name, loss.x[peak])
        else:
            evidence += f" and comes back to {loss.cite(-1)}."
            yield finding("spike", "note", evidence, loss.series.name, loss.x[peak])


def collapse(context: Context) -> Iterator[Finding]:
    """The run learned, and then fell back to about chance, for good or repeatedly."""
    names = ("val_accuracy", "val_map", "train_accuracy")
    curves = filter(None, (context.run.curve(name, least=3) for name in names))
    found = (_lost_accuracy(context, curve) for curve in curves)
    if result := next(filter(None, found), None) or _lost_loss(context):
        yield result


def _lost_accuracy(context: Context, curve: Curve) -> Finding | None:
    training = curve.series.name == "train_accuracy"
    value = levels.smooth(curve.value) if training else curve.value
    floor = 1 / context.classes.count if context.classes else 0.0
    # With an unknown number of classes, a score that freezes near a half is guessing between two.
    frozen = np.ptp(curve.value[-2:]) < 0.01 and abs(value[-1] - 0.5) < 0.04
    floor = 0.5 if frozen and not context.classes and value.min() > 0.45 else floor
    peak = np.maximum.accumulate(value)
    gained = peak - floor
    clear = gained > max(0.05, 0.2 * floor, 4 * levels.noise(curve.value) * training)
    kept = (value - floor) / np.maximum(gained, 1e-9)
    lost, gone = clear & (kept < 0.45), clear & (kept < 0.2)
    falls = np.flatnonzero(gone & ~np.roll(gone, 1))
    lasting = levels.run_at_end(lost)
    title, name = curve.series.title, curve.series.name
    if len(falls) >= 3 and falls[-1] >= 0.66 * len(value) and not training:
        evidence = (
            f"The {title} falls back to about chance {len(falls)} times: first from "
            f"{curve.cite(falls[0] - 1)} to {curve.cite(falls[0])}, and last from "
            f"{curve.cite(falls[-1] - 1)} to {curve.cite(falls[-1])}."
        )
        return finding("collapse", "error", evidence, name, curve.x[falls[0]])
    # One bad validation of a run that is as noisy earlier on may be one more dip.
    if lasting >= 2 or (lasting and (training or (gone[-1] and not lost[:-1].any()))):
        top = int(np.argmax(curve.value[: len(value) - lasting]))
        evidence = f"The {title} reaches {curve.cite(top)} and falls to {curve.cite(-1)}."
        return finding("collapse", "error", evidence, name, curve.x[-lasting])
    return None


def _lost_loss(context: Context) -> Finding | None:
    loss, uniform = context.loss, context.uniform_loss
    if not loss or not uniform or not context.descends:
        return None
    level = levels.smooth(loss.value, min(5, levels.window(len(loss))))
    back = levels.run_at_end(abs(level / uniform - 1) < 0.02)
    best = int(np.argmin(level))
    if (
        back < 3
        or level[best] > 0.8 * uniform
        or uniform - level[best] < 5 * levels.noise(loss.value)
    ):
        return None
    evidence = (
        f"The {loss.series.title} falls to {loss.cite(best)}, and then returns to "
        f"{loss.cite(-1)}, the loss of equal odds for all classes."
    )
    return finding("collapse", "error", evidence, loss.series.name, loss.x[-back])


def regressed(context: Context) -> Iterator[Finding]:
    """Validation falls and stays down while training does not improve, unlike in overfitting."""
    curve, train = context.run.curve("val_accuracy", "val_map", least=8), context.loss
    if not curve or not train or not context.descends:
        return
    level = levels.smooth(curve.value, 3)
    best = int(np.argmax(level))
    late = curve.value[best + 1 :][-max(5, (len(curve) - best) // 2) :]
    fall = float(level[best] - np.median(late)) if len(late) >= 5 else 0.0
    if fall < max(0.04, 3 * levels.noise(curve.value)) or late.max() > level[best] - fall / 2:
        return
    since = train.value[train.x >= curve.x[best]]
    if len(since) > 1 and levels.tail(since) > 0.98 * levels.head(since):
        evidence = (
            f"The {curve.series.title} is best with {curve.cite(int(curve.value.argmax()))} and "
            f"stays lower to the end, at {curve.cite(-1)}. The {train.series.title} does not "
            f"improve meanwhile, and ends at {train.cite(-1)}."
        )
        yield finding("regressed", "warning", evidence, curve.series.name, curve.x[best])


def overfitting(context: Context) -> Iterator[Finding]:
    """Validation gets worse for good while training gets better. A gap alone proves nothing."""
    train = context.loss or context.run.curve("train_accuracy", least=3)
    val = context.val_loss
    accuracy = context.run.curve("val_accuracy", "val_score", "val_map", least=3)
    if not train or len(train) < 3 or not context.descends:
        return
    curve = val if val and len(val) >= 3 else accuracy
    if not curve:
        return
    value = curve.value if curve is val else -curve.value
    level = levels.smooth(value, min(5, levels.window(len(value))))
    best = int(np.argmin(level))
    later = len(value) - 1 - best
    end = float(np.median(value[-max(1, min(later // 2, 9)) :]))
    rise = end - float(level[best])
    # For a perplexity, the logarithm's rise is small but its noise is smaller.
    least = max(0.1 * abs(level[best]), 0.02) if curve is val else 0.03
    least = min(least, 0.15)
    if (
        later < 2
        or rise < max(least, 2 * levels.noise(value))
        or value[-2] < level[best] + rise / 4
    ):
        return
    since = train.value[train.x >= curve.x[best]] * (1 if train is context.loss else -1)
    if len(since) < 2 or levels.tail(since) > levels.head(since) - 0.02 * abs(levels.head(since)):
        return
    best = int(np.argmin(value))
    evidence = (
        f"The {curve.series.title} is best with {curve.cite(best)} and ends at {curve.cite(-1)}, "
        f"while the {train.series.title} improves to {train.cite(-1)}."
    )
    severity: Severity = "warning"
    if curve is val and accuracy:
        then = float(np.interp(curve.x[best], accuracy.x, accuracy.value))
        gain = levels.tail(accuracy.value) - then
        # A model that grows confident has a higher loss for each mistake, even as it makes fewer.
        if gain > -0.005 and rise < (0.5 if gain > 0.02 else 0.3) * abs(float(level.min())):
            severity = "note"
            evidence += f" The {accuracy.series.title} holds, at {accuracy.cite(-1)}."
    name, x = curve.series.name, curve.x[best]
    if severity == "warning":
        yield finding("overfitting", severity, evidence, name, x)
    else:
        advice = "Nothing, if accuracy is what counts."
        yield Finding("overconfidence", "note", evidence, advice, name, x)
