"""A reduction as tagged Gloo messages, summed in host memory.

Gloo's reduce-scatter sends as much as an all-reduce, so parts go point to point. Owners add in
rank order, so no result depends on timing, on the size of slices or on the kind of transfer.
"""

import math
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from gradwire.comm import stages
from gradwire.comm.coded_stages import CodedPull, CodedPush
from gradwire.comm.inboxes import Inboxes
from gradwire.comm.joining import Topology
from gradwire.comm.link import Link
from gradwire.comm.reduction import Layout, Reduction, as_real, flatten
from gradwire.comm.residuals import Residuals
from gradwire.plan.schedule import Kind


class PointToPoint(Reduction):
    """Making one posts the first receives. With `norms`, owners square their sums at once."""

    def __init__(
        self,
        link: Link,
        topology: Topology,
        layout: Layout,
        residuals: Residuals | None,
        inboxes: Inboxes,
        *,
        norms: bool,
    ) -> None:
        super().__init__(link, layout)
        self.topology, self.norms, self.inboxes = topology, norms, inboxes
        self.residuals = residuals if layout.coded else None
        self.owed = self.residuals.arrange(layout, self._share) if self.residuals else {}
        self._result_lock = threading.Lock()
        self._first_lane = link.lane(stages.GATHER if topology.two_levels else stages.NETWORK)
        lanes = stages.make(self, {Kind.PUSH: CodedPush, Kind.PULL: CodedPull})
        self._unsummed = sum(stage.sums for stage in lanes[stages.NETWORK])
        for name, tasks in lanes.items():
            link.submit(name, tasks, layout.schedule.window)

    def parties(self, index: int) -> Sequence[int]:
        """The ranks that exchange a slice across the network."""
        if not self.topology.two_levels:
            return range(self.link.size)
        return [host[index % len(host)] for host in self.topology.hosts]

    def offered(self, index: int) -> bool:
        return not self._missing[index]

    def source(self, index: int) -> Tensor:
        """This rank's values of a slice, in host memory."""
        for piece in self.slices[index] if self._events else ():
            if (event := self._events.get(piece.tensor)) is not None:
                event.synchronize()
        if index in self.layout.coded and index in self.layout.buffers:
            # An overflow leaves NaN in the gaps between tensors.
            self.layout.buffers[index].zero_()
        return self._source(index).cpu()

    def in_place_now(self, index: int) -> bool:
        """Whether it is already certain that `result` will be the slice's own source."""
        if index in self.layout.buffers:
            return True
        operand = self._operands[self.slices[index][0].tensor]
        with self._result_lock:
            return not operand.flat.is_cpu or operand.writable(patient=False)

    def result(self, index: int, source: Tensor) -> Tensor:
        """Where the slice's average goes: over `source`, if nothing else reads that."""
        if index in self.layout.buffers:
            self._results[index] = source, True
            return source
        operand = self._operands[self.slices[index][0].tensor]
        with self._result_lock:
            if not operand.flat.is_cpu:
                self._results[index] = source, False
            elif operand.writable():
                self._results[index] = source, True
            else:
                self._results[index] = torch.empty_like(source), False
        return self._results[index][0]

    def summed(self, index: int) -> None:
        if self.norms:
            real = as_real(self._sum_of(index))
            norm = torch.linalg.vector_norm(real, dtype=torch.float64).item()
            self._squares[index] = norm * norm
        self._unsummed -= 1

    def land(self, index: int) -> None:
        if self.residuals is not None and index in self.layout.coded:
            total = self._results[index][0].sum(dtype=torch.float32).item()
            if not math.isfinite(total):
                self.residuals.poisoned = True
        super().land(index)

    def unused(self, number: int, average: Tensor) -> None:
        if self.residuals is not None:
            flat = flatten(average, self.layout.specs[number]).cpu()
            self.residuals.give_back(number, flat, self._share)

    def _share(self, index: int) -> int:
        """For how many ranks this one takes a slice across the network."""
        if not self.topology.two_levels:
            return 1
        return len(self.topology.host) if self.link.rank in self.parties(index) else 0

    def wait_summed(self) -> None:
        self.link.wait(lambda: not self._unsummed)

    def _advance(self, busy: bool) -> None:
        if busy:
            self._first_lane.nudge()
        else:
            self._first_lane.pump()

    def _arrive(self, number: int) -> None:
        """Results lie in host memory, which is complete once it has landed."""

    def _owned(self, index: int) -> tuple[int, int]:
        parties = self.parties(index)
        if self.link.rank not in parties:
            return 0, 0
        bounds = self.layout.bounds(index, len(parties))
        me = parties.index(self.link.rank)
        return bounds[me], bounds[me + 1]

    def _sum_of(self, index: int) -> Tensor:
        low, high = self._owned(index)
        return self._results[index][0][low:high]
