"""The exchange in host memory, for slices on a GPU. No copy makes the training thread wait.

A slice goes down into pinned memory on one stream, and its result comes up on another. So copies
overlap each other and the kernels of training. Both buffers last as long as the slice.
"""

from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor

from gradwire import devices
from gradwire.comm.codecs import Codec
from gradwire.comm.exchange import Handle, Slice
from gradwire.comm.gloo import GlooExchange
from gradwire.comm.joining import Topology
from gradwire.comm.lane import Task
from gradwire.comm.link import Link

_LANE = "staging"


@dataclass
class _Stage:
    down: devices.Stream
    up: devices.Stream
    pinned: Tensor
    #: Where results arrive on the device. Until backward ends, others may read a gradient's memory.
    landing: Tensor


class StagedExchange(GlooExchange):
    def __init__(self, link: Link, topology: Topology, latency: float, codec: Codec | None) -> None:
        super().__init__(link, topology, latency, codec)
        self._streams: dict[torch.device, tuple[devices.Stream, devices.Stream]] = {}
        self._stages: WeakKeyDictionary[Slice, _Stage] = WeakKeyDictionary()
        self._packed: WeakSet[Slice] = WeakSet()

    def packing_buffer(self, slice: Slice) -> Tensor:
        self._packed.add(slice)
        return super().packing_buffer(slice)

    def drop_buffers(self) -> None:
        self._stages.clear()

    def join_all(self) -> None:
        for _, up in self._streams.values():
            up.join()

    def stage(self, slice: Slice, values: Tensor | None = None) -> _Stage:
        """The first call must have the slice's values."""
        if slice not in self._stages:
            assert values is not None
            if (device := slice.device) not in self._streams:
                self._streams[device] = devices.Stream.new(device), devices.Stream.new(device)
            down, up = self._streams[device]
            with torch.inference_mode(False):
                in_place = slice.transient or slice in self._packed
                landing = values if in_place else torch.empty_like(values)
                pinned = devices.empty_pinned(values.shape, values.dtype)
            self._stages[slice] = _Stage(down, up, pinned, up.adopt(landing))
        return self._stages[slice]

    def _handle(self, slice: Slice, *, gathers: bool) -> Handle:
        staged = devices.has_streams(slice.device)
        return _Staged(slice, self, gathers=gathers) if staged else Handle(slice)


class _Staged(Handle):
    """The network sees the pinned buffer, and the bucket sees the device's memory."""

    def __init__(self, slice: Slice, exchange: StagedExchange, *, gathers: bool) -> None:
        super().__init__(slice)
        self._exchange, self._gathers = exchange, gathers

    def supply(self, values: Tensor, may_overwrite: object = None) -> None:
        stage, self.supplied = self._exchange.stage(self.slice, values), values
        copied = stage.down.run(partial(stage.pinned.copy_, values, non_blocking=True))
        self._exchange.link.submit(_LANE, [_Arrival(self, self._exchange, copied)])

    def complete(self, result: Tensor) -> None:
        self._stage = stage = self._exchange.stage(self.slice)
        if self._gathers:
            # The caller last used `landing` before it supplied the values, which have come down.
            upload = partial(stage.landing.copy_, result, non_blocking=True)
            self._uploaded = stage.up.run(upload, after_caller=False)
        super().complete(result)

    def result(self) -> Tensor:
        self._exchange.link.join(self._uploaded)
        return self._stage.landing

    def part(self, low: int, high: int) -> Tensor:
        return devices.move(super().result()[low:high], self.slice.device)


class _Arrival(Task):
    """Hands a slice to the network once it has come down."""

    def __init__(self, handle: Handle, exchange: StagedExchange, copied: devices.Event) -> None:
        super().__init__()
        self._handle, self._exchange, self._copied = handle, exchange, copied

    def finish(self) -> None:
        self._copied.wait()
        self._handle.values = self._exchange.stage(self._handle.slice).pinned
        self._exchange.advance()
