"""The counters and the worker of every record, as far as the log gives them."""

from functools import cached_property

import numpy as np

from gradwire.doctor.reading import subjects
from gradwire.doctor.reading.columns import Column, Form, Readings
from gradwire.doctor.reading.names import QUALITY
from gradwire.doctor.run import Floats, Ints


def is_reading(form: Form) -> bool:
    return form.quantity in QUALITY or form.quantity.endswith(("_sec", "time"))


def repeats(keys: Floats) -> float:
    """How often a typical key occurs."""
    return float(np.median(np.unique(keys, return_counts=True)[1])) if len(keys) else 0.0


class Ledger:
    """Each array has an entry for each record, which is NaN where that record does not say."""

    def __init__(self, readings: Readings) -> None:
        self.readings, self._size = readings, len(readings.line)
        self.columns = dict(readings.columns)
        self.worker = self.dense("worker", "launcher_rank")
        #: The records at which a script's later stages begin.
        self.stages = self._numbered_stages()
        if any(form.subject for form in self.columns):
            counters = [filled(self.dense(name)) for name in ("epoch", "step", "batch", "leader")]
            self.columns, named = subjects.settle(self.columns, [*counters, self.worker])
            self.stages += named
        # A sentence about a run is no reading of it, but a log may be written in sentences.
        for form, column in list(self.columns.items()):
            if form.style == "prose" and len(column.record) <= 2:
                del self.columns[form]
        self.own_epoch, self.step, self.batch = map(self.dense, ("epoch", "step", "batch"))
        self._place_leaders()
        self._drop_other_bars()
        self.epoch = filled(self.own_epoch)
        if np.isfinite(self.own_epoch).any():
            self._find_evaluations()
        else:
            self._count_epochs()

    def dense(self, *quantities: str) -> Floats:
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

    def fine(self, form: Form, records: Ints) -> Floats:
        """The step or batch of a form's records. A validation's batches are not the run's."""
        if form.grain == "batch" and (form.phase == "train" or form.style == "bar"):
            return self.batch[records]
        if form.grain in ("step", "leader"):
            return self.step[records]
        return np.broadcast_to(np.nan, len(records))

    def keys(self, form: Form, records: Ints) -> Floats:
        """A number for each record that grows as a run goes on."""
        fine, epoch = np.nan_to_num(self.fine(form, records)), self.epoch[records]
        if not form.grain and not np.isfinite(epoch).any():
            return np.nan_to_num(self.last_step[records])
        epoch = np.nan_to_num(epoch, nan=-1.0)
        restarts_each_epoch = ((np.diff(fine) < 0) & (np.diff(epoch) > 0)).any()
        if form.grain == "step" and not restarts_each_epoch and np.ptp(fine) > 0:
            return fine
        keys: Floats = epoch * (fine.max(initial=0) + 1) + fine
        return keys

    @cached_property
    def echoes(self) -> np.ndarray:
        """Which records only repeat the one before, as when two loggers print each line."""
        signature, counted = np.zeros(self._size), np.zeros(self._size, bool)
        weights = np.random.default_rng(0).uniform(1, 2, len(self.columns))
        for weight, (form, column) in zip(weights, self.columns.items(), strict=True):
            if form.quantity not in ("hours", "minutes", "seconds"):
                signature[column.record] += weight * np.arcsinh(np.nan_to_num(column.value, nan=-7))
            if is_reading(form) and form.grain:
                counted[column.record] = True
        records = np.flatnonzero(counted)
        signature = signature[records] + np.nan_to_num(self.epoch[records])
        echoes = np.zeros(self._size, bool)
        echoes[records[1:][np.diff(signature) == 0]] = True
        return echoes

    def _numbered_stages(self) -> list[int]:
        """Where "stage 2" or "fold 2" follows 1, unless the numbers take turns."""
        record, value = self.columns.get(Form("stage"), (np.empty(0, int), np.empty(0)))
        steps = np.diff(value)
        return record[1:][steps == 1].tolist() if (steps < 0).sum() <= 1 else []

    def _place_leaders(self) -> None:
        """A bare number in front is a rank, as from `srun -l`, if it keeps coming back."""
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
        """Bars for validation or for loading look like training's, which has the most batches."""
        batches = self.dense("batches")
        for form, (record, value) in self.columns.items():
            if form.style == "bar" and form.quantity not in QUALITY and form.grain == "batch":
                totals, times = np.unique(batches[record], return_counts=True)
                main = batches[record] == totals[times >= 0.1 * times.max()][-1]
                if main.any():
                    self.columns[form] = Column(record[main], value[main])

    def _find_evaluations(self) -> None:
        """A second, shorter pass in an epoch is an evaluation, even if it is printed alike."""
        batches = self.dense("batches")
        for form, (record, value) in list(self.columns.items()):
            if form.quantity in QUALITY and (form.phase, form.grain) == ("train", "batch"):
                opens = np.diff(np.nan_to_num(self.epoch[record], nan=-1), prepend=-2) != 0
                second = batches[record] < filled(np.where(opens, batches[record], np.nan))
                test = form._replace(phase="test", minor=form.minor + 1)
                if second.any() and test not in self.columns:
                    self.columns[form] = Column(record[~second], value[~second])
                    self.columns[test] = Column(record[second], value[second])

    def _count_epochs(self) -> None:
        """Without epochs, a counter that wraps while the loss goes on as before begins one."""
        forms = [f for f in self.columns if f.phase == "train" and f.grain in ("step", "batch")]
        if not forms:
            return
        form = max(forms, key=lambda f: (f.quantity == "loss", len(self.columns[f].record)))
        records, value = self.columns[form]
        fine = self.fine(form, records)
        wraps = np.flatnonzero((fine[1:] < 0.5 * fine[:-1]) & (fine[:-1] >= 0.8 * fine.max())) + 1
        if form.quantity == "loss":
            wraps = wraps[abs(value[wraps] - value[wraps - 1]) < abs(value[wraps] - value[0])]
        elif form.grain == "step":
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
