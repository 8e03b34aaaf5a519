"""Has all ranks save, or stop, after the same step, though signals and clocks differ by rank."""

import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, Self

from gradwire.comm import team

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class Call(NamedTuple):
    """The number of a signal that some rank got, or 0; and whether it is time to save."""

    signal: int
    due: bool


class Alarm:
    """Catches SIGTERM, SIGUSR1 and a first Ctrl-C, and rings every `seconds` unless that is 0."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._rang = seconds, time.monotonic()
        self._signal = 0
        self._vote: Callable[[], list[int]] | None = None
        self._handlers: dict[signal.Signals, Any] = {}

    @property
    def own_signal(self) -> int:
        """The signal that this rank itself has got, or 0."""
        return self._signal

    def __enter__(self) -> Self:
        self._vote = None
        if threading.current_thread() is threading.main_thread():
            heard = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
            self._handlers = {number: signal.signal(number, self._note) for number in heard}
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if kind is None and self._vote is not None:
            self._vote()

    def poll(self) -> Call:
        """What the ranks had to say at the previous poll, which has long arrived. Collective."""
        number, due = (0, 0) if self._vote is None else self._vote()
        if due:
            self.saved()
        ringing = 0 < self._seconds <= time.monotonic() - self._rang
        self._vote = None if number else team.start_highest([self._signal, int(ringing)])
        return Call(number, bool(due))

    def saved(self) -> None:
        """Start the interval again."""
        self._rang = time.monotonic()

    def _note(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and self._signal:
            raise KeyboardInterrupt
        self._signal = number
