"""Records what the training thread does during one step: forward, backward, update or a wait.

A recording covers the whole process, so the pass of a teacher or of a GAN's other network is not
mistaken for loading. While none runs, torch is unpatched and `during` does nothing.

On a GPU, marks are events on its stream. So a phase lasts for as long as it occupies or holds up
the GPU, and the host never waits for a mark.
"""

import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from enum import Enum, auto
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradwire import compat, devices
from gradwire.compat import passes
from gradwire.compat.patches import Patch

# Beyond this many, the script is not in a training step: it evaluates, or has finished.
_MOST_MARKS = 8192
_MOST_OUTPUTS = 8
_NOTHING = nullcontext()

Stamp = float | devices.Event


class Phase(Enum):
    #: The script's own code, outside all the others.
    SCRIPT = auto()
    FORWARD = auto()
    #: The start of a backward pass, until it reaches the output of a module.
    LOSS_BACKWARD = auto()
    BACKWARD = auto()
    #: Inside an optimizer's `step()`, which may run a closure.
    STEP = auto()
    #: Work on gradients that have landed, which a later forward may set off.
    UPDATE = auto()
    WAIT = auto()


_BACKWARD = Phase.LOSS_BACKWARD, Phase.BACKWARD


class Span(NamedTuple):
    phase: Phase
    seconds: float


class Recording:
    """It runs from its creation until `finish` or `cancel`."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._by_events = device, devices.has_streams(device)
        self._thread, self._pid = threading.get_ident(), os.getpid()
        self._stack = [Phase.SCRIPT]
        self._marks: list[tuple[Stamp, Phase]] = []
        self._transfers: list[tuple[Stamp, Stamp]] = []
        #: Whether it has seen a module's call that backward then went through.
        self.saw_training = False
        self.cancelled = False
        self._release = [_PATCH.hold()]
        _running.append(self)
        self._mark()

    @property
    def done(self) -> bool:
        """Whether it has finished, and a GPU has passed all its marks."""
        stamps = [*(stamp for stamp, _ in self._marks), *(end for _, end in self._transfers)]
        return not self._release and all(isinstance(s, float) or s.done for s in reversed(stamps))

    def finish(self) -> None:
        self._mark()
        self._stop()

    def cancel(self) -> None:
        self.cancelled = True
        self._stop()

    def spans(self) -> list[Span]:
        """It must be `done`, here and for `transfer_seconds`."""
        return [Span(phase, _between(a, b)) for (a, phase), (b, _) in pairwise(self._marks)]

    def transfer_seconds(self) -> float:
        """For how long any transfer was in flight. Threads overlap, and one stream does not."""
        on_stream = on_host = reached = 0.0
        hosts = []
        for start, end in list(self._transfers):
            if isinstance(start, float) and isinstance(end, float):
                hosts.append((start, end))
            else:
                on_stream += _between(start, end)
        for start, end in sorted(hosts):
            on_host, reached = on_host + max(0.0, end - max(start, reached)), max(reached, end)
        return max(on_stream, on_host)

    def _enter(self, phase: Phase) -> int | None:
        """Returns the depth to go back to, or None if this changes nothing."""
        in_backward = any(each in _BACKWARD for each in self._stack)
        # For a GPU, autograd runs the hooks of backward on a thread of its own.
        own = threading.get_ident() == self._thread
        if phase in (Phase.WAIT, Phase.UPDATE):
            counts = own or in_backward
        else:
            counts = own and not in_backward
        if not counts or phase is self._stack[-1]:
            return None
        self._stack.append(phase)
        self._mark()
        return len(self._stack) - 1

    def _leave(self, depth: int) -> None:
        del self._stack[depth:]
        self._mark()

    def _reach_output(self) -> None:
        self.saw_training = True
        if self._stack[-1] is Phase.LOSS_BACKWARD:
            self._stack[-1] = Phase.BACKWARD
            self._mark()

    def _mark(self) -> None:
        if not self._release:
            return
        # A forked loader must not touch the GPU, and an event in a CUDA graph has no time.
        if len(self._marks) >= _MOST_MARKS or os.getpid() != self._pid or self._capturing():
            return self.cancel()
        now = devices.Event(self._device, timed=True) if self._by_events else time.perf_counter()
        return self._marks.append((now, self._stack[-1]))

    def _capturing(self) -> bool:
        return self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def _stop(self) -> None:
        """Any thread may call it, and only the first call counts."""
        try:
            release = self._release.pop()
        except IndexError:
            return
        _running.remove(self)
        release()


_running: list[Recording] = []


class _During:
    def __init__(self, phase: Phase) -> None:
        self._phase = phase

    @compat.untraced
    def __enter__(self) -> None:
        self._depths = [(each, each._enter(self._phase)) for each in _running.copy()]

    @compat.untraced
    def __exit__(self, *_: object) -> None:
        for recording, depth in self._depths:
            if depth is not None:
                recording._leave(depth)


@compat.untraced
def during(phase: Phase) -> AbstractContextManager[None]:
    return _During(phase) if _running else _NOTHING


def note_transfer(started: float) -> None:
    """A transfer that began at this `perf_counter()` has ended. Any thread may call it."""
    for recording in _running.copy():
        if len(recording._transfers) < _MOST_MARKS:
            recording._transfers.append((started, time.perf_counter()))


def as_transfer(enqueue: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """`enqueue`, with what it gives the caller's stream timed as a transfer."""
    recordings = [each for each in _running.copy() if each._by_events]

    def timed() -> None:
        start = devices.Event(device, timed=True)
        enqueue()
        span = start, devices.Event(device, timed=True)
        for recording in recordings:
            recording._transfers.append(span)

    return timed if recordings and devices.has_streams(device) else enqueue


def _between(start: Any, end: Any) -> float:
    return max(0.0, float(end - start if isinstance(end, float) else end.seconds_since(start)))


@compat.untraced
def _begins_forward(module: nn.Module) -> bool:
    """A module without parameters, such as an augmentation or a loss, is no model."""
    for recording in _running:
        if recording._stack[-1] in (Phase.SCRIPT, Phase.STEP):
            return next(module.parameters(), None) is not None
    return False


@compat.untraced
def _watch_outputs(output: object) -> None:
    if isinstance(output, Mapping):
        output = list(output.values())
    for each in output[:_MOST_OUTPUTS] if isinstance(output, tuple | list) else [output]:
        if type(each) is Tensor and each.grad_fn is not None:
            each.grad_fn.register_prehook(_reach_output)


@compat.untraced
def _reach_output(_: object) -> None:
    for recording in _running.copy():
        recording._reach_output()


def _around_call(call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if not _begins_forward(module):
        return call(module, *args, **kwargs)
    with during(Phase.FORWARD):
        output = call(module, *args, **kwargs)
        _watch_outputs(output)
    return output


def _around_backward(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with during(Phase.LOSS_BACKWARD):
        return run(*args, **kwargs)


compat.untraced(_around_call, callees=False)
compat.untraced(_around_backward, callees=False)
_PATCH = Patch(lambda: passes.intercepted(_around_call, _around_backward))
