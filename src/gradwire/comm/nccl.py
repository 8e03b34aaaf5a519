"""The exchange as collectives on the device: a reduce-scatter and an all-gather for each slice.

This is the form for NCCL, which has no tags. Every call is made from the thread that runs the
user's code, in the order of posting, onto one side stream. Codecs run on that stream too.

NCCL allows several communicators on a GPU only if all ranks launch on them in one order. So
nothing leaves until the script's own collectives in backward, such as those of SyncBatchNorm, have
been launched, and everything has left when backward returns.

Gloo can run this form too, on any device, which is how it is tested.
"""

from collections import deque
from collections.abc import Callable, Collection
from functools import partial
from itertools import pairwise
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from gradwire import compat, devices, timeline, world
from gradwire.comm import collectives
from gradwire.comm.codecs import Codec
from gradwire.comm.coded import CodedSlice
from gradwire.comm.communicators import Communicators
from gradwire.comm.exchange import Exchange, Handle, Slice
from gradwire.comm.joining import Topology
from gradwire.comm.link import Link
from gradwire.comm.watchdog import Watchdog
from gradwire.errors import UsageError

_ROUNDS_REMEMBERED = 100


def device_backend(link: Link, used: Collection[torch.device], kvstore: str) -> str | None:
    """The backend that sums on the device, or None to sum in host memory. Collective."""
    if kvstore == "dist_sync" or all(device.type == "cpu" for device in used):
        return None
    device, *others = used
    single = not others and device.type == "cuda" and dist.is_nccl_available()
    gpus = collectives.all_gather_json(
        link, world.gpu_id(device) if single else None, "named its GPU"
    )
    if None not in gpus and len(set(gpus)) == len(gpus):
        world.order_nccl_launches()
        return "nccl"
    if kvstore == "auto":
        return None
    raise UsageError(
        'kvstore="dist_device_sync" needs NCCL, and each rank\'s parameters on a GPU of its own.\n'
        'Pass kvstore="dist_sync", which sums in host memory.'
    )


def _sizes(slice: Slice) -> list[int]:
    return [high - low for low, high in pairwise(slice.bounds)]


class _Enqueued(Handle):
    """An operation that works in place, in its slice's buffer."""

    def __init__(
        self, link: Link, slice: Slice, after: Handle | None, *, reduces: bool, gathers: bool
    ) -> None:
        super().__init__(slice)
        self._link, self.after, self.reduces, self.gathers = link, after, reduces, gathers
        #: When the values will have been written, and when the operation will have ended.
        self.written: devices.Event | None = None
        self.ended: devices.Event | None = None
        #: What a reduce through the codec leaves for its gather.
        self.messages: Tensor | None = None
        #: What to enqueue straight after it.
        self.followers: list[Callable[[], None]] = []

    def supply(self, values: Tensor, may_overwrite: Callable[[], bool] | None = None) -> None:
        self.written = devices.Event(values.device)
        super().supply(values)

    def confirm(self) -> None:
        assert self.ended is not None
        self._link.confirm(self.ended)

    def result(self) -> Tensor:
        assert self.ended is not None
        self._link.join(self.ended)
        return super().result()


