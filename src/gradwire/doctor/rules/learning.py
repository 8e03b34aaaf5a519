"""Runs that do not begin to learn: stuck at chance, flat, late, or scoring nothing."""

from collections.abc import Iterator

import numpy as np

from gradwire.doctor.rules import levels
from gradwire.doctor.rules.context import Context, near_chance
from gradwire.doctor.run import Curve
from gradwire.findings import Finding, finding, listed


def stuck_at_chance(context: Context) -> Iterator[Finding]:
    """The run ends where guessing would, and was never clearly better."""
    if not (classes := context.classes) or not (uniform := context.uniform_loss):
        return
    run, loss = context.run, (context.loss or context.val_loss) if context.descends else None
    accuracies = list(filter(None, map(run.curve, ("val_accuracy", "train_accuracy"))))
    guessing = [curve for curve in accuracies if _guesses(curve, classes.count)]
    at_uniform = loss is not None and _rests_at(loss, uniform, bool(guessing))
    if at_uniform and not any(c.value[-1] > c.value[0] + 0.03 for c in accuracies):
        # With equal odds, a slight bias decides every guess, so accuracy may be far from 1/k.
        guessing = [
            c
            for c in accuracies
            if levels.tail(c.value) < min(4, 1 + 0.1 * classes.count) / classes.count
        ]
    loss_fell = loss is not None and levels.smooth(loss.value).min() < 0.9 * uniform
    # A loss that came down from far above and stopped there shows the fault early.
    sank = at_uniform and loss is not None and loss.value[0] > 1.25 * uniform and len(loss) > 5
    if not (
        context.long_enough() or (sank and run.steps >= 300) or (at_uniform and _exact(context))
    ):
        return
    about = f"{classes.count:,} classes, {classes.reason}"
    if len(guessing) < len(accuracies) or loss_fell or not (guessing or at_uniform):
        yield from _only_validation(context, guessing, about)
        return
    if not at_uniform and classes.inferred and not _surely_chance(context, guessing, classes.count):
        return
    said = [
        f"The {c.series.title} goes from {c.cite(0)} to {c.cite(-1)}, and guessing scores "
        f"{c.series.show(1 / classes.count)}."
        for c in sorted(guessing, key=lambda curve: len(curve) < 2)[:1]
    ]
    if at_uniform and loss:
        said.append(
            f"The {loss.series.title} goes from {loss.cite(0)} to {loss.cite(-1)}, and equal odds "
            f"for all classes give a loss of {uniform:.3f}."
        )
    shown = loss if at_uniform and loss else guessing[0]
    evidence = f"{' '.join(said)} That is for {about}."
    yield finding("stuck_at_chance", "error", evidence, shown.series.name, shown.x[-1])


