"""Puts a source's readings together as runs, with their workers and one axis of progress."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from gradwire.doctor.reading import formats, messages, splitting
from gradwire.doctor.reading.choosing import Choice, choose
from gradwire.doctor.reading.columns import Form, RecordTable, between, repeats
from gradwire.doctor.reading.names import QUALITY, RATES
from gradwire.doctor.reading.scan import SHAPE_BYTES, scan
from gradwire.doctor.reading.sources import Log
from gradwire.doctor.run import Floats, Ints, Run, Series

_MOST_OTHER_LOSSES = 16


def read(source: Log, share: float = 1.0) -> list[Run]:
    """The runs in `source`, in order. None, if nothing in it is a reading or a failure."""
    with np.errstate(all="ignore"):
        table = RecordTable(scan(source.text, source.name, share))
        spans = splitting.split(table)
        parts = [part for span in spans if (part := _RunBuilder(source, table, *span)).main]
        # An error belongs to the run that was printing, even if the next one's settings precede it.
        starts = [0, *(part.first + 1 for part in parts[1:]), len(table.readings.line) + 1]
        runs = [part.run(*span) for part, span in zip(parts, pairwise(starts), strict=False)]
    runs = runs or _without_readings(source, table)
    if runs:
        reported = (*source.findings, *runs[-1].reported)
        runs[-1] = replace(runs[-1], reported=reported, breakdown=source.breakdown)
    gaps = list(source.gaps)
    if line := table.readings.skipped_from:
        gaps.append(
            f"Over {SHAPE_BYTES >> 20} MiB of its lines each have a layout of their own, so from "
            f"line {line:,} on only a sample of those was read."
        )
    if len(spans) >= splitting.MOST_RUNS:
        gaps.append(f"It restarts over {splitting.MOST_RUNS} times; the rest count as one run.")
    for number, run in enumerate(runs):
        continues = number > 0 and _continues(runs[number - 1], run)
        runs[number] = replace(run, gaps=tuple(gaps), from_start=run.from_start and not continues)
    return runs


def _without_readings(source: Log, table: RecordTable) -> list[Run]:
    """A job that failed before it printed a reading, if that is what the log shows."""
    readings, none = table.readings, np.empty(0, np.int32)
    events = messages.with_outcomes(readings.events, none, 1, None, readings.last_line)
    reported = tuple(found for _, found in readings.findings)
    run = _RunBuilder(source, table, 0, len(readings.line)).bare()
    overflows = "skipped" in run.marks
    return (
        [replace(run, events=events, reported=reported)] if events or reported or overflows else []
    )


def _continues(earlier: Run, later: Run) -> bool:
    """Whether `later` trains the model of `earlier` further, as a second `fit()` does."""
    old, new = earlier.curve("train_loss"), later.curve("train_loss")
    if not old or not new:
        return False
    learned = old.value[-1] < 0.8 * old.value[0]
    return bool(learned and abs(new.value[0] - old.value[-1]) < abs(new.value[0] - old.value[0]))


class _RunBuilder:
    """Builds the run in records `start` to `stop` of a log."""

    def __init__(self, source: Log, table: RecordTable, start: int, stop: int) -> None:
        self._source, self._table, self._span = source, table, (start, stop)
        self._chosen, self._others = choose(table, start, stop)
        chosen = self._chosen
        quality = [c for c in chosen.values() if c.form.quantity in QUALITY]
        speeds = [c for name, c in chosen.items() if name in (*RATES, "step_time", "epoch_time")]
        speeds = [c for c in speeds if len(c.record) > 1]
        #: The series that is printed most often, which sets the axis. Without one there is no run.
        self.main = max(
            quality or speeds, key=lambda c: (len(c.record), bool(c.form.counter)), default=None
        )
        self.first = min((int(c.record[0]) for c in (*quality, *speeds)), default=start)

    def bare(self) -> Run:
        """A run without any loss, score or speed."""
        table, series = self._table, {}
        if scale := self._chosen.get("loss_scale"):
            line, unknown = table.readings.line[scale.record], np.full(len(scale.record), np.nan)
            x = np.arange(1.0, len(line) + 1)
            series["loss_scale"] = Series(
                "loss_scale", "", scale.value, line, x, epoch=unknown, step=unknown, worker=unknown
            )
        ranks = self._ranks(table.dense("launcher_rank"))
        return Run(
            source=self._source.name,
            format=self._source.format or "text",
            series=series,
            workers=max(len(ranks), int(self._setting("workers") or 1)),
            ranks=ranks,
            marks=self._marks(),
        )

    def run(self, start: int, stop: int) -> Run:
        """The run, with the errors and live findings from record `start` up to `stop`."""
        table, chosen, main = self._table, self._chosen, self.main
        assert main is not None
        self._main = main
        fine, epoch = table.step_or_batch(main.form, main.record), table.epoch[main.record]
        tool = self._tool()
        self._printers = self._count_printing_workers(tool)
        self._per_epoch = self._steps_per_epoch(fine, epoch)
        stepped = np.isfinite(fine).all() and not self._per_epoch
        self._unit = "step" if stepped else "epoch" if np.isfinite(epoch).any() else "reading"
        if self._unit == "reading" and np.isfinite(table.last_step[main.record]).all():
            self._unit = "step"
        self._axis = np.arange(1.0, len(epoch) + 1)
        self._axis = np.maximum.accumulate(self._x(main))
        series = {name: self._series(name, choice) for name, choice in chosen.items()}
        if clock := self._clock():
            series["clock"] = self._series("clock", clock)
        epochs = np.concatenate([s.epoch[[0, -1]] for s in series.values() if s.name != "lr"])
        epochs = epochs[np.isfinite(epochs)]
        whole = len(epochs) > 0 and bool((epochs % 1 == 0).all())
        others = self._others[:_MOST_OTHER_LOSSES]
        events = [event for event in table.readings.events if start <= event.record < stop]
        classes = self._setting("classes", least=2)
        return Run(
            source=self._source.name,
            format=self._source.format or tool or "text",
            series=series,
            unit=self._unit,
            workers=self._workers(),
            averaged=any(f.averages for f in formats.FORMATS if f.name == tool),
            from_start=self._from_start(fine, epoch),
            epochs=float(np.ptp(epochs)) + whole if len(epochs) else 0.0,
            steps=float(np.ptp(self._axis)) * (1 if self._unit == "step" else self._per_epoch),
            classes=int(classes) if classes else None,
            majority_share=self._majority_share(),
            warmup_steps=self._setting("warmup_steps") or 0.0,
            warmup_epochs=self._setting("warmup_epochs") or 0.0,
            ranks=self._ranks(table.worker[main.record]),
            other_losses=tuple(self._series(f"{c.form.phase}_loss", c) for c in others),
            events=messages.with_outcomes(
                events,
                main.record,
                self._printers,
                clock.value if clock else None,
                table.readings.last_line,
            ),
            marks=self._marks(),
            reported=tuple(f for at, f in table.readings.findings if start <= at < stop),
            kept=table.readings.kept,
        )

    def _tool(self) -> str:
        readings = self._table.readings
        votes = np.bincount(readings.format[self._main.record], minlength=len(readings.formats))
        return readings.formats[votes.argmax()]

    def _steps_per_epoch(self, fine: Floats, epoch: Floats) -> float:
        """0 unless the fine counter starts again with each epoch."""
        if not np.isfinite(fine).all() or not np.isfinite(epoch).any():
            return 0.0
        later = np.diff(np.nan_to_num(epoch, nan=-1)) > 0
        return float(fine.max()) + 1 if (later & (np.diff(fine) <= 0)).any() else 0.0

    def _count_printing_workers(self, tool: str) -> int:
        """How many workers print readings, from labels or from how often each step is reported."""
        table, main = self._table, self._main
        labels = table.worker[main.record]
        keys = table.keys(main.form, main.record)
        times = repeats(keys)
        if (labelled := len(np.unique(labels[np.isfinite(labels)]))) and times > 1:
            return labelled
        if main.form.style == "bar" or main.form.counter == "" or self._setting("workers") == 1:
            return 1
        if _in_passes(keys):
            return 1
        stepped = np.isfinite(table.step_or_batch(main.form, main.record)).all()
        # Several readings in an epoch may be its steps, but it has one validation and one time.
        once = [self._chosen.get(name) for name in ("val_accuracy", "val_loss", "epoch_time")]
        agree = any(
            c and c is not main and repeats(table.keys(c.form, c.record)) == times for c in once
        )
        return round(times + 0.01) if stepped or agree or tool in ("mxnet", "gluon") else 1

    def _workers(self) -> int:
        start, stop = self._span
        table = self._table
        labels = np.concatenate(
            [table.dense("launcher_rank")[start:stop], table.worker[self._main.record]]
        )
        ranks = np.unique(labels[np.isfinite(labels)])
        # A rank may print nothing in the part that was pasted.
        gapless = len(ranks) and ranks[0] == 0 and ranks[-1] < 2 * len(ranks)
        # Other labels are process ids or hosts, and a restart brings new ones.
        labelled = int(ranks[-1]) + 1 if gapless else _most_at_once(table.worker[start:stop], ranks)
        stated = self._source.stated.get("workers")
        return int(stated or max(self._printers, labelled, self._setting("workers", least=2) or 1))

    @staticmethod
    def _ranks(labels: Floats) -> tuple[int, ...]:
        return tuple(int(rank) for rank in np.unique(labels[(labels >= 0) & (labels < 1e7)]))

    def _stated(self, quantity: str) -> Floats:
        """The values of a setting. What the run's folder says comes before what its log says."""
        if quantity in self._source.stated:
            return np.array([self._source.stated[quantity]], float)
        column = self._table.readings.columns.get(Form(quantity))
        return between(column, *self._span).value if column else np.empty(0)

    def _setting(self, quantity: str, least: int = 1) -> float | None:
        values = self._stated(quantity)
        values = values[(values >= least) & (values < 1e7) & (values % 1 == 0)]
        return float(values[0]) if len(values) else None

    def _majority_share(self) -> float | None:
        shares = self._stated("majority_share")
        if not len(shares) and (column := self._table.readings.columns.get(Form("class_size"))):
            # Of several sets, validation's is listed last.
            record, sizes = between(column, *self._span)
            sizes = sizes[record == record.max(initial=0)]
            shares = np.array([sizes.max(initial=0) / sizes.sum()])
        shares = shares[(shares > 0) & (shares < 1)]
        return float(shares[-1]) if len(shares) else None

    def _x(self, choice: Choice) -> Floats:
        """The run's progress at each of a series' readings, in the run's unit."""
        table, record = self._table, choice.record
        fine, epoch = table.step_or_batch(choice.form, record), table.epoch[record]
        if not choice.form.phase:
            fine = table.step[record]
        if self._unit == "step" and np.isfinite(fine).all():
            if choice.form.counter in ("", self._main.form.counter, "step"):
                return fine
        elif self._unit == "step" and not choice.form.counter:
            if np.isfinite(step := table.last_step[record]).all():
                return step
        elif self._unit == "epoch" and choice.form.phase:
            epoch = np.nan_to_num(epoch, nan=np.nanmin(table.epoch[self._main.record]) - 1)
            if self._per_epoch and choice.form.counter == self._main.form.counter:
                return epoch + np.nan_to_num(fine, nan=self._per_epoch) / self._per_epoch
            return _within_epochs(epoch, self._printers) - (0 if self._per_epoch else 1)
        return np.asarray(np.interp(record, self._main.record, self._axis))

    def _series(self, name: str, choice: Choice) -> Series:
        table, record = self._table, choice.record
        x, step = self._x(choice), table.step_or_batch(choice.form, record)
        if not choice.form.counter and self._unit == "step":
            step = table.last_step[record]
        elif self._per_epoch and np.ptp(step) == 0:
            step = step * np.nan  # Only the end of each epoch is printed.
        return Series(
            name=name,
            label=choice.form.label or name,
            value=choice.value,
            line=table.readings.line[record],
            x=x,
            epoch=table.epoch[record],
            step=step,
            worker=table.worker[record],
            shared=self._printers > 1 and repeats(x) > 1,
            from_bar=choice.form.style == "bar",
        )

    def _clock(self) -> Choice | None:
        """The time of day of the main series' lines, in seconds, going on past midnight."""
        record = self._main.record
        parts = (("hours", 3600), ("minutes", 60), ("seconds", 1))
        clock = sum(self._table.dense(part)[record] * seconds for part, seconds in parts)
        if not isinstance(clock, np.ndarray) or not np.isfinite(clock).all():
            return None
        return Choice(self._main.form._replace(label=""), record, np.unwrap(clock, period=86400))

    def _from_start(self, fine: Floats, epoch: Floats) -> bool:
        if epoch[0] > 1:
            return False
        if not np.isfinite(fine).all() or np.ptp(fine) == 0 < self._per_epoch:
            return bool(np.isfinite(epoch).any())
        gaps = np.diff(np.unique(fine[:1000]))
        early = max(2 * np.median(gaps) if len(gaps) else 1, 0.1 * self._per_epoch)
        return bool(fine[0] <= early or (self._per_epoch and epoch[0] == 0))

    def _marks(self) -> dict[str, Ints]:
        readings = self._table.readings
        columns = {kind: readings.columns.get(Form(kind)) for kind in formats.MARKS}
        found = {kind: between(c, *self._span).record for kind, c in columns.items() if c}
        return {kind: readings.line[records] for kind, records in found.items() if len(records)}


