"""The time that training spends computing, as the planner and the live checks count it."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from enum import Enum, auto

import torch

from gradwire import devices, timeline
from gradwire.comm.link import Link


@dataclass(slots=True)
class Reading:
    """Seconds so far: of computing, and of work on landed gradients, the optimizer's included."""

    computed: float = 0.0
    worked: float = 0.0


#: A reading before all others.
START = Reading()


class Clock:
    """It stands still while a training thread waits for the link, or works on landed gradients.

    Training threads are those that run backward or `step()`. Any others only read.
    """

    def __init__(self, link: Link) -> None:
        self._link, self._threads = link, {threading.get_ident()}
        self._worked = 0.0
        #: Whether the planner wants readings in this step.
        self.measuring = False

    @property
    def in_training(self) -> bool:
        return threading.get_ident() in self._threads

    def note_training_thread(self) -> None:
        self._threads.add(threading.get_ident())

    def wait(self, done: Callable[[], object]) -> None:
        self._link.wait(done, counted=self.in_training)

    def host_seconds(self) -> float:
        return time.perf_counter() - self._link.waited - self._worked

    def read(self) -> Reading:
        """Its numbers hold only after `catch_up`."""
        return Reading(self.host_seconds(), self._worked) if self.measuring else START

    def catch_up(self) -> None:
        """Wait until the device has done what it has been given."""

    @contextmanager
    def working(self) -> Iterator[None]:
        started = self.host_seconds() if self.in_training else None
        try:
            with self._recorded(timeline.Phase.UPDATE):
                yield
        finally:
            self._worked += 0.0 if started is None else self.host_seconds() - started

    def _recorded(self, phase: timeline.Phase) -> AbstractContextManager[None]:
        return timeline.during(phase) if self.in_training else nullcontext()


class _State(Enum):
    COMPUTING = auto()
    WORKING = auto()
    WAITING = auto()


class DeviceClock(Clock):
    """The same by a GPU's events, since the host runs ahead of that.

    A wait counts for as long as it holds up the GPU: the host's for a peer, or the stream's for a
    transfer. The link's total grows as the events come to pass, about a step late.
    """

    def __init__(self, link: Link, device: torch.device) -> None:
        super().__init__(link)
        self._device, self._state, self._computed = device, _State.COMPUTING, 0.0
        #: Each event with the state that begins there, and any reading that it completes.
        self._log: deque[tuple[devices.Event, _State, Reading | None]] = deque()
        self._counted = devices.Event(device, timed=True), self._state
        self._counting = threading.Lock()
        link.waiting = lambda: self._during(_State.WAITING)

    def read(self) -> Reading:
        if not self.measuring:
            return START
        self._mark(reading := Reading())
        return reading

    def catch_up(self) -> None:
        for event in [*(event for event, _, _ in self._log.copy()), devices.Event(self._device)]:
            event.wait()
        self._count()

    def working(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return self._during(_State.WORKING)

    @contextmanager
    def _during(self, state: _State) -> Iterator[None]:
        recorded = self._recorded(
            timeline.Phase.UPDATE if state is _State.WORKING else timeline.Phase.WAIT
        )
        # Only the planner tells work from computing.
        if not self.in_training or (state is _State.WORKING and not self.measuring):
            with recorded:
                yield
            return
        before, self._state = self._state, state
        try:
            self._mark()
            with recorded:
                yield
        finally:
            self._state = before
            self._mark()

    def _mark(self, reading: Reading | None = None) -> None:
        self._count()
        self._log.append((devices.Event(self._device, timed=True), self._state, reading))

    def _count(self) -> None:
        """Add up the times between the events that have passed."""
        if not self._counting.acquire(blocking=False):
            return
        try:
            while self._log and self._counted[0].done and self._log[0][0].done:
                (last, state), (event, following, reading) = self._counted, self._log.popleft()
                self._counted, seconds = (event, following), max(0.0, event.seconds_since(last))
                self._computed += seconds * (state is _State.COMPUTING)
                self._worked += seconds * (state is _State.WORKING)
                self._link.waited += seconds * (state is _State.WAITING)
                if reading is not None:
                    reading.computed, reading.worked = self._computed, self._worked
        finally:
            self._counting.release()


def for_device(link: Link, device: torch.device) -> Clock:
    return DeviceClock(link, device) if devices.has_streams(device) else Clock(link)