def _guesses(accuracy: Curve, classes: int) -> bool:
    """Whether an accuracy ends at chance, and was never clearly above it."""
    value = accuracy.value
    margin = 2 * levels.noise(value)
    late = float(value[len(value) // 2 :].mean())
    ends_there = near_chance(late, classes) or abs(late - 1 / classes) < margin / len(value) ** 0.5
    best = float(levels.smooth(value, max(3, levels.window(len(value)))).max())
    excess = max(0.5 / classes if classes > 4 else 0.0, 0.004, margin)
    return ends_there and best <= 1 / classes + excess + (0.06 if classes <= 4 else 0.0)


def _rests_at(loss: Curve, uniform: float, accuracy_agrees: bool) -> bool:
    """Whether the loss spends the later half of the run at `uniform`, and is not passing by."""
    late = loss.value[loss.x >= (loss.x[0] + loss.x[-1]) / 2]
    late = late if len(late) > 1 else loss.value[-2:]
    if len(loss) < 3 or abs(float(np.median(late)) / uniform - 1) > 0.015:
        return False
    fall, error = levels.change(late)
    return bool(-fall < max((0.01 if accuracy_agrees else 0.004) * uniform, 2 * error))


def _exact(context: Context) -> bool:
    """Whether the loss is the same for all batches, as only for a model that ignores its input."""
    loss, classes = context.loss, context.classes
    if not loss or len(loss) < 8 or not classes or classes.count >= 100 or context.warming_up:
        return False
    return bool(np.ptp(loss.value[len(loss) // 3 :]) < 0.001 * loss.value[-1])


def _surely_chance(context: Context, guessing: list[Curve], classes: int) -> bool:
    """Whether an accuracy near 1/k is guessing, and not just the plateau of a hard task."""
    longest, loss = max(guessing, key=len), context.loss
    change, error = levels.change(longest.value)
    rises = change > max(0.1 / classes, 2 * error) or change > max(0.01, 2 * error)
    falls = (
        loss is not None
        and len(loss) > 1
        and levels.tail(loss.value) < 0.9 * levels.head(loss.value[1:])
    )
    exact = any(curve.value[-1] * classes == 1 for curve in guessing)
    if classes >= 10 and exact:
        return not rises
    frozen = len(longest) > 2 and np.ptp(longest.value) == 0
    begun = context.run.from_start or frozen or (classes >= 10 and context.run.epochs >= 3)
    return sum(map(len, guessing)) >= 3 and begun and not rises and not falls


def _only_validation(context: Context, guessing: list[Curve], about: str) -> Iterator[Finding]:
    """Training gets somewhere, and validation stays at chance."""
    train = context.run.curve("train_accuracy", least=3)
    val = next((c for c in guessing if c.series.name == "val_accuracy" and len(c) > 3), None)
    if not val or not train or not context.run.from_start:
        return
    if levels.tail(train.value) > levels.tail(val.value) + 0.25:
        evidence = (
            f"The validation accuracy goes from {val.cite(0)} to {val.cite(-1)}, which is chance "
            f"for {about}, while the training accuracy reaches {train.cite(-1)}."
        )
        advice = listed(
            "Validation data is scaled, ordered or labelled otherwise than training data. Score "
            "a few training samples with the validation code.",
            "The inputs say nothing about the labels, so the model can only memorise.",
        )
        yield Finding("stuck_at_chance", "error", evidence, advice, val.series.name, val.x[-1])


def one_answer(context: Context) -> Iterator[Finding]:
    """The validation accuracy never changes, as when the model always gives the same class."""
    curve, run = context.run.curve("val_accuracy", least=5), context.run
    if not curve or not run.from_start or np.ptp(curve.value[1:]) or not 0 < curve.value[-1] < 0.97:
        return
    train, loss = run.curve("train_accuracy", least=2), context.loss
    learns = train is not None and levels.tail(train.value) > levels.head(train.value[1:]) + 0.03
    learns = learns or (
        loss is not None
        and len(loss) > 2
        and levels.tail(loss.value) < 0.85 * levels.head(loss.value[1:])
    )
    if not learns and curve.value[0] > curve.value[-1] - 0.05 and context.long_enough():
        evidence = (
            f"The validation accuracy is exactly the same from {curve.cite(1)} to "
            f"{curve.cite(-1)}, as when a model gives every sample the same answer."
        )
        yield finding("stuck_at_chance", "error", evidence, curve.series.name, curve.x[1])


def majority_class(context: Context) -> Iterator[Finding]:
    """The accuracy is no better than that of always giving the most frequent class."""
    share, curve = context.majority_share, context.accuracy or context.run.curve("val_accuracy")
    if (
        not share
        or not curve
        or levels.smooth(curve.value).max() > share + 0.05 * min(share, 1 - share)
    ):
        return
    evidence = (
        f"The {curve.series.title} is at best {curve.cite(int(curve.value.argmax()))}, and always "
        f"answering with the most frequent class scores {curve.series.show(share)}."
    )
    # Weighting the rare classes costs accuracy, which another score then makes up for.
    other = context.run.curve("val_score", least=2)
    if not context.long_enough() or (other and other.value[-1] > other.value[0] + 0.02):
        yield finding("cannot_judge", "note", evidence, curve.series.name)
        return
    advice = listed(
        "The model gives every sample the most frequent class. Weight the classes in the loss or "
        "sample them evenly, and watch each class's recall.",
        "The inputs say too little about the labels, or the learning rate is far off. Try to fit "
        "one balanced batch alone.",
    )
    yield Finding("stuck_at_chance", "error", evidence, advice, curve.series.name, curve.x[-1])


def flat_loss(context: Context) -> Iterator[Finding]:
    """The loss has not fallen since the start, by a margin that its noise leaves no doubt about."""
    loss, run = context.loss, context.run
    if not loss or len(loss) < 4 or not context.descends or improvement(context, but=loss):
        return
    value = loss.value
    level = abs(float(np.median(value)))
    # The first epoch may learn the targets' mean and nothing else, so it is left out.
    rest = value[1:]
    frozen = np.ptp(rest) <= 2e-4 * level and level > 0.05 and not loss.series.from_bar
    frozen = frozen and (run.from_start or np.ptp(value) == 0) and f"{level:.2g}" != f"{level:.6g}"
    change, error = levels.change(value)
    early = float(np.median(value[:3])) - levels.tail(value)
    still = abs(change) + 2 * error < 0.03 * level and -change < max(0.01 * level, 2 * error)
    still = still and early < max(0.03 * level, 2 * levels.noise(value)) and len(value) > 4
    still = still and value[0] - levels.tail(value) < max(0.1 * level, 4 * levels.noise(value))
    if frozen or (still and run.from_start and context.long_enough() and not context.warming_up):
        evidence = (
            f"The {loss.series.title} is {loss.cite(0)} at first and {loss.cite(-1)} after "
            f"{len(loss.series.value):,} readings, and nothing else improves."
        )
        yield finding("flat_loss", "error" if frozen else "warning", evidence, loss.series.name)


def late_start(context: Context) -> Iterator[Finding]:
    """A large part of the run passed at chance before it learned."""
    run, classes, uniform = context.run, context.classes, context.uniform_loss
    curve = context.accuracy or context.loss
    if not classes or not uniform or not curve or not run.from_start or len(curve) < 5:
        return
    level = levels.smooth(curve.value, min(5, levels.window(len(curve))))
    if curve is context.accuracy:
        waiting = np.array(
            [value < 1 / classes.count or near_chance(value, classes.count) for value in level]
        )
        learned = levels.tail(curve.value) > 1 / classes.count + 0.1
    else:
        waiting = abs(level / uniform - 1) < 0.015
        learned = levels.tail(curve.value) < 0.85 * uniform
        waiting[0] |= level[0] > uniform
    count = levels.run_at_end(waiting[::-1])
    if not learned or not 2 <= count < len(curve):
        return
    share = (curve.x[count - 1] - curve.x[0]) / (curve.x[-1] - curve.x[0])
    long = share * run.epochs >= 3 or share * run.steps >= (5000 if classes.count >= 100 else 1000)
    rate = run.curve("lr", least=2)
    warm_up = rate and rate.value[0] < 0.2 * np.interp(curve.x[count - 1], rate.x, rate.value)
    if share >= 0.2 and long and not warm_up:
        evidence = (
            f"The {curve.series.title} is still at chance with {curve.cite(count - 1)}, after "
            f"{share:.0%} of the run. It then reaches {curve.cite(-1)}. That is for "
            f"{classes.count:,} classes, {classes.reason}."
        )
        yield finding("late_start", "warning", evidence, curve.series.name, curve.x[count - 1])


def zero_validation(context: Context) -> Iterator[Finding]:
    """A validation score stays exactly 0, below guessing. A detector's may start at 0."""
    for name, least in (("val_accuracy", 2), ("val_map", 3), ("val_score", 4)):
        curve = context.run.curve(name, least=least)
        if curve and not curve.value.any():
            evidence = (
                f"The {curve.series.title} is exactly 0 in all {len(curve):,} evaluations, from "
                f"{curve.where(0)} to {curve.where(-1)}."
            )
            yield finding("zero_validation", "error", evidence, name, curve.x[0])
            return


def high_initial_loss(context: Context) -> Iterator[Finding]:
    """The first loss is far above that of equal odds for all classes."""
    loss, classes, uniform = context.loss, context.classes, context.uniform_loss
    if not loss or not classes or not uniform or not (context.run.from_start and classes.firm):
        return
    if loss.value[0] > max(1.5 * uniform, uniform + 1) and context.descends:
        # It matters only if the run does not get below what a better start would begin with.
        harmful = loss.value[0] > 3 * uniform and levels.smooth(loss.value).min() > 0.9 * uniform
        evidence = (
            f"The first {loss.series.title} is {loss.cite(0)}. Equal odds for {classes.count:,} "
            f"classes would give a loss of {uniform:.3f}."
        )
        severe = (
            harmful and context.long_enough() and bool(context.accuracy or not classes.inferred)
        )
        # A total of several terms has no such level.
        severe = severe and "total" not in loss.series.label
        yield finding(
            "high_initial_loss",
            "warning" if severe else "note",
            evidence,
            loss.series.name,
            loss.x[0],
        )


def proof_of_learning(context: Context) -> Curve | None:
    """A curve that improves. A loss with too few readings to show its noise must fall a fifth."""
    loss = context.loss
    too_few = loss and len(loss) < 4 and loss.value[0] - loss.value[-1] < 0.2 * abs(loss.value[0])
    return improvement(context, but=loss if too_few else None)


def improvement(context: Context, but: Curve | None = None) -> Curve | None:
    """A curve that gets better by more than its noise, if there is one."""
    names = ("val_accuracy", "val_map", "val_score", "reward", "train_accuracy")
    scores = map(context.run.curve, names)
    losses = (context.val_loss, context.loss) if context.descends else ()
    for curve in (*scores, *losses):
        if not curve or curve is but or len(curve) < 2:
            continue
        rising = curve.series.name.endswith(("accuracy", "map", "score", "reward"))
        value = curve.value if rising else -curve.value
        gain, error = levels.change(value)
        first = levels.tail(value) - value[0]
        least = 0.02 if rising else 0.02 * abs(value[0])
        # Coming down from a blow-up is no gain over the start.
        gain = min(gain, first + 3 * levels.noise(value))
        if gain > max(least / 2, 2.5 * error) or first > max(2 * least, 5 * levels.noise(value)):
            return curve
    return None
