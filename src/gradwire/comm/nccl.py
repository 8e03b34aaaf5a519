"""The exchange as a reduce-scatter and an all-gather for each slice, summed on the device.

This is the form for NCCL, which has no tags and hangs on unbatched point-to-point calls. Every
call is made from the thread that runs the user's code, in the order of posting. NCCL runs them on
its side stream, and waiting for one only orders CUDA streams.

Gloo can run this form too, which is how it is tested without a GPU.
"""

from collections import deque
from collections.abc import Callable, Collection

import torch
import torch.distributed as dist
from torch import Tensor

from gradwire import world
from gradwire.comm import collectives
from gradwire.comm.channel import Message
from gradwire.comm.exchange import Exchange, Handle, Slice
from gradwire.comm.joining import Topology
from gradwire.comm.lane import Task
from gradwire.comm.link import Link
from gradwire.errors import UsageError

# torch 2.13 renames these two, and warns about the old names.
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_LANE = "collective"


def device_backend(link: Link, devices: Collection[torch.device], kvstore: str) -> str | None:
    """The backend that sums on the device, or None to sum in host memory. Collective."""
    if kvstore == "dist_sync" or all(device.type == "cpu" for device in devices):
        return None
    single = len(devices) == 1 and dist.is_nccl_available()
    gpu = world.gpu_id(next(iter(devices))) if single else None
    gpus = collectives.all_gather_json(link, gpu, "named its GPU")
    if None not in gpus and len(set(gpus)) == len(gpus):
        return "nccl"
    if kvstore == "auto":
        return None
    raise UsageError(
        'kvstore="dist_device_sync" needs NCCL, and each rank\'s parameters on a GPU of its own.\n'
        'Pass kvstore="dist_sync", which sums in host memory.'
    )


class _Enqueued(Handle):
    """It works in place, in a copy of the slice that is padded to equal parts."""

    padded: Tensor
    work: dist.Work | None = None

    def result(self) -> Tensor:
        if self.work is not None:
            self.work.wait()
        return super().result()


class DeviceExchange(Exchange):
    """Making one is a collective call."""

    on_stream = True

    def __init__(self, link: Link, topology: Topology, latency: float, backend: str) -> None:
        super().__init__(link, topology, latency)
        # NCCL finds its own way through a host.
        self.topology = Topology(link.rank, (tuple(range(link.size)),))
        self._group = link.open_group(backend)
        #: Each operation's handle, the handle that its values come from, and its calls.
        self._posted: deque[tuple[_Enqueued, Handle, list[Callable[[_Enqueued], None]]]] = deque()

    def reduce(self, slice: Slice) -> Handle:
        return self._post(slice, None, self._reduce)

    def gather(self, slice: Slice, after: Handle | None = None) -> Handle:
        return self._post(slice, after, self._gather)

    def all_reduce(self, slice: Slice) -> Handle:
        return self._post(slice, None, self._reduce, self._gather)

    def submit(self, window: int) -> None:
        """The stream keeps the order, and needs no window."""

    def advance(self, *, busy: bool = False) -> None:
        while self._posted and self._posted[0][1].values is not None:
            handle, source, calls = self._posted.popleft()
            assert isinstance(source, _Enqueued)
            handle.padded = self._copy(handle) if source is handle else source.padded
            for call in calls:
                call(handle)
            handle.complete(handle.padded[: handle.slice.length])

    def owned(self, slice: Slice, rank: int) -> tuple[int, int]:
        part = -(-slice.length // self.link.size)
        return min(slice.length, part * rank), min(slice.length, part * (rank + 1))

    def _post(
        self, slice: Slice, after: Handle | None, *calls: Callable[[_Enqueued], None]
    ) -> Handle:
        handle = _Enqueued(slice)
        self._posted.append((handle, after or handle, list(calls)))
        return handle

    def _copy(self, handle: Handle) -> Tensor:
        values, size = handle.values, self.link.size
        assert values is not None
        if handle.written is not None:
            torch.cuda.current_stream(values.device).wait_event(handle.written)
        padded = values.new_empty(-(-len(values) // size) * size)
        padded[len(values) :] = 0
        padded[: len(values)] = values
        return padded

    def _reduce(self, handle: _Enqueued) -> None:
        whole, mine = self._views(handle.padded.mul_(1 / self.link.size))
        self._started(handle, _reduce_scatter(mine, whole, group=self._group, async_op=True))

    def _gather(self, handle: _Enqueued) -> None:
        whole, mine = self._views(handle.padded)
        self._started(handle, _all_gather(whole, mine, group=self._group, async_op=True))

    def _views(self, padded: Tensor) -> tuple[Tensor, Tensor]:
        """As real numbers: all of it, and this rank's part."""
        whole = torch.view_as_real(padded).view(-1) if padded.is_complex() else padded
        return whole, whole.tensor_split(self.link.size)[self.link.rank]

    def _started(self, handle: _Enqueued, work: dist.Work | None) -> None:
        assert work is not None
        self.link.data.bytes_sent += handle.padded.nbytes // self.link.size * (self.link.size - 1)
        if handle.padded.is_cuda:
            handle.work = work
            return
        # Gloo has no stream to order its collectives, so each ends before the next begins.
        task = Task([Message(work, None)])
        self.link.submit(_LANE, [task])
        self.link.wait(lambda: task.done)
