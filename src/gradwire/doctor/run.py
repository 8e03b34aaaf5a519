"""One training run, as the rules and reports see it, whatever it was read from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from gradwire.doctor.failures import Failure
from gradwire.findings import Finding
from gradwire.health.breakdown import Breakdown

Floats = NDArray[np.float64]
Ints = NDArray[np.integer[Any]]

#: Longer curves are thinned to this many medians, so that rules and plots take constant time.
_MOST_POINTS = 2000


@dataclass(frozen=True)
class Series:
    """The values of one quantity, in the order printed. NaN stands for a missing counter."""

    #: As in "train_loss", and as the log spells it.
    name: str
    label: str
    value: Floats
    line: Ints
    #: The run's progress, in `Run.unit`. Workers that report the same step share it.
    x: Floats
    epoch: Floats
    step: Floats
    worker: Floats
    #: Whether several workers print it.
    shared: bool = False
    #: Whether it comes from a progress bar, which repeats and smooths values.
    from_bar: bool = False
    #: Each worker's file, where the run was joined from several.
    files: Mapping[int, str] = field(default_factory=dict)

    @property
    def title(self) -> str:
        if self.name == "lr":
            return "learning rate"
        words = self.name.replace("val_", "validation_").replace("train_", "training_")
        return words.replace("_per_sec", "/s").replace("_", " ").replace("map", "mAP")

    def show(self, value: float) -> str:
        """A value as a person would write it."""
        if self.name.endswith(("accuracy", "map")):
            return f"{100 * value:.3g}%" if value < 0.9995 else "100%"
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"

    def where(self, index: int) -> str:
        counters = (("epoch", self.epoch[index]), ("step", self.step[index]))
        said = [f"{name} {value:,.10g}" for name, value in counters if np.isfinite(value)]
        file = f" of {self.files[int(self.worker[index])]}" if self.files else ""
        return ", ".join([*said, f"line {self.line[index]:,}{file}"])

    def cite(self, index: int) -> str:
        return f"{self.show(self.value[index])} ({self.where(index)})"

    @cached_property
    def groups(self) -> tuple[Ints, Ints]:
        """The indices of finite values by progress, and where each step's workers begin."""
        finite = np.flatnonzero(np.isfinite(self.value))
        if not self.shared:
            return finite, np.arange(len(finite))
        order = finite[np.argsort(self.x[finite], kind="stable")]
        return order, np.flatnonzero(np.diff(self.x[order], prepend=-np.inf))

    @cached_property
    def curve(self) -> "Curve":
        """The finite values, as one mean over the workers for each step."""
        order, starts = self.groups
        if not len(order):
            return Curve(self, np.empty(0), np.empty(0), order)
        value = np.add.reduceat(self.value[order], starts) / np.diff(starts, append=len(order))
        index = order[starts]
        if (block := -(-len(value) // _MOST_POINTS)) > 1:
            # The first and last values stay as they are, since rules ask for them.
            inner = np.arange(1, 1 + (len(value) - 2) // block * block).reshape(-1, block)
            middle = np.argpartition(value[inner], block // 2, axis=1)[:, block // 2]
            kept = np.concatenate([[0], inner[:, 0] + middle, [len(value) - 1]])
            value, index = value[kept], index[kept]
        return Curve(self, self.x[index], value, index)


@dataclass(frozen=True)
class Curve:
    """A series as the rules use it: finite, with one point a step, and of bounded length."""

    series: Series
    x: Floats
    value: Floats
    #: For each point, one of the printed values behind it.
    index: Ints

    def __len__(self) -> int:
        return len(self.value)

    def cite(self, point: int) -> str:
        return self.series.cite(int(self.index[point]))

    def where(self, point: int) -> str:
        return self.series.where(int(self.index[point]))


#: Whether an error ended the run. It is doubtful where the log stops too soon after it to tell.
Consequence = Literal["fatal", "doubtful", "survived"]


@dataclass(frozen=True, kw_only=True)
class ErrorLine:
    """A line that reports a failure."""

    failure: Failure
    line: int
    #: The number of the first record after it.
    record: int
    text: str
    rank: int | None
    #: Its time of day, if the line has one.
    seconds: float | None
    #: Whether it ends a traceback; is logged as a warning; says that the tool deals with it.
    raised: bool
    warning: bool
    handled: bool
    outcome: Consequence = "fatal"
    readings_before: int = 0
    #: Its file, where the run was joined from several.
    file: str = ""


@dataclass(frozen=True)
class Run:
    """The series, settings and errors of one training run."""

    source: str
    format: str
    #: Accuracies are fractions; times are in seconds, memory in bytes and energy in joules.
    series: dict[str, Series]
    #: What `Series.x` counts: "step", "epoch", or "reading" where the log has no counter.
    unit: str = "reading"
    workers: int = 1
    #: Whether the tool prints the training loss as a mean over its workers.
    averaged: bool = False
    #: Whether the log shows the run's first steps.
    from_start: bool = False
    #: How much of the run the log spans. 0 where it does not say.
    epochs: float = 0.0
    steps: float = 0.0
    #: A class count that the log or its folder states.
    classes: int | None = None
    #: The share of the most frequent class, if that is stated.
    majority_share: float | None = None
    #: The stated length of the warm-up. 0 where there is none.
    warmup_steps: float = 0.0
    warmup_epochs: float = 0.0
    #: The ranks that its lines are labelled with.
    ranks: tuple[int, ...] = ()
    #: The files that it was joined from, if there are several.
    files: tuple[str, ...] = ()
    #: Losses other than the main one, such as `loss_bbox`.
    other_losses: tuple[Series, ...] = ()
    events: tuple[ErrorLine, ...] = ()
    #: The lines of each kind in `formats.MARKS`.
    marks: Mapping[str, Ints] = field(default_factory=dict)
    #: What gradwire's live checks found while it ran.
    reported: tuple[Finding, ...] = ()
    #: Where the time of its last steps went, if gradwire stored that.
    breakdown: Breakdown | None = None
    #: The share of the readings that was kept, which is less than 1 in a very long log.
    kept: float = 1.0
    #: What was not read, in words.
    gaps: tuple[str, ...] = field(default=())

    def curve(self, *names: str, least: int = 1) -> Curve | None:
        """The curve of the first of `names` that has at least `least` points."""
        curves = (self.series[name].curve for name in names if name in self.series)
        return next((curve for curve in curves if len(curve) >= least), None)

    @property
    def lines(self) -> tuple[int, int]:
        """The first and the last line with a reading, or with an error if it has no reading."""
        spans = [(int(s.line.min()), int(s.line.max())) for s in self.series.values()]
        spans = spans or [(event.line, event.line) for event in self.events] or [(0, 0)]
        return min(first for first, _ in spans), max(last for _, last in spans)
