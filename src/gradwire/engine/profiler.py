"""The step profiler: when each gradient is ready, and when each weight is first needed.

The engine feeds it the first steps of training, and `gradwire predict` the steps of one worker.
"""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence

import numpy as np

from gradwire.engine.layout import describe
from gradwire.engine.table import Record
from gradwire.plan.planner import Workload
from gradwire.plan.simulation import Pace

#: The least share of the transfers' processor time that training loses. Even with cores to spare,
#: transfers take the GIL from it.
LEAST_CONTENTION = 0.2

#: Lists of numbers by name. Of each number, a plan must allow for the highest over all ranks.
Times = Mapping[str, Sequence[float]]


class Profiler:
    """Keeps the last `kept` samples of each time. All times are seconds of computing."""

    def __init__(self, records: Sequence[Record], kept: int) -> None:
        self._records = records
        #: A sample of "ready" or "needed" has one number for each record.
        self._samples: defaultdict[str, deque[float | list[float]]] = defaultdict(
            lambda: deque(maxlen=kept)
        )

    def time_forward(
        self, forward: float, update: float, needed: Mapping[int, float] | None
    ) -> None:
        """`needed` has the time of each weight's first read, or is None if none was watched."""
        self._samples["forward"].append(forward)
        self._samples["update"].append(update)
        if needed is not None:
            self._samples["needed"].append([needed.get(r.index, forward) for r in self._records])

    def time_backward(
        self, backward: float, ready: Mapping[int, float], busy: float | None
    ) -> None:
        """`ready` has the time of each gradient that could leave before backward ended.

        `busy` is the share of the cores that computing used, or None if transfers ran beside it.
        """
        self._samples["backward"].append(backward)
        self._samples["ready"].append([ready.get(r.index, backward) for r in self._records])
        if busy is not None:
            self._samples["busy"].append(busy)

    def medians(self) -> Times:
        """A reduce waits for the latest gradient, and a gather is wanted by the earliest read."""
        count = len(self._records)
        return {
            "ready": self._median("ready", count),
            "minus_needed": [-each for each in self._median("needed", count)],
            "pace": [self._median(name)[0] for name in ("backward", "forward", "update", "busy")],
        }

    def workload(self, times: Times, *, clipped: bool = False) -> Workload:
        """The step as the planner sees it, from the `medians` of one rank or of the slowest."""
        backward, forward, update, busy = times["pace"]
        tensors = zip(self._records, times["ready"], times["minus_needed"], strict=True)
        return Workload(
            tuple(
                describe(record, ready, -minus_needed) for record, ready, minus_needed in tensors
            ),
            Pace(backward, forward, update, clipped, min(1.0, max(LEAST_CONTENTION, busy))),
        )

    def _median(self, name: str, count: int = 1) -> list[float]:
        samples = self._samples[name] or [[0.0] * count]
        return list(map(float, np.median(np.reshape(samples, (len(samples), count)), axis=0)))
