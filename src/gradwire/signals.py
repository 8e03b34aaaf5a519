"""Keeps Python's signal handlers from running while gradwire changes its state.

Python runs a handler on the main thread between any two bytecodes. A handler that saves a
checkpoint, or that raises KeyboardInterrupt, would otherwise meet half an update. Blocking the
signal does not help, since another thread then receives it. So each handler is replaced, for as
long as a `Hold` lasts, by one that notes the signal for later.
"""

import _signal  # type: ignore[import-not-found]
import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable
from itertools import compress
from types import FrameType
from typing import Any, Self

Handler = Callable[[int, FrameType | None], Any]

# `signal.getsignal` makes an enum of each answer, which takes 30 times as long as `_signal`'s.
_NUMBERS = sorted(map(int, signal.valid_signals()))
# A second Ctrl-C gets through once the first has been held for this many seconds.
_INSISTENT_SECONDS = 2.0
_sigaction = ctypes.PyDLL(None).sigaction
_Action = ctypes.c_char * 256

_holds: set["Hold"] = set()
_replaced: list[tuple[int, "_Postponer"]] = []
_caught: dict[int, tuple[Handler, FrameType | None, float]] = {}


class Hold:
    """A context in which signal handlers wait. It does nothing on other threads than the main one.

    A long wait for other ranks lets them run, by `deliver`, unless some hold is `firm`.
    """

    def __init__(self, *, firm: bool = False) -> None:
        self.firm = firm

    def __enter__(self) -> Self:
        if _on_main_thread():
            try:
                _holds.add(self)
                if len(_holds) == 1:
                    _replace_handlers()
            except BaseException:
                self.release()
                raise
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        """End the hold. When the last one ends, the handlers of the signals that came run."""
        if self in _holds:
            _holds.remove(self)
            if not _holds and _on_main_thread():
                try:
                    _restore_handlers()
                finally:
                    deliver()


def deliver() -> None:
    """Run the handlers of the signals that have been held so far."""
    if _caught and _on_main_thread() and not any(hold.firm for hold in _holds):
        number = next(iter(_caught))
        handler, frame, _ = _caught.pop(number)
        try:
            handler(number, frame)
        finally:
            deliver()


class _Postponer:
    """Stands in for a handler. One that outlives its hold passes every signal straight on."""

    def __init__(self, handler: Handler) -> None:
        self.handler: Handler = handler.handler if isinstance(handler, _Postponer) else handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        since = _caught.setdefault(number, (self.handler, frame, now))[2]
        if not _holds or (number == signal.SIGINT and now - since > _INSISTENT_SECONDS):
            _caught.pop(number, None)
            self.handler(number, frame)


def _replace_handlers() -> None:
    for number in compress(_NUMBERS, map(callable, map(_signal.getsignal, _NUMBERS))):
        _replaced.append((number, postponer := _Postponer(_signal.getsignal(number))))
        _set_handler(number, postponer)


def _restore_handlers() -> None:
    while _replaced:
        number, postponer = _replaced.pop()
        if _signal.getsignal(number) is postponer:
            _set_handler(number, postponer.handler)


def _set_handler(number: int, handler: Handler) -> None:
    """Change Python's handler alone. The system's may be a library's, such as faulthandler's."""
    action = _Action()
    _sigaction(number, None, action)
    try:
        _signal.signal(number, handler)
    finally:
        _sigaction(number, action, None)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _forget() -> None:
    _holds.clear()
    _caught.clear()


os.register_at_fork(after_in_child=_forget)