class DeviceExchange(Exchange):
    """Making one is a collective call. All slices are on `device`."""

    on_stream = True

    def __init__(
        self,
        link: Link,
        topology: Topology,
        latency: float,
        codec: Codec | None,
        backend: str,
        device: torch.device,
    ) -> None:
        super().__init__(link, topology, latency, codec)
        self.device, self._stream = device, devices.Stream.new(device)
        self._groups = Communicators(link, topology, backend, device, coded=codec is not None)
        self._watchdog = Watchdog(link, device) if devices.has_streams(device) else None
        self._posted: deque[_Enqueued] = deque()
        self._before_gathers: list[Callable[[], None]] = []
        #: Each slice's buffer, which is padded to equal parts. Buckets pack into the first kind.
        self._packed: WeakKeyDictionary[Slice, Tensor] = WeakKeyDictionary()
        self._staged: WeakKeyDictionary[Slice, Tensor] = WeakKeyDictionary()
        #: The script's count of collectives at the last `submit`, and how many followed each.
        self._scripts_before = 0
        self._scripts_counts = deque[int]([0], maxlen=_ROUNDS_REMEMBERED)

    @property
    def holding(self) -> bool:
        most = max(self._scripts_counts)
        return bool(most) and self._scripts_since() < most

    def reduce(self, slice: Slice) -> Handle:
        return self._post(_Enqueued(self.link, slice, None, reduces=True, gathers=False))

    def gather(self, slice: Slice, after: Handle | None = None) -> Handle:
        return self._post(_Enqueued(self.link, slice, after, reduces=False, gathers=True))

    def all_reduce(self, slice: Slice) -> Handle:
        return self._post(_Enqueued(self.link, slice, None, reduces=True, gathers=True))

    def before_gathers(self, enqueue: Callable[[], None]) -> None:
        """Have `enqueue` called after the last reduce of the next `submit`.

        What it enqueues goes ahead of the gathers that are left, which forward waits for.
        """
        self._before_gathers.append(enqueue)

    def submit(self, window: int) -> None:
        """The stream keeps the order, and needs no window."""
        followers, self._before_gathers = self._before_gathers, []
        if last := next((each for each in reversed(self._posted) if each.reduces), None):
            last.followers = followers
        self._scripts_before = compat.collectives_launched()
        # What followed the last round's reduces may still read the buffers.
        self.join_all()

    def advance(self, *, busy: bool = False) -> None:
        if not busy:
            self._scripts_counts.append(self._scripts_since())
        elif self.holding:
            return
        while self._posted and (self._posted[0].after or self._posted[0]).values is not None:
            handle = self._posted.popleft()
            padded = self._buffer(handle)
            result = padded[: handle.slice.length]
            if handle.after is None:
                result = self._fill(handle, result)
            handle.ended = self._run(partial(self._communicate, handle, padded))
            handle.complete(result)
            while handle.followers:
                handle.followers.pop(0)()

    def sum_numbers(
        self, numbers: Tensor, fill: Callable[[], object] | None = None
    ) -> devices.Event:
        """Enqueue a sum over the ranks, in place. `fill` runs first, on the side stream."""

        def work() -> None:
            if fill is not None:
                fill()
            self._groups.all_reduce(self._stream.adopt(numbers))
            self._spoil_if_aborted(numbers)

        return self._run(work)

    def broadcast(self, vector: Tensor) -> devices.Event:
        """Enqueue the overwriting of `vector` with rank 0's."""
        return self._run(partial(self._groups.broadcast, self._stream.adopt(vector)))

    def owned(self, slice: Slice, rank: int) -> tuple[int, int]:
        if rank not in (parties := self._groups.parties):
            return 0, 0
        part, place = -(-slice.length // len(parties)), parties.index(rank)
        if slice.transient or slice.residual is not None:
            return slice.bounds[place], slice.bounds[place + 1]
        return min(slice.length, part * place), min(slice.length, part * (place + 1))

    def senders(self, slice: Slice) -> int:
        if not self.topology.two_levels:
            return 1
        return len(self.topology.host) if self.link.rank in self._groups.parties else 0

    def packing_buffer(self, slice: Slice) -> Tensor:
        self._packed[slice] = self._allocate(slice)
        return self._packed[slice][: slice.length]

    def drop_buffers(self) -> None:
        self._staged.clear()

    def join_all(self) -> None:
        self._stream.join()

    def _scripts_since(self) -> int:
        return compat.collectives_launched() - self._scripts_before

    def _post(self, handle: _Enqueued) -> Handle:
        self._posted.append(handle)
        return handle

    def _run(self, work: Callable[[], None]) -> devices.Event:
        ended = self._stream.run(timeline.as_transfer(work, self.device))
        if self._watchdog is not None:
            self._watchdog.watch(ended)
        return ended

    def _buffer(self, handle: _Enqueued) -> Tensor:
        slice, values = handle.slice, handle.values
        if slice.transient and values is not None:
            return self._stream.adopt(torch.empty_like(values) if handle.reduces else values)
        if slice not in self._packed and slice not in self._staged:
            self._staged[slice] = self._allocate(slice)
        return (self._packed if slice in self._packed else self._staged)[slice]

    def _allocate(self, slice: Slice) -> Tensor:
        padded = slice.length + -slice.length % len(self._groups.parties)
        with torch.inference_mode(False):
            return self._stream.adopt(torch.zeros(padded, dtype=slice.dtype, device=self.device))

    def _divides(self, slice: Slice) -> bool:
        """Whether values are divided first, so that no sum overflows. A codec sums in float32."""
        return slice.residual is None or self.topology.two_levels

    def _fill(self, handle: _Enqueued, buffer: Tensor) -> Tensor:
        """Put the values in the buffer. The side stream never touches a gradient's own memory."""
        values = handle.values
        assert values is not None and handle.written is not None
        handle.written.join()
        in_place = values.data_ptr() == buffer.data_ptr()
        if handle.reduces and self._divides(handle.slice):
            torch.mul(values, 1 / self.link.size, out=buffer)
        elif not in_place:
            buffer.copy_(values)
        return values if in_place else buffer

    def _communicate(self, handle: _Enqueued, padded: Tensor) -> None:
        whole = torch.view_as_real(padded).view(-1) if padded.is_complex() else padded
        if handle.slice.residual is not None:
            self._communicate_coded(handle, padded[: handle.slice.length])
        elif handle.reduces and handle.gathers:
            self._groups.all_reduce(whole)
        elif handle.slice.transient and len(set(sizes := _sizes(handle.slice))) > 1:
            parts = whole.split([size * len(whole) // len(padded) for size in sizes])
            self._groups.each_to_its_owner(parts, reduces=handle.reduces)
        else:
            (self._groups.reduce if handle.reduces else self._groups.gather)(whole)
        if handle.gathers:
            self._spoil_if_aborted(whole)

    def _communicate_coded(self, handle: _Enqueued, vector: Tensor) -> None:
        assert self.codec is not None
        coded, reduce = CodedSlice(handle.slice, self.codec, self.link.size), handle.after or handle
        assert isinstance(reduce, _Enqueued)
        if handle.reduces:
            divided = self._divides(handle.slice)
            handle.messages = self._groups.reduce_coded(vector, coded, divided=divided)
        if handle.gathers:
            messages, reduce.messages = reduce.messages, None
            assert messages is not None, "Only a reduce codes a sum."
            self._groups.gather_coded(vector, coded, messages)

    def _spoil_if_aborted(self, result: Tensor) -> None:
        if self._watchdog is not None:
            self._watchdog.spoil_if_aborted(result)
