"""The NCCL communicators of a link, and the collectives that go across both levels of hosts.

With several ranks on a host, a vector is first summed at the host's first rank, which exchanges it
across the network and broadcasts the result. NCCL's own ring would cross the network more often.

Each method works in place, on the caller's stream. Gloo can stand in for NCCL.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from gradwire import devices
from gradwire.comm.channel import Message
from gradwire.comm.coded import CodedSlice
from gradwire.comm.joining import Topology
from gradwire.comm.lane import Task
from gradwire.comm.link import Link

# torch 2.13 renames these two, and warns about the old names.
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_LANE = "collective"


class Communicators:
    """Making them is a collective call. A vector's length must divide by the number of parties."""

    def __init__(
        self, link: Link, topology: Topology, backend: str, device: torch.device, *, coded: bool
    ) -> None:
        self._link, self._backend, self._device = link, backend, device
        two_levels, everyone = topology.two_levels, tuple(range(link.size))
        #: The ranks that exchange across the network.
        self.parties = tuple(host[0] for host in topology.hosts) if two_levels else everyone
        shares_host = two_levels and len(topology.host) > 1
        self._host = self._connect("host", topology.host) if shares_host else None
        crosses = link.rank in self.parties
        self._network = self._connect("network", self.parties) if crosses else None
        if coded and crosses:
            # NCCL connects each pair of ranks in the first all-to-all.
            self._all_to_all(torch.zeros(len(self.parties), 4, dtype=torch.uint8, device=device))

    def all_reduce(self, vector: Tensor) -> None:
        self._sum_in_host(vector)
        if self._network is not None:
            self._finish(self._network.allreduce([vector]), 2 * self._others_bytes(vector))
        self._share_in_host(vector)

    def reduce(self, vector: Tensor) -> None:
        """Leave each party with the sum of its part."""
        self._sum_in_host(vector)
        if self._network is not None:
            work = _reduce_scatter(self._mine(vector), vector, group=self._network, async_op=True)
            self._finish(work, self._others_bytes(vector))

    def gather(self, vector: Tensor) -> None:
        if self._network is not None:
            work = _all_gather(vector, self._mine(vector), group=self._network, async_op=True)
            self._finish(work, self._others_bytes(vector))
        self._share_in_host(vector)

    def each_to_its_owner(self, parts: Sequence[Tensor], *, reduces: bool) -> None:
        """A reduce or a gather of unequal parts, with one level of hosts."""
        assert self._network is not None and self._host is None
        network, others = self._network, len(parts) - 1
        for owner, part in enumerate(parts):
            mine = owner == network.rank()
            if len(part) and reduces:
                self._finish(network.reduce(part, owner), part.nbytes * (not mine))
            elif len(part):
                self._finish(network.broadcast(part, owner), part.nbytes * others * mine)

    def broadcast(self, vector: Tensor) -> None:
        """Give all ranks rank 0's."""
        if self._network is not None:
            self._finish(self._network.broadcast(vector, 0), 0)
        self._share_in_host(vector)

    def reduce_coded(self, vector: Tensor, coded: CodedSlice, *, divided: bool) -> Tensor:
        """Leave each party with the mean of its part. Returns the messages for `gather_coded`."""
        self._sum_in_host(vector)
        messages = vector.new_zeros(len(self.parties), max(coded.sizes), dtype=torch.uint8)
        if self._network is not None:
            me, size = self._network.rank(), coded.sizes[self._network.rank()]
            others = [party for party in range(len(self.parties)) if party != me]
            coded.owe(vector, divided=divided)
            for party in others:
                messages[party, : coded.sizes[party]] = coded.encode(party)
            theirs = self._all_to_all(messages)
            messages[me, :size] = coded.encode_sum(me, [theirs[party, :size] for party in others])
            coded.decode_mean(me, messages[me, :size], vector)
        return messages

    def gather_coded(self, vector: Tensor, coded: CodedSlice, messages: Tensor) -> None:
        self.gather(messages.view(-1))
        for party, size in enumerate(coded.sizes):
            if self.parties[party] != self._link.rank:
                coded.decode_mean(party, messages[party, :size], vector)

    def _connect(self, name: str, ranks: Sequence[int]) -> dist.ProcessGroup:
        group = self._link.open_group(self._backend, name, ranks, self._device)
        # NCCL connects in its first collective, and blocks there. All ranks are here now, whereas
        # in a backward pass one may be missing, and no deadline of the link could name it.
        self._finish(group.allreduce([torch.zeros(1, device=self._device)]), 0)
        return group

    def _sum_in_host(self, vector: Tensor) -> None:
        if self._host is not None:
            self._finish(self._host.reduce(vector, 0), vector.nbytes * (self._network is None))

    def _share_in_host(self, vector: Tensor) -> None:
        if self._host is not None:
            copies = 0 if self._network is None else self._host.size() - 1
            self._finish(self._host.broadcast(vector, 0), vector.nbytes * copies)

    def _all_to_all(self, rows: Tensor) -> Tensor:
        theirs = torch.empty_like(rows)
        work = dist.all_to_all_single(theirs, rows, group=self._network, async_op=True)
        self._finish(work, self._others_bytes(rows))
        return theirs

    def _mine(self, vector: Tensor) -> Tensor:
        return vector.tensor_split(len(self.parties))[self.parties.index(self._link.rank)]

    def _others_bytes(self, vector: Tensor) -> int:
        return vector.nbytes - vector.nbytes // len(self.parties)

    def _finish(self, work: dist.Work | None, sent: int) -> None:
        """Each collective ends before the next begins. On a GPU, that only orders streams."""
        assert work is not None
        self._link.data.bytes_sent += sent
        if devices.has_streams(self._device):
            work.wait()
            return
        task = Task([Message(work, None)])
        self._link.submit(_LANE, [task])
        self._link.wait(lambda: task.done)
