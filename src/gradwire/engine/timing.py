"""Times the passes of the first steps for their tuner, and keeps a tuner for each trainable set."""

import time
from collections.abc import Container, Mapping, Sequence

from gradwire import compat
from gradwire.comm.exchange import Exchange
from gradwire.engine.clock import Clock
from gradwire.engine.table import Record
from gradwire.engine.tuner import Tuner

_TUNERS_KEPT = 8


class Timing:
    def __init__(
        self, exchange: Exchange, records: Sequence[Record], clock: Clock, priority: bool
    ) -> None:
        self._exchange, self._records = exchange, records
        self._clock, self._priority = clock, priority
        #: That of the latest round.
        self.tuner: Tuner | None = None
        self._tuners: dict[tuple[int, ...], Tuner] = {}
        self._gpu = next((r.spec.device for r in records if r.spec.device.type == "cuda"), None)
        self._stepped, self._worked = False, 0.0
        self._ready: dict[int, float] | None = None

    def note_step(self) -> None:
        self._clock.stepped_at, self._stepped = self._clock.now(), True

    def end_forward(self, needed: Mapping[int, float], unsynced: Container[int]) -> Tuner:
        """Returns the tuner of the coming round. `unsynced` tensors travel even if now frozen."""
        clock = self._clock
        stepped, self._stepped = self._stepped, False
        worked, self._worked = clock.worked - self._worked, clock.worked
        if self.tuner is not None and stepped and self._times_hold(self.tuner):
            self.tuner.time_forward(clock.now() - clock.stepped_at, worked, needed)
        with compat.unguarded():
            key = tuple(
                [r.index for r in self._records if r.param.requires_grad or r.index in unsynced]
            )
        tuner = self._tuners.pop(key, None)
        self.tuner = tuner = tuner or Tuner(self._exchange, self._records, key, self._priority)
        self._tuners[key] = tuner
        if len(self._tuners) > _TUNERS_KEPT:
            del self._tuners[next(iter(self._tuners))]
        clock.timed_device = self._gpu if tuner.calibrating else None
        return tuner

    def begin_backward(self, tuner: Tuner) -> None:
        self._ready = {} if self._times_hold(tuner) else None
        self._began = self._clock.now(), time.process_time()

    def note_gradient(self, index: int) -> None:
        if self._ready is not None:
            self._ready[index] = self._clock.now() - self._began[0]

    def end_backward(self, tuner: Tuner) -> None:
        if self._ready is not None:
            ready = {i: at for i, at in self._ready.items() if not self._records[i].late}
            seconds = self._clock.now() - self._began[0]
            tuner.time_backward(seconds, time.process_time() - self._began[1], ready)

    def _times_hold(self, tuner: Tuner) -> bool:
        """The host's clock says nothing of a GPU that it does not wait for."""
        return tuner.measuring and (self._gpu is None or self._clock.timed_device is not None)