def _in_passes(keys: Floats) -> bool:
    """Whether steps repeat only because the counter makes whole passes, as epochs and restarts do.

    Workers' lines take turns, so their steps repeat before the counter gets to its end.
    """
    steps = np.diff(keys)
    again = np.flatnonzero(steps <= 0)
    return np.ptp(keys) == 0 or bool((keys[again + 1] == keys.min()).all() and steps.all())


def _most_at_once(labels: Floats, ranks: Floats) -> int:
    """How many of `ranks` print during one stretch of the log."""
    labels = labels[np.isin(labels, ranks)]
    first = np.unique(labels, return_index=True)[1]
    last = np.sort(len(labels) - 1 - np.unique(labels[::-1], return_index=True)[1])
    begun = np.arange(1, len(first) + 1)
    return int((begun - np.searchsorted(last, np.sort(first))).max(initial=0))


def _within_epochs(epoch: Floats, printers: int) -> Floats:
    """The end of each reading's share of its epoch, where only their order tells."""
    if printers > 1 or (epoch % 1).any():
        return epoch + 1
    starts = np.flatnonzero(np.diff(epoch, prepend=-np.inf))
    sizes = np.diff(starts, append=len(epoch))
    place = np.arange(len(epoch)) - np.repeat(starts, sizes) + 1
    x: Floats = epoch + place / np.repeat(sizes, sizes)
    return x
