"""Times some of this rank's steps, and says what each part of them was spent on."""

from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Protocol

import torch

from gradwire.health.vitals import NONE, Times
from gradwire.timeline import Phase, Recording, Span

# Nothing overlaps while the planner times the link, so the step after that has no pulls to await.
_FIRST_STEP = 5
#: Its times ride on the next roll call, which is read in the step after that.
LEAST_STEPS = _FIRST_STEP + 2
# The share of the steps that is timed: up to this step, and after it.
_EARLY_STEPS, _EARLY_SHARE, _LATER_SHARE = 24, 1 / 4, 1 / 8
_GOLDEN = (5**0.5 - 1) / 2
# A loss's forward takes at most this many times as long as its backward.
_LOSS_FORWARD = 2
_BACKWARD = Phase.LOSS_BACKWARD, Phase.BACKWARD


class Sender(Protocol):
    bytes_sent: int


def is_timed(step: int) -> bool:
    """The same on all ranks. A fixed period could always miss a loader that stalls in turns."""
    share = _EARLY_SHARE if step <= _EARLY_STEPS else _LATER_SHARE
    return step >= _FIRST_STEP and (step - _FIRST_STEP) * _GOLDEN % 1 < share


class StepTimer:
    """A step lasts from the end of one `step()` to the end of the next."""

    def __init__(self, device: torch.device, senders: Sequence[Sender]) -> None:
        self._device = device
        #: The step that has begun last.
        self._step = 0
        #: Those whose bytes count.
        self.senders = set(senders)
        self._running: tuple[Recording, int] | None = None
        #: Each with its step and its bytes, until a GPU has caught up.
        self._finished: deque[tuple[Recording, int, int]] = deque(maxlen=4)

    def begin_step(self, step: int) -> None:
        if step > self._step:
            self._step = step
            if is_timed(step):
                self._running = Recording(self._device), self._sent()

    def end_step(self, step: int) -> None:
        """Of several optimizers, the first to reach a step's number ends that step."""
        if step >= self._step and self._running is not None:
            (recording, sent_before), self._running = self._running, None
            recording.finish()
            if not recording.cancelled:
                self._finished.append((recording, step, self._sent() - sent_before))

    def pause(self) -> None:
        """Give up the step that is being timed."""
        if (running := self._running) is not None:
            running[0].cancel()

    def take(self) -> Times:
        """The earliest step whose times are known and have not been taken. It never waits."""
        if not (self._finished and self._finished[0][0].done):
            return Times()
        recording, step, sent = self._finished.popleft()
        times = split(recording.spans(), saw_forward=recording.saw_training)
        return times._replace(step=step, transfer=recording.transfer_seconds(), bytes_sent=sent)

    def _sent(self) -> int:
        return sum(sender.bytes_sent for sender in self.senders)


def split(spans: Sequence[Span], *, saw_forward: bool) -> Times:
    """Give the script's own time to a part of the step, by what comes before and after it.

    Unless the model's forward was seen, that cannot be told from input.
    """
    totals = defaultdict[str, Any](float)
    nested = {Phase.WAIT: "waited", Phase.UPDATE: "update"}
    outer: list[Span] = []
    for phase, seconds in spans:
        if phase in nested:
            totals[nested[phase]] += seconds
        elif outer and outer[-1].phase is phase:
            outer[-1] = Span(phase, outer[-1].seconds + seconds)
        else:
            outer.append(Span(phase, seconds))
    for at, (first, second) in enumerate(pairwise(span.phase for span in outer[1:]), start=1):
        # A batch that is loaded before `step(closure)` is input like any other.
        if (outer[at - 1].phase, first, second) == (Phase.SCRIPT, Phase.STEP, Phase.FORWARD):
            outer[at] = Span(Phase.FORWARD, outer[at].seconds)
    ends = [Span(Phase.STEP, 0.0)]
    for before, span, after in zip(ends + outer, outer, outer[1:] + ends, strict=False):
        for name, seconds in _shares(before.phase, span, after).items():
            totals[name] += seconds
    if not saw_forward:
        totals["forward"] += totals.pop("early_input", 0) + totals.pop("late_input", 0)
        totals["early_input"] = NONE
    return Times()._replace(**totals)


def _shares(before: Phase, span: Span, after: Span) -> dict[str, float]:
    phase, seconds = span
    if phase is Phase.FORWARD or before is after.phase is Phase.FORWARD:
        return {"forward": seconds}
    if phase in _BACKWARD:
        return {"backward": seconds}
    if after.phase is Phase.LOSS_BACKWARD:
        # The loss is computed here, and some scripts also load their next batch.
        loss = seconds if phase is Phase.STEP else min(seconds, _LOSS_FORWARD * after.seconds)
        return {"forward": loss, "late_input": seconds - loss}
    if phase is Phase.SCRIPT and after.phase is Phase.FORWARD:
        return {"early_input": seconds}
    # This includes clipping, before `step()`.
    return {"update": seconds}
