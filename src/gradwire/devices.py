"""What gradwire asks of a GPU: streams, events, and copies for which the host need not wait.

The host enqueues work, and runs ahead of the device. Only the methods named `wait` block it. The
CPU has no streams, so there all work has happened by the time that a call returns.

Streams and events come from the module of the tensor's device, such as `torch.cuda`. The tests
run the same code on a simulated device.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gradwire import compat

HOST = torch.device("cpu")


@cache
def _module(device: torch.device) -> Any:
    module = None if device.type == "cpu" else getattr(torch, device.type, None)
    return module if hasattr(module, "current_stream") else None


def has_streams(device: torch.device) -> bool:
    return _module(device) is not None


def home(devices: Iterable[torch.device]) -> torch.device:
    """Where to keep numbers that concern tensors on `devices`: the first GPU, or else the host."""
    return next(filter(has_streams, devices), HOST)


class Event:
    """The point that the caller's stream has been given work up to."""

    def __init__(self, device: torch.device, *, timed: bool = False) -> None:
        self._device, self._event = device, None
        if (module := _module(device)) is not None:
            self._stream = module.current_stream(device)
            # A blocking event lets a waiting thread sleep. Otherwise it spins.
            self._event = module.Event(enable_timing=timed, blocking=True)
            self._event.record(self._stream)

    @property
    def done(self) -> bool:
        return self._event is None or bool(self._event.query())

    def join(self) -> None:
        """Order the later work of the caller's stream after this point."""
        if self._event is not None:
            stream = _module(self._device).current_stream(self._device)
            if stream != self._stream:
                stream.wait_event(self._event)

    def wait(self) -> None:
        if self._event is not None and not self.done:
            self._event.synchronize()

    def seconds_since(self, earlier: "Event") -> float:
        """Both must be `timed`, and done."""
        assert earlier._event is not None
        return float(earlier._event.elapsed_time(self._event)) / 1e3


class Stream:
    """A queue of work on a device."""

    def __init__(self, device: torch.device, stream: Any) -> None:
        self.device, self._stream = device, stream

    @staticmethod
    def current(device: torch.device) -> "Stream":
        module = _module(device)
        return Stream(device, module and module.current_stream(device))

    @staticmethod
    def new(device: torch.device, *, urgent: bool = False) -> "Stream":
        module = _module(device)
        return Stream(device, module and module.Stream(device, priority=-1 if urgent else 0))

    def entered(self) -> AbstractContextManager[object]:
        """Make it the caller's stream."""
        return nullcontext() if self._stream is None else _module(self.device).stream(self._stream)

    def run(self, work: Callable[[], object], *, after_caller: bool = True) -> Event:
        """Enqueue `work`, after what the caller's stream has been given so far."""
        given = Event(self.device) if after_caller else None
        with self.entered():
            if given is not None:
                given.join()
            work()
            return Event(self.device)

    def join(self) -> None:
        """Order the later work of the caller's stream after what this one has been given."""
        if self._stream != Stream.current(self.device)._stream:
            self.run(lambda: None, after_caller=False).join()

    def adopt(self, tensor: Tensor) -> Tensor:
        """Once `tensor` is freed, keep its memory from reuse until this stream is done with it."""
        if self._stream is not None:
            tensor.record_stream(self._stream)
        return tensor


def empty_pinned(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Host memory that a device can copy by itself. torch keeps it from reuse until that ends."""
    return torch.empty(shape, dtype=dtype, device=HOST, pin_memory=True)


def move(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`. Only a move to the host waits."""
    if tensor.is_cpu and has_streams(device):
        pinned = empty_pinned(tensor.shape, tensor.dtype).copy_(tensor)
        return torch.empty_like(pinned, device=device).copy_(pinned, non_blocking=True)
    return tensor.to(device)


def vector(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    return move(torch.tensor(values, dtype=dtype, device=HOST), device)


def multiply(tensors: Sequence[Tensor], factor: float | Tensor) -> None:
    """Multiply in place by one number, which may lie on a GPU."""
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    for (device, dtype), group in groups.items():
        if isinstance(factor, Tensor):
            # A GPU takes one launch for all only if the factor has their type.
            compat.multiply_all(group, factor.to(device, torch.promote_types(dtype, torch.float32)))
        else:
            compat.multiply_all(group, factor)


class Download:
    """A copy of a tensor, on its way to the host."""

    def __init__(self, tensor: Tensor) -> None:
        if has_streams(tensor.device):
            self._copy = empty_pinned(tensor.shape, tensor.dtype).copy_(tensor, non_blocking=True)
        else:
            self._copy = tensor.cpu()
        self.event = Event(tensor.device)

    def wait(self) -> Tensor:
        self.event.wait()
        return self._copy
