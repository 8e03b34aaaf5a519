"""Joins all ranks' times of the same steps, and gives their mean as a breakdown."""

import time
import weakref
from collections import deque
from collections.abc import Sequence
from statistics import fmean

from gradwire.health import remedies
from gradwire.health.breakdown import Breakdown, RankStep, Remedy
from gradwire.health.vitals import NONE, Times

_STEPS_KEPT = 16
# One step that takes this many times as long as any other holds a pause, such as a validation.
_PAUSE = 3


class Timesheet:
    """Its first times are those of rank `first`. If `compressible`, bf16 is among the remedies."""

    def __init__(self, first: int, *, compressible: bool) -> None:
        self._first, self._compressible = first, compressible
        #: The latest steps, each with all ranks' times.
        self.steps: deque[Sequence[Times]] = deque(maxlen=_STEPS_KEPT)
        #: The planner's remedies for the link, once it has been asked for them.
        self.planned: Sequence[Remedy] = ()
        self.updated_at = 0.0
        #: By step and rank. GPUs catch up at different rounds.
        self._partial: dict[int, dict[int, Times]] = {}
        _sheets.add(self)

    def hear(self, ranks: Sequence[Times]) -> None:
        for rank, times in enumerate(ranks):
            if times.step != NONE:
                (known := self._partial.setdefault(times.step, {}))[rank] = times
                if len(known) == len(ranks):
                    self.steps.append([known[each] for each in range(len(ranks))])
                    self.updated_at = time.perf_counter()
                    del self._partial[times.step]
        # A rank has given these steps up.
        for step in sorted(self._partial)[:-_STEPS_KEPT]:
            del self._partial[step]

    def breakdown(self) -> Breakdown | None:
        if not (steps := _without_a_pause(list(self.steps.copy()))):
            return None
        # The last rank to arrive waits for no other, so its times are the link's own.
        link = fmean(min(times.waited for times in ranks) for ranks in steps)
        transfer = fmean(min(times.transfer for times in ranks) for ranks in steps)
        rows = tuple(
            _mean(self._first + rank, own, link, transfer)
            for rank, own in enumerate(zip(*steps, strict=True))
        )
        found = remedies.predict(rows, transfer, self.planned, compressible=self._compressible)
        return Breakdown(
            timed_steps=len(steps), last_step=steps[-1][0].step, ranks=rows, remedies=found
        )


_sheets: "weakref.WeakSet[Timesheet]" = weakref.WeakSet()


def latest(since: float) -> Breakdown | None:
    """Of the models that had a step timed after this `perf_counter()`, the one that sends most."""
    found = filter(None, (each.breakdown() for each in list(_sheets) if each.updated_at > since))
    return max(found, key=lambda each: (each.ranks[0].bytes_sent, each.last_step), default=None)


def _without_a_pause(steps: list[Sequence[Times]]) -> list[Sequence[Times]]:
    lengths = [max(times.seconds for times in ranks) for ranks in steps]
    if len(steps) > 2 and max(lengths) > _PAUSE * sorted(lengths)[-2]:
        del steps[lengths.index(max(lengths))]
    return steps


def _mean(rank: int, steps: Sequence[Times], link: float, transfer: float) -> RankStep:
    mean = Times._make(map(fmean, zip(*steps, strict=True)))
    loading = fmean(max(0.0, times.early_input) + times.late_input for times in steps)
    told_apart = all(times.early_input != NONE for times in steps)
    overlap = max(0.0, 1 - mean.waited / transfer) if transfer and mean.bytes_sent else None
    return RankStep(
        rank=rank,
        input_seconds=round(loading, 6) if told_apart else None,
        forward_seconds=round(mean.forward + (0.0 if told_apart else loading), 6),
        backward_seconds=round(mean.backward, 6),
        update_seconds=round(mean.update, 6),
        link_wait_seconds=round(link, 6),
        rank_wait_seconds=round(max(0.0, mean.waited - link), 6),
        bytes_sent=round(mean.bytes_sent),
        overlap=None if overlap is None else round(overlap, 3),
    )
