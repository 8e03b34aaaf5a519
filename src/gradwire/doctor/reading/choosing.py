"""Picks, among the ways in which a run prints a quantity, the one that traces it best."""

from typing import NamedTuple

import numpy as np

from gradwire.doctor.reading.columns import Column, Form, RecordTable, between
from gradwire.doctor.reading.names import QUALITY, RATES
from gradwire.doctor.run import Floats, Ints

_TIMES = ("step_time", "epoch_time", "time", "data_time", "mean_time", "mean_data_time")
_GAUGES = (
    "lr",
    "grad_norm",
    "nan_steps",
    "skipped_steps",
    "loss_scale",
    "memory",
    "energy",
    "batch_size",
)
# ImageNet's scripts print their top-1 scores as percentages, however small.
_PERCENT_LABELS = ("acc1", "prec1")


class Choice(NamedTuple):
    """The values that stand for a quantity, and the form that they come from."""

    form: Form
    record: Ints
    value: Floats


def choose(table: RecordTable, start: int, stop: int) -> tuple[dict[str, Choice], list[Choice]]:
    """The series of records `start` to `stop`, by name, and the other losses."""
    found = []
    for form, column in table.columns.items():
        if form.quantity in (*QUALITY, *RATES, *_TIMES, *_GAUGES):
            part = between(column, start, stop)
            if len(part.record):
                found.append(_tidy(table, form, part))

    def best(quantity: str, *phases: str) -> Choice | None:
        candidates = [c for c in found if c.form.quantity == quantity and c.form.phase in phases]
        most = max((len(choice.record) for choice in candidates), default=0)
        # A form that is printed far less often than another is not a candidate.
        often = [choice for choice in candidates if len(choice.record) >= 0.1 * most]
        return _best(often, phases) if often else None

    chosen: dict[str, Choice | None] = {}
    for side, phases in (("train", ("train",)), ("val", ("val", "test"))):
        loss, top5 = best("loss", *phases), best("top5", *phases)
        accuracy = _fraction(best("accuracy", *phases), top5)
        if not accuracy and (error := _fraction(best("error", *phases), None)):
            accuracy = error._replace(value=1 - error.value)
        if score := best("score", *phases):
            loss, accuracy = _place_score(score, loss, accuracy, best("loss", "train"))
        chosen |= {f"{side}_loss": loss, f"{side}_accuracy": accuracy}
        chosen[f"{side}_perplexity"] = best("perplexity", *phases)
    chosen["val_map"] = _fraction(best("map", "val", "test"), None)
    chosen["val_score"] = _fraction(best("merit", "val", "test"), None)
    chosen["reward"] = best("reward", "train", "val", "test")
    chosen |= {quantity: best(quantity, "train") for quantity in (*RATES, *_TIMES)}
    chosen |= {quantity: best(quantity, "") for quantity in _GAUGES}
    first = min((int(c.record[0]) for c in found if c.form.quantity in QUALITY), default=0)
    if (rate := chosen["lr"]) and (later := rate.record >= first).any():
        # A rate before the first reading is a setting: the peak, and not where the run begins.
        chosen["lr"] = Choice(rate.form, rate.record[later], rate.value[later])
    named = {name: choice for name, choice in chosen.items() if choice}
    main = [choice.form for choice in named.values()]
    return named, [c for c in found if c.form.quantity == "loss" and c.form not in main]


def _best(candidates: list[Choice], phases: tuple[str, ...]) -> Choice:
    """The plainest name, and then the most often printed.

    So a step's loss wins over an epoch's mean, and over its parts.
    """

    def order(choice: Choice) -> tuple[float, ...]:
        form = choice.form
        # A validation's last printed batch need not be its last, and its summary is.
        second = form.counter == "batch" if form.phase in ("val", "test") else not form.counter
        # Without a counter, a line that is printed twice counts twice.
        times = len(choice.record) * (1 if form.counter or form.phase != "train" else 0.45)
        return phases.index(form.phase), form.minor, -times, second, int(choice.record[0])

    return min(candidates, key=order)


def _tidy(table: RecordTable, form: Form, column: Column) -> Choice:
    """The column without repeated lines, and with only the final value of each running total."""
    keep = ~table.repeated[column.record]
    record, value = (column.record[keep], column.value[keep]) if keep.any() else column
    tool = table.readings.formats[table.readings.format[record[0]]]
    if (tool, form.quantity) == ("gradwire", "lr"):
        # An epoch's line gives the rate at its start, after the lines of its steps.
        keep = np.isfinite(table.batch[record])
        record, value = (record[keep], value[keep]) if keep.any() else (record, value)
    if not form.phase or len(record) < 2:
        return Choice(form, record, value)
    new_epoch = np.diff(np.nan_to_num(table.epoch[record], nan=-1)) != 0
    keep = np.ones(len(record), bool)
    redrawn = tool == "keras" and new_epoch.sum() > (form.phase == "train")
    if redrawn or form.style == "running row":
        keep[:-1] = new_epoch
    elif form.style == "bar" and form.phase != "train":
        keep[1:] = (value[1:] != value[:-1]) | (new_epoch & (value[1:] == value[0]))
    elif form.phase != "train" and form.counter == "batch":
        keep[:-1] = (np.diff(table.batch[record]) < 0) | new_epoch
        if np.ptp(table.batch[record]) == 0:
            keep[:] = True
    elif form.quantity == "map" and not form.counter and np.isfinite(table.last_step[record]).all():
        # Boxes come first, then masks or key points, each perhaps printed in several ways.
        keep[1:] = (np.diff(table.last_step[record]) != 0) | new_epoch
    elif form.quantity in RATES and form.counter:
        # MXNet repeats the speed for each metric.
        keep[1:] = (value[1:] != value[:-1]) | (np.diff(table.keys(form, record)) != 0)
        keep[1:] |= np.diff(np.nan_to_num(table.worker[record])) != 0
    return Choice(form, record[keep], value[keep])


def _fraction(choice: Choice | None, top5: Choice | None) -> Choice | None:
    """An accuracy from 0 to 1. A tool may print one as a percentage and the next as a fraction."""
    if choice is None:
        return None
    # MXNet prints NaN for an accuracy over no samples, and COCO prints -1.
    valid = (choice.value >= 0) & (choice.value <= 100)
    if valid.mean() < 0.3:
        return None
    value, label = choice.value[valid], choice.form.label
    percent = value.max() > 1 or label.endswith(("%", *_PERCENT_LABELS))
    percent = percent or (top5 is not None and bool((top5.value > 1).any()))
    return Choice(choice.form, choice.record[valid], value / 100 if percent else value)


def _place_score(
    score: Choice, loss: Choice | None, accuracy: Choice | None, train_loss: Choice | None
) -> tuple[Choice | None, Choice | None]:
    """A bare `train=` or `val=` is an accuracy if it rises or stands beside the loss."""
    value = score.value[np.isfinite(score.value)]
    if len(value) < 2:
        return loss, accuracy
    third = max(1, len(value) // 3)
    falls = value[-third:].mean() < 0.9 * value[:third].mean()
    if not falls and (value.max() <= 1 or (train_loss is not None and value.max() <= 100)):
        return loss, accuracy or _fraction(score, None)
    named_loss = train_loss is not None and score.form.phase == "train"
    return loss or (None if named_loss else score), accuracy
