"""The exchange as collectives on the device: a reduce-scatter and an all-gather for each slice.

This is the form for NCCL, which has no tags and hangs on unbatched point-to-point calls. Every
call is made from the thread that runs the user's code, in the order of posting, onto one side
stream. So all ranks run them in one order, whichever communicator they are on.

With several ranks on a host, a slice is first summed at the host's first rank, which exchanges it
across the network and broadcasts the result. NCCL's own ring would cross the network more often.

Gloo can run this form too, which is how it is tested without a GPU.
"""

from collections import deque
from collections.abc import Collection, Sequence
from functools import partial
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from gradwire import world
from gradwire.comm import collectives, streams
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
    """An operation that works in place, in its slice's buffer."""

    def __init__(self, slice: Slice, after: Handle | None, *, reduces: bool, gathers: bool) -> None:
        super().__init__(slice)
        self.after, self.reduces, self.gathers = after, reduces, gathers
        self.join: streams.Join | None = None

    def result(self) -> Tensor:
        assert self.join is not None
        self.join()
        return super().result()


class DeviceExchange(Exchange):
    """Making one is a collective call. All slices are on `device`."""

    on_stream = True

    def __init__(
        self, link: Link, topology: Topology, latency: float, backend: str, device: torch.device
    ) -> None:
        super().__init__(link, topology, latency)
        self._device, self._stream = device, streams.open_stream(device)
        self._latest: streams.Join = lambda: None
        self._posted: deque[_Enqueued] = deque()
        #: Each slice's buffer, which is padded to equal parts. Buckets pack into the first kind.
        self._packed: WeakKeyDictionary[Slice, Tensor] = WeakKeyDictionary()
        self._staged: WeakKeyDictionary[Slice, Tensor] = WeakKeyDictionary()
        two_levels, everyone = topology.two_levels, tuple(range(link.size))
        #: The ranks that exchange across the network.
        self._parties = tuple(host[0] for host in topology.hosts) if two_levels else everyone
        shares_host = two_levels and len(topology.host) > 1
        self._host = self._connect(backend, "host", topology.host) if shares_host else None
        crosses = link.rank in self._parties
        self._network = self._connect(backend, "network", self._parties) if crosses else None

    def reduce(self, slice: Slice) -> Handle:
        return self._post(_Enqueued(slice, None, reduces=True, gathers=False))

    def gather(self, slice: Slice, after: Handle | None = None) -> Handle:
        return self._post(_Enqueued(slice, after, reduces=False, gathers=True))

    def all_reduce(self, slice: Slice) -> Handle:
        return self._post(_Enqueued(slice, None, reduces=True, gathers=True))

    def submit(self, window: int) -> None:
        """The stream keeps the order, and needs no window."""

    def advance(self, *, busy: bool = False) -> None:
        while self._posted and (self._posted[0].after or self._posted[0]).values is not None:
            handle = self._posted.popleft()
            padded = self._buffer(handle.slice)
            result = padded[: handle.slice.length]
            if handle.after is None:
                result = self._fill(handle, result)
            work = partial(self._communicate, padded, handle.reduces, handle.gathers)
            handle.join = self._latest = self._stream.run(work)
            handle.complete(result)

    def owned(self, slice: Slice, rank: int) -> tuple[int, int]:
        if rank not in self._parties:
            return 0, 0
        part, place = -(-slice.length // len(self._parties)), self._parties.index(rank)
        return min(slice.length, part * place), min(slice.length, part * (place + 1))

    def packing_buffer(self, slice: Slice, device: torch.device) -> Tensor:
        self._packed[slice] = self._allocate(slice)
        return self._packed[slice][: slice.length]

    def drop_buffers(self) -> None:
        self._staged.clear()

    def join_all(self) -> None:
        self._latest()

    def _connect(self, backend: str, name: str, ranks: Sequence[int]) -> dist.ProcessGroup:
        group = self.link.open_group(backend, name, ranks)
        # NCCL connects in its first collective, and blocks there. All ranks are here now, whereas
        # in a backward pass one may be missing, and no deadline of the link could name it.
        self._finish(group.allreduce([torch.zeros(1, device=self._device)]))
        return group

    def _post(self, handle: _Enqueued) -> Handle:
        self._posted.append(handle)
        return handle

    def _buffer(self, slice: Slice) -> Tensor:
        if slice not in self._packed and slice not in self._staged:
            self._staged[slice] = self._allocate(slice)
        return (self._packed if slice in self._packed else self._staged)[slice]

    def _allocate(self, slice: Slice) -> Tensor:
        padded = slice.length + -slice.length % len(self._parties)
        with torch.inference_mode(False):
            buffer = torch.zeros(padded, dtype=slice.dtype, device=self._device)
        self._stream.adopt(buffer)
        return buffer

    def _fill(self, handle: _Enqueued, buffer: Tensor) -> Tensor:
        """Put the values in the buffer. The side stream never touches a gradient's own memory."""
        values = handle.values
        assert values is not None
        if handle.written is not None:
            torch.cuda.current_stream(self._device).wait_event(handle.written)
        in_place = values.data_ptr() == buffer.data_ptr()
        if handle.reduces:
            torch.mul(values, 1 / self.link.size, out=buffer)
        elif not in_place:
            buffer.copy_(values)
        return values if in_place else buffer

    def _communicate(self, padded: Tensor, reduces: bool, gathers: bool) -> None:
        whole = torch.view_as_real(padded).view(-1) if padded.is_complex() else padded
        host, network, sent = self._host, self._network, 0
        if host is not None and reduces:
            self._finish(host.reduce(whole, 0))
            sent += whole.nbytes if network is None else 0
        if network is not None:
            mine = whole.tensor_split(network.size())[network.rank()]
            if reduces and gathers:
                self._finish(network.allreduce([whole]))
            elif reduces:
                self._finish(_reduce_scatter(mine, whole, group=network, async_op=True))
            else:
                self._finish(_all_gather(whole, mine, group=network, async_op=True))
            sent += (reduces + gathers) * (whole.nbytes - mine.nbytes)
        if host is not None and gathers:
            self._finish(host.broadcast(whole, 0))
            sent += 0 if network is None else whole.nbytes * (host.size() - 1)
        self.link.data.bytes_sent += sent

    def _finish(self, work: dist.Work | None) -> None:
        """Each collective ends before the next begins. On a GPU, that only orders streams."""
        assert work is not None
        if self._device.type == "cuda":
            work.wait()
            return
        task = Task([Message(work, None)])
        self.link.submit(_LANE, [task])
        self.link.wait(lambda: task.done)
