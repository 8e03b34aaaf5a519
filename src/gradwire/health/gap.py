"""Times the pause from `step()` to the model's next forward, in which the loader runs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from gradwire import compat, devices
from gradwire.compat import calls
from gradwire.health.vitals import NONE


class Gap:
    """On a GPU, the pause is that of the device. Elsewhere `clock` times it."""

    def __init__(
        self, modules: Sequence[nn.Module], clock: Callable[[], float], device: torch.device
    ) -> None:
        self._modules, self._clock, self._device = modules, clock, device
        self._by_events = devices.has_streams(device)
        #: The module that ended the last pause. While none is known, all are tapped.
        self._first: nn.Module | None = None
        self._tapped: Sequence[nn.Module] = ()
        self._marks: list[Any] = []

    def start(self) -> None:
        self.stop()
        self._tapped = self._modules if self._first is None else [self._first]
        self._first, self._marks = None, [self._mark()]
        for module in self._tapped:
            calls.tap(module, self.hear)

    def stop(self) -> None:
        tapped, self._tapped = self._tapped, ()
        for module in tapped:
            calls.untap(module, self.hear)

    @compat.untraced
    def hear(self, module: nn.Module, _: object) -> None:
        if self._tapped:
            self._first = module
            self._marks.append(self._mark())
            self.stop()

    def take(self) -> float:
        """The last pause, once, or NONE."""
        self.stop()
        if len(self._marks) < 2 or (self._by_events and not all(e.done for e in self._marks)):
            return NONE
        (start, end, *_), self._marks = self._marks, []
        return float(end.seconds_since(start) if self._by_events else end - start)

    def _mark(self) -> Any:
        return devices.Event(self._device, timed=True) if self._by_events else self._clock()
