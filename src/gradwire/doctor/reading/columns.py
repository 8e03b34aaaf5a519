"""The numbers of a log as arrays, and the counters and the worker of each record."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gradwire.doctor.reading.names import QUALITY, UNKNOWN_SUBJECT
from gradwire.doctor.run import ErrorLine, Floats, Ints
from gradwire.findings import Finding

# More subjects than this, one after another, are not taken for the stages of a script.
_MOST_STAGES = 8


class Form(NamedTuple):
    """The key of a column: one way in which a log prints a quantity."""

    quantity: str
    phase: str = ""
    label: str = ""
    minor: int = 0
    #: The finest counter that its records carry.
    counter: str = ""
    style: str = ""
    #: The line's other words, such as the name of a benchmark.
    subject: str = ""


class Column(NamedTuple):
    """The values of one form, each with the number of its record."""

    record: Ints
    value: Floats


@dataclass(frozen=True)
class Readings:
    """Every number that has a meaning. Records are numbered in the order of the text."""

    columns: dict[Form, Column]
    #: For each record: its line, and its tool as an index into `formats`.
    line: Ints
    format: Ints
    formats: list[str]
    last_line: int
    events: list[ErrorLine]
    #: What gradwire's live checks wrote to the log, each with the record that follows it.
    findings: list[tuple[int, Finding]]
    #: The first line that was left out to save time, or 0.
    skipped_from: int
    #: The share of the numbers that was kept, which is less than 1 in a very long log.
    kept: float


def is_reading(form: Form) -> bool:
    return form.quantity in QUALITY or form.quantity.endswith(("_sec", "time"))


def repeats(keys: Floats) -> float:
    """How often a typical key occurs."""
    return float(np.median(np.unique(keys, return_counts=True)[1])) if len(keys) else 0.0


class RecordTable:
    """The epoch, step, batch and worker of each record, as arrays with NaN where it is unknown."""

    def __init__(self, readings: Readings) -> None:
        self.readings, self._size = readings, len(readings.line)
        self.columns = dict(readings.columns)
        self.worker = self.dense("worker", "launcher_rank")
        #: The records at which a script's later stages begin.
        self.stages = self._numbered_stages()
        if any(form.subject for form in self.columns):
            counters = [filled(self.dense(name)) for name in ("epoch", "step", "batch", "leader")]
            self.columns, named = _merge_subjects(self.columns, [*counters, self.worker])
            self.stages += named
        # A rare sentence is a remark and not a reading. Many are a log written in sentences.
        for form, column in list(self.columns.items()):
            if form.style == "prose" and len(column.record) <= 2:
                del self.columns[form]
        self.own_epoch, self.step, self.batch = map(self.dense, ("epoch", "step", "batch"))
        self._interpret_leading_numbers()
        self._drop_other_bars()
        self.epoch = filled(self.own_epoch)
        if np.isfinite(self.own_epoch).any():
            self._find_evaluations()
        else:
            self._count_epochs()

    def dense(self, *quantities: str) -> Floats:
        """Each record's value of the first of `quantities` that it has, or NaN."""
        found = [c for q in quantities for form, c in self.columns.items() if form.quantity == q]
        if not found:
            return np.broadcast_to(np.nan, self._size)
        values = np.full(self._size, np.nan)
        for column in reversed(found):
            values[column.record] = np.where(np.isfinite(column.value), column.value, np.nan)
        return values

    @cached_property
    def last_step(self) -> Floats:
        return filled(self.step)

    def step_or_batch(self, form: Form, records: Ints) -> Floats:
        """The step or batch of a form's records. A validation's batches are not the run's."""
        if form.counter == "batch" and (form.phase == "train" or form.style == "bar"):
            return self.batch[records]
        if form.counter in ("step", "leader"):
            return self.step[records]
        return np.broadcast_to(np.nan, len(records))

    def keys(self, form: Form, records: Ints) -> Floats:
        """A number for each record that grows as a run goes on."""
        fine, epoch = np.nan_to_num(self.step_or_batch(form, records)), self.epoch[records]
        if not form.counter and not np.isfinite(epoch).any():
            return np.nan_to_num(self.last_step[records])
        epoch = np.nan_to_num(epoch, nan=-1.0)
        restarts_each_epoch = ((np.diff(fine) < 0) & (np.diff(epoch) > 0)).any()
        if form.counter == "step" and not restarts_each_epoch and np.ptp(fine) > 0:
            return fine
        keys: Floats = epoch * (fine.max(initial=0) + 1) + fine
        return keys

    @cached_property
    def repeated(self) -> np.ndarray:
        """Which records only repeat the one before, as when two loggers print each line."""
        signature, counted = np.zeros(self._size), np.zeros(self._size, bool)
        weights = np.random.default_rng(0).uniform(1, 2, len(self.columns))
        for weight, (form, column) in zip(weights, self.columns.items(), strict=True):
            if form.quantity not in ("hours", "minutes", "seconds"):
                signature[column.record] += weight * np.arcsinh(np.nan_to_num(column.value, nan=-7))
            if is_reading(form) and form.counter:
                counted[column.record] = True
        records = np.flatnonzero(counted)
        signature = signature[records] + np.nan_to_num(self.epoch[records])
        repeated = np.zeros(self._size, bool)
        repeated[records[1:][np.diff(signature) == 0]] = True
        return repeated

    def _numbered_stages(self) -> list[int]:
        """Where "stage 2" or "fold 2" follows 1, unless the numbers take turns."""
        record, value = self.columns.get(Form("stage"), (np.empty(0, int), np.empty(0)))
        steps = np.diff(value)
        return record[1:][steps == 1].tolist() if (steps < 0).sum() <= 1 else []

    def _interpret_leading_numbers(self) -> None:
        """Decide if a number that starts each line is an epoch, a step or a rank (`srun -l`)."""
        leader = self.dense("leader")
        readings = [c for form, c in self.columns.items() if form.quantity in QUALITY]
        if not readings:
            return
        record, reading = max(readings, key=lambda column: len(column.record))
        led = np.isfinite(leader[record])
        values, reading = leader[record][led], reading[led]
        if len(values) < 2:
            return
        turns = np.flatnonzero(np.diff(values)) + 1
        # An epoch goes on from where the last ended. The next rank's lines would start again.
        goes_on = abs(reading[turns] - reading[turns - 1]) < abs(reading[turns] - reading[0])
        counts_up = len(turns) and (np.diff(values) >= 0).all() and goes_on.mean() > 0.5
        counted = np.isfinite(self.step).any() or np.isfinite(self.batch).any()
        counted = counted or np.isfinite(self.own_epoch).any()
        if counted and counts_up:
            self.own_epoch = self.own_epoch if np.isfinite(self.own_epoch).any() else leader
        elif counted and repeats(values) > 2:
            self.worker = np.where(np.isnan(self.worker), leader, self.worker)
        elif not counted:
            self.step = leader

    def _drop_other_bars(self) -> None:
        """Keep only training's progress bar, taken to be the frequent one with the most batches."""
        batches = self.dense("batches")
        for form, (record, value) in self.columns.items():
            if form.style == "bar" and form.quantity not in QUALITY and form.counter == "batch":
                totals, times = np.unique(batches[record], return_counts=True)
                main = batches[record] == totals[times >= 0.1 * times.max()][-1]
                if main.any():
                    self.columns[form] = Column(record[main], value[main])

    def _find_evaluations(self) -> None:
        """A second, shorter pass in an epoch is an evaluation, even if it is printed alike."""
        batches = self.dense("batches")
        for form, (record, value) in list(self.columns.items()):
            if form.quantity in QUALITY and (form.phase, form.counter) == ("train", "batch"):
                opens = np.diff(np.nan_to_num(self.epoch[record], nan=-1), prepend=-2) != 0
                second = batches[record] < filled(np.where(opens, batches[record], np.nan))
                test = form._replace(phase="test", minor=form.minor + 1)
                if second.any() and test not in self.columns:
                    self.columns[form] = Column(record[~second], value[~second])
                    self.columns[test] = Column(record[second], value[second])

    def _count_epochs(self) -> None:
        """If no epoch is printed, begin one where the counter restarts but the loss does not."""
        forms = [f for f in self.columns if f.phase == "train" and f.counter in ("step", "batch")]
        if not forms:
            return
        form = max(forms, key=lambda f: (f.quantity == "loss", len(self.columns[f].record)))
        records, value = self.columns[form]
        fine = self.step_or_batch(form, records)
        wraps = np.flatnonzero((fine[1:] < 0.5 * fine[:-1]) & (fine[:-1] >= 0.8 * fine.max())) + 1
        if form.quantity == "loss":
            wraps = wraps[abs(value[wraps] - value[wraps - 1]) < abs(value[wraps] - value[0])]
        elif form.counter == "step":
            return
        if len(wraps):
            self.epoch = np.searchsorted(records[wraps], np.arange(self._size), "right").astype(
                float
            )


