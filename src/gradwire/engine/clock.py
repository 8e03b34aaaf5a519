"""The time that training spends computing, as the planner and the live checks count it."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from gradwire.comm.link import Link


class Clock:
    """It stands still while a training thread waits for the link, or works on landed gradients.

    Training threads are those that run backward or `step()`. Any others only read.
    """

    def __init__(self, link: Link) -> None:
        self._link, self._threads = link, {threading.get_ident()}
        #: Seconds spent on landed gradients, the optimizer's included.
        self.worked = 0.0
        #: The reading at the end of the last `step()`.
        self.stepped_at = 0.0
        #: A CUDA device to wait for before each reading, while times are being measured.
        self.timed_device: torch.device | None = None

    @property
    def in_training(self) -> bool:
        return threading.get_ident() in self._threads

    def note_training_thread(self) -> None:
        self._threads.add(threading.get_ident())

    def now(self) -> float:
        if self.timed_device is not None:
            torch.cuda.synchronize(self.timed_device)
        return time.perf_counter() - self._link.waited - self.worked

    def wait(self, done: Callable[[], object]) -> None:
        self._link.wait(done, counted=self.in_training)

    @contextmanager
    def working(self) -> Iterator[None]:
        started = self.now() if self.in_training else None
        try:
            yield
        finally:
            self.worked += 0.0 if started is None else self.now() - started
