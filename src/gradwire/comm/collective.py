"""A reduction as one reduce-scatter and one all-gather a slice, summed on the device.

This is the form for NCCL, which has no tags and hangs on unbatched point-to-point calls. Every
call is made from the thread that runs the user's code, at points that depend on the schedule
alone. So their order against the user's collectives, such as SyncBatchNorm's, is the same on all
ranks. NCCL runs them on its side stream, and waiting for one only orders CUDA streams.

Gloo can run this form too, which is how it is tested without a GPU.
"""

from collections import deque

import torch
import torch.distributed as dist
from torch import Tensor

from gradwire.comm.channel import Message
from gradwire.comm.lane import Task
from gradwire.comm.link import Link
from gradwire.comm.reduction import Layout, Reduction, as_real
from gradwire.plan.schedule import Kind

# torch 2.13 renames these two, and warns about the old names.
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_LANE = "collective"


class Collective(Reduction):
    """Everything has been enqueued, and counts as landed, once the last tensor is offered."""

    def __init__(self, link: Link, group: dist.ProcessGroup, layout: Layout) -> None:
        super().__init__(link, layout)
        self._group = group
        self._order = deque(layout.schedule.order)
        self._padded: dict[int, Tensor] = {}
        self._parts: dict[int, Tensor] = {}
        self._pushes: dict[int, dist.Work] = {}
        self._pulls: dict[int, dist.Work] = {}

    def wait_summed(self) -> None:
        for push in self._pushes.values():
            push.wait()

    def take(self, wanted: int) -> list[int]:
        # Collecting makes the stream wait for a pull, so stop at the one that is wanted.
        slices_of, taken = self.layout.slices_of, [self.landed.popleft()]
        found = taken[0] == wanted
        while self.landed and not (found and slices_of[self.landed[0]] != slices_of[wanted]):
            taken.append(self.landed.popleft())
            found = found or taken[-1] == wanted
        return taken

    def _advance(self, busy: bool) -> None:
        while self._order and not self._missing[self._order[0].slice]:
            kind, index = self._order.popleft()
            if kind != Kind.PULL:
                self._push(index)
            if kind != Kind.PUSH:
                self._pull(index)

    def _push(self, index: int) -> None:
        for piece in self.slices[index] if self._events else ():
            if (event := self._events.get(piece.tensor)) is not None:
                torch.cuda.current_stream(self.layout.specs[piece.tensor].device).wait_event(event)
        source, size = self._source(index), self.link.size
        padded = source.new_empty(-(-len(source) // size) * size)
        padded[len(source) :] = 0
        torch.mul(source, 1 / size, out=padded[: len(source)])
        part = source.new_empty(len(padded) // size)
        self._padded[index], self._parts[index] = padded, part
        work = _reduce_scatter(_real(part), _real(padded), group=self._group, async_op=True)
        self._started(index, work, self._pushes)

    def _pull(self, index: int) -> None:
        padded, part = self._padded.pop(index), self._parts[index]
        work = _all_gather(_real(padded), _real(part), group=self._group, async_op=True)
        self._started(index, work, self._pulls)
        self._results[index] = padded[: self.layout.lengths[index]], False
        self.land(index)

    def _started(self, index: int, work: dist.Work | None, running: dict[int, dist.Work]) -> None:
        assert work is not None
        part = self._parts[index]
        for _ in self.link.data.peers:
            self.link.data.bytes_sent += part.nbytes
        if part.is_cuda:
            running[index] = work
            return
        # Gloo has no stream to order its collectives, so each ends before the next begins.
        task = Task([Message(work, None)])
        self.link.submit(_LANE, [task])
        self.link.wait(lambda: task.done)

    def _arrive(self, number: int) -> None:
        for index in self.layout.slices_of[number]:
            if (pull := self._pulls.get(index)) is not None:
                pull.wait()
            result, in_place = self._results[index]
            if index in self.layout.buffers and not in_place:
                self._results[index] = self.layout.buffers[index].copy_(result), True

    def _owned(self, index: int) -> tuple[int, int]:
        elements = self.layout.lengths[index]
        part = -(-elements // self.link.size)
        return min(elements, part * self.link.rank), min(elements, part * (self.link.rank + 1))

    def _sum_of(self, index: int) -> Tensor:
        low, high = self._owned(index)
        return self._parts[index][: high - low]


def _real(tensor: Tensor) -> Tensor:
    return as_real(tensor).view(-1)
