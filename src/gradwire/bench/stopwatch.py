"""Times of steps, by the device's own clock."""

import time

import torch


class Stopwatch:
    """On a GPU it records events, since a wait would stall the next step's launches."""

    def __init__(self, device: str) -> None:
        self._on_gpu = device == "cuda"
        self._times: list[float] = []
        self._events: list[torch.cuda.Event] = []
        self.lap()

    def lap(self) -> None:
        if self._on_gpu:
            self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[-1].record()
        else:
            self._times.append(time.perf_counter())

    def read(self) -> list[float]:
        """Seconds from the start to each lap, once the device is idle."""
        if not self._on_gpu:
            return [at - self._times[0] for at in self._times[1:]]
        torch.cuda.synchronize()
        return [self._events[0].elapsed_time(event) / 1e3 for event in self._events[1:]]
