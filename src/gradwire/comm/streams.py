"""A queue of device work that runs beside training. Tests put a simulated one in its place."""

from collections.abc import Callable

import torch
from torch import Tensor

#: Orders the calling thread's later work on the device after some work on a side stream.
Join = Callable[[], None]


class SideStream:
    """The CPU has no streams, so there the work runs at once."""

    def run(self, work: Callable[[], None]) -> Join:
        """Enqueue `work` after this stream's earlier work, and after the caller's so far."""
        work()
        return lambda: None

    def adopt(self, buffer: Tensor) -> None:
        """Keep a freed buffer's memory from reuse until this stream is done with it."""


class _CudaStream(SideStream):
    """Neither `run` nor a join makes the host wait."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def run(self, work: Callable[[], None]) -> Join:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            work()
        done = self._stream.record_event()
        return lambda: torch.cuda.current_stream(self._device).wait_event(done)

    def adopt(self, buffer: Tensor) -> None:
        buffer.record_stream(self._stream)


def open_stream(device: torch.device) -> SideStream:
    return _CudaStream(device) if device.type == "cuda" else SideStream()
