"""Times the passes of the first steps for their tuner, and keeps a tuner for each trainable set."""

import time
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from gradwire import compat
from gradwire.comm.exchange import Exchange
from gradwire.engine.clock import START, Clock, DeviceClock, Reading
from gradwire.engine.round import Round
from gradwire.engine.table import Record
from gradwire.engine.tuner import Tuner

_TUNERS_KEPT = 8


class _Forward(NamedTuple):
    """From a step to the next backward pass. `earlier` is the start of the pass before."""

    tuner: Tuner
    earlier: Reading
    start: Reading
    needed: Mapping[int, Reading]


class Timing:
    def __init__(
        self, exchange: Exchange, records: Sequence[Record], clock: Clock, priority: bool
    ) -> None:
        self._exchange, self._records = exchange, records
        self._clock, self._priority = clock, priority
        # A GPU leaves the processor to the transfers, and threads that wait for one spin.
        self._on_processor = not isinstance(clock, DeviceClock)
        #: That of the latest round.
        self.tuner: Tuner | None = None
        self._tuners: dict[tuple[int, ...], Tuner] = {}
        self._stepped: Reading | None = None
        self._forward: _Forward | None = None
        self._began = self._ended = START
        self._ready: dict[int, Reading] = {}

    def note_step(self) -> None:
        self._stepped = self._clock.read()

    def end_forward(self, needed: Mapping[int, Reading], unsynced: Container[int]) -> Tuner:
        """Returns the tuner of the coming round. `unsynced` tensors travel even if now frozen."""
        stepped, self._stepped, self._forward = self._stepped, None, None
        with compat.unguarded():
            key = tuple(
                [r.index for r in self._records if r.param.requires_grad or r.index in unsynced]
            )
        before = self.tuner
        if before is not None and stepped is not None and before.measuring:
            self._forward = _Forward(before, self._began, stepped, dict(needed))
        tuner = self._tuners.pop(key, None)
        self.tuner = tuner = tuner or Tuner(self._exchange, self._records, key, self._priority)
        self._tuners[key] = tuner
        if len(self._tuners) > _TUNERS_KEPT:
            del self._tuners[next(iter(self._tuners))]
        self._clock.measuring = tuner.measuring or self._forward is not None
        self._forward_end = self._clock.read()
        return tuner

    def begin_backward(self) -> None:
        self._ready, self._began, self._processor = {}, self._clock.read(), time.process_time()

    def note_gradient(self, index: int) -> None:
        if self._clock.measuring and not self._exchange.holding:
            self._ready[index] = self._clock.read()

    def end_backward(self, tuner: Tuner) -> None:
        self._ended, self._processor = self._clock.read(), time.process_time() - self._processor
        if tuner.calibrating:
            self._clock.catch_up()
            self._sent_at = time.perf_counter(), time.process_time()

    def report(self, tuner: Tuner, round: Round) -> None:
        """Give the tuners their samples, once all of a round has been sent."""
        if not self._clock.measuring:
            return
        if tuner.calibrating:
            round.wait(round.buckets)
            self._exchange.join_all()
        self._clock.catch_up()
        if tuner.calibrating:
            effort = 0.0 if self._exchange.on_stream else time.process_time() - self._sent_at[1]
            tuner.time_link(time.perf_counter() - self._sent_at[0], effort)
        if (forward := self._forward) is not None:
            start, end = forward.start.computed, self._forward_end
            needed = {index: max(0.0, at.computed - start) for index, at in forward.needed.items()}
            update = end.worked - forward.earlier.worked
            forward.tuner.time_forward(end.computed - start, update, needed)
        if tuner.measuring:
            start, records = self._began.computed, self._records
            ready = {i: at.computed - start for i, at in self._ready.items() if not records[i].late}
            processor = self._processor if self._on_processor else 0.0
            tuner.time_backward(self._ended.computed - start, processor, ready)