def filled(values: Floats) -> Floats:
    """Each NaN replaced by the last value before it."""
    known = np.isfinite(values)
    if not known.any():
        return values
    return values[np.maximum.accumulate(np.where(known, np.arange(len(values)), 0))]


def between(column: Column, start: int, stop: int) -> Column:
    """The part of a column in records `start` to `stop`."""
    first, last = np.searchsorted(column.record, np.array([start, stop], column.record.dtype))
    return Column(column.record[first:last], column.value[first:last])


def _merge_subjects(
    columns: dict[Form, Column], counters: Sequence[Floats]
) -> tuple[dict[Form, Column], list[int]]:
    """Merge columns that differ only in their subject. Also returns the records that begin a stage.

    Subjects stay apart if they report at the same `counters`, or one after the other.
    """
    groups: dict[Form, list[Form]] = defaultdict(list)
    for form in columns:
        groups[form._replace(subject="")].append(form)
    settled, stages = {}, []
    for plain, forms in groups.items():
        if len(forms) == 1:
            settled[plain] = columns[forms[0]]
            continue
        record, value = map(np.concatenate, zip(*map(columns.get, forms), strict=True))
        sizes = [len(columns[form].record) for form in forms]
        order = np.argsort(record, kind="stable")
        record, value = record[order], value[order]
        turns = np.flatnonzero(np.diff(np.repeat(np.arange(len(forms)), sizes)[order]))
        together = np.ones(len(turns), bool)
        for counter in counters:
            before, after = (np.nan_to_num(counter[record[turns + n]], nan=-1) for n in (0, 1))
            together &= before == after
        in_turn = len(turns) == len(forms) - 1 < _MOST_STAGES
        training = (plain.phase, plain.quantity) == ("train", "loss")
        if any(form.subject == UNKNOWN_SUBJECT for form in forms):
            apart = False
        elif training and in_turn and min(sizes) >= 3:
            stages += record[turns + 1].tolist()
            apart = False
        else:
            apart = together.mean() >= 0.5 or (in_turn and not training)
        settled |= {f: columns[f] for f in forms} if apart else {plain: Column(record, value)}
    return settled, stages
