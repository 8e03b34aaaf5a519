"""The exchange as tagged Gloo messages, summed in host memory.

Gloo's reduce-scatter sends as much as an all-reduce, so parts go point to point. Owners add in
rank order, so no result depends on timing, on the size of slices or on the kind of operation.

An operation is a chain of hops. With two levels, each host has a delegate for each slice, and its
ranks take turns at that. The delegate sums its host's values, exchanges with the other delegates,
and hands out the result. Each of the three has a lane, so that none holds up another.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gradwire.comm.channel import Tag
from gradwire.comm.codecs import Codec
from gradwire.comm.coded import CodedSlice
from gradwire.comm.collectives import empty_bytes
from gradwire.comm.exchange import Exchange, Handle, Slice
from gradwire.comm.inboxes import Inbox, Inboxes
from gradwire.comm.joining import Topology
from gradwire.comm.lane import Task
from gradwire.comm.link import Link
from gradwire.comm.sums import ordered_sum

_TO_DELEGATE, _NETWORK, _FROM_DELEGATE = "to-delegate", "network", "from-delegate"
_TAGS_A_SLICE = 4


class GlooExchange(Exchange):
    def __init__(self, link: Link, topology: Topology, latency: float, codec: Codec | None) -> None:
        super().__init__(link, topology, latency, codec)
        self.inboxes = Inboxes()
        self._posted: dict[str, list[_Hop]] = {}
        self._last_hops: dict[Handle, _Hop] = {}
        names = (_TO_DELEGATE, _NETWORK, _FROM_DELEGATE) if topology.two_levels else (_NETWORK,)
        self._lanes = [link.lane(name) for name in names]

    def reduce(self, slice: Slice) -> Handle:
        return self._post(slice, _HostReduce, _Reduce if slice.residual is None else _CodedReduce)

    def gather(self, slice: Slice, after: Handle | None = None) -> Handle:
        kind = _Gather if slice.residual is None else _CodedGather
        return self._post(slice, kind, _HostGather, after=after)

    def all_reduce(self, slice: Slice) -> Handle:
        return self._post(slice, _HostReduce, _AllReduce, _HostGather)

    def submit(self, window: int) -> None:
        posted, self._posted, self._last_hops = self._posted, {}, {}
        for lane, hops in posted.items():
            self.link.submit(lane, hops, window)

    def advance(self, *, busy: bool = False) -> None:
        if busy:
            self._lanes[0].nudge()
        else:
            for lane in self._lanes:
                lane.pump()

    def owned(self, slice: Slice, rank: int) -> tuple[int, int]:
        if rank not in (parties := self.parties(slice)):
            return 0, 0
        me = parties.index(rank)
        return slice.bounds[me], slice.bounds[me + 1]

    def senders(self, slice: Slice) -> int:
        if not self.topology.two_levels:
            return 1
        return len(self.topology.host) if self.link.rank in self.parties(slice) else 0

    def parties(self, slice: Slice) -> Sequence[int]:
        """The ranks that exchange a slice across the network."""
        if not self.topology.two_levels:
            return range(self.link.size)
        return tuple(host[slice.number % len(host)] for host in self.topology.hosts)

    def _handle(self, slice: Slice, *, gathers: bool) -> Handle:
        return Handle(slice)

    def _post(self, slice: Slice, *kinds: "type[_Hop]", after: Handle | None = None) -> Handle:
        """Each lane keeps the order of posting, so none can deadlock."""
        handle, parties = self._handle(slice, gathers=_HostGather in kinds), self.parties(slice)
        hop = None if after is None else self._last_hops[after]
        for kind in kinds:
            crosses = kind.lane == _NETWORK
            if self.link.rank in parties if crosses else self.topology.two_levels:
                hop = kind(self, slice, parties if crosses else self.topology.host, hop or handle)
                self._posted.setdefault(kind.lane, []).append(hop)
        assert hop is not None
        hop.completes, self._last_hops[handle] = handle, hop
        return handle


def average(parts: Sequence[Tensor], mine: int, scale: float, out: Tensor) -> None:
    """Write `scale` times the sum of `parts`, added in order. All but `mine` may be spoiled."""
    torch.mul(ordered_sum(parts, keep=(mine,)), scale, out=out)


@cache
def _places(ranks: Sequence[int], rank: int) -> tuple[int, list[tuple[int, int]]]:
    """This rank's position, and (position, rank) of those after it in turn, to spread the load."""
    me, everyone = ranks.index(rank), list(enumerate(ranks))
    return me, everyone[me + 1 :] + everyone[:me]


class _Hop(Task):
    """One round of messages among `ranks`, on values from a handle or from the hop before."""

    lane, tag = _NETWORK, 0

    def __init__(
        self, exchange: GlooExchange, slice: Slice, ranks: Sequence[int], source: "Handle | _Hop"
    ) -> None:
        super().__init__()
        self.exchange, self.slice, self.ranks = exchange, slice, ranks
        self.link = exchange.link
        self.me, self._others = _places(ranks, exchange.link.rank)
        self.nbytes = slice.length * slice.dtype.itemsize
        self.source, self.first = source, isinstance(source, Handle)
        self.result: Tensor | None = None
        self.completes: Handle | None = None
        self._next: _Hop | None = None
        self._tag = Tag.hashed(slice.key + slice.number * _TAGS_A_SLICE + self.tag)
        self._inbox: Inbox | None = None
        self._cut: list[Any] = [None, ()]
        if isinstance(source, _Hop):
            source._next, self._cut = self, source._cut

    def ready(self) -> bool:
        source = self.source
        return (source.result if isinstance(source, _Hop) else source.values) is not None

    def prepare(self, memory: Tensor) -> None:
        """The memory that this hop will get is free to receive. It may be told more than once."""

    def start(self) -> None:
        source = self.source
        values = source.result if isinstance(source, _Hop) else source.values
        assert values is not None
        self._may_overwrite = None if isinstance(source, _Hop) else source.may_overwrite
        self.values = values
        self.prepare(values)
        self._send()

    def finish(self) -> None:
        out = self.values if self._in_place() else torch.empty_like(self.values)
        following, self._next = self._next, None
        if following is not None:
            following.prepare(out)
        self._use(out)
        if self._inbox is not None:
            self.exchange.inboxes.give_back(self._inbox)
        handle, self.completes, self._may_overwrite = self.completes, None, None
        if handle is not None:
            handle.complete(out)
        self.result = out
        if following is not None and following.lane != self.lane:
            self.link.lane(following.lane).pump()

    def _send(self) -> None:
        raise NotImplementedError

    def _use(self, out: Tensor) -> None:
        """Use what arrived, and leave this hop's result in `out`."""

    def _in_place(self) -> bool:
        if self._may_overwrite is not None and self._may_overwrite():
            self._may_overwrite = None
        return self._may_overwrite is None

    def _parts(self, tensor: Tensor) -> Sequence[Tensor]:
        """Each owner's part. Every torch call gives up the GIL, so a chain cuts a tensor once."""
        if tensor is not self._cut[0]:
            self._cut[:] = tensor, tensor.tensor_split(self.slice.bounds[1:-1])
        parts: Sequence[Tensor] = self._cut[1]
        return parts

    def _post_send(self, tensor: Tensor, peer: int) -> None:
        self.messages.append(self.link.data.send(tensor, peer, self._tag))

    def _post_receive(self, tensor: Tensor, peer: int) -> None:
        self.messages.append(self.link.data.receive(tensor, peer, self._tag))

    def _expect_from_all(self, elements: int, dtype: torch.dtype) -> None:
        self._inbox = self.exchange.inboxes.take(len(self._others), elements, dtype)
        self._theirs = self._inbox.rows
        for party, peer in self._others:
            self._post_receive(self._theirs[party - (party > self.me)], peer)

    def _sum(self, mine: Tensor, out: Tensor) -> None:
        # The first hop divides, so that a host's sum cannot overflow in half precision.
        scale = 1 / self.link.size if self.first else 1.0
        average([*self._theirs[: self.me], mine, *self._theirs[self.me :]], self.me, scale, out)


class _Reduce(_Hop):
    name = "push"

    def expect(self) -> None:
        low, high = self.slice.bounds[self.me : self.me + 2]
        self._expect_from_all(high - low, self.slice.dtype)

    def _send(self) -> None:
        # A sum cannot come back before its part has left, so one memory can await both. Posting
        # now spares the gather a handshake behind everything in flight.
        if self._next is not None and self._in_place():
            self._next.prepare(self.values)
        parts = self._parts(self.values)
        for party, peer in self._others:
            self._post_send(parts[party], peer)
        self._mine = parts[self.me]

    def _use(self, out: Tensor) -> None:
        self._sum(self._mine, self._mine if out is self.values else self._parts(out)[self.me])


class _Gather(_Hop):
    name, tag = "pull", 1
    _mine: Tensor | None = None

    def prepare(self, memory: Tensor) -> None:
        if self._mine is None:
            parts = self._parts(memory)
            self._mine = parts[self.me]
            for party, peer in self._others:
                self._post_receive(parts[party], peer)

    def _send(self) -> None:
        assert self._mine is not None
        for _, peer in self._others:
            self._post_send(self._mine, peer)


class _AllReduce(_Hop):
    """Every rank sends the whole slice, and sums for itself."""

    name = "push_and_pull"

    def __init__(
        self, exchange: GlooExchange, slice: Slice, ranks: Sequence[int], source: Handle | _Hop
    ) -> None:
        super().__init__(exchange, slice, ranks, source)
        self.nbytes *= len(ranks)

    def expect(self) -> None:
        self._expect_from_all(self.slice.length, self.slice.dtype)

    def _send(self) -> None:
        for _, peer in self._others:
            self._post_send(self.values, peer)

    def _use(self, out: Tensor) -> None:
        self._sum(self.values, out)


class _HostHop(_Hop):
    @property
    def delegate(self) -> int:
        return self.ranks[self.slice.number % len(self.ranks)]


class _HostReduce(_HostHop):
    lane, tag = _TO_DELEGATE, 2

    def expect(self) -> None:
        if self.link.rank == self.delegate:
            self._expect_from_all(self.slice.length, self.slice.dtype)

    def _send(self) -> None:
        if self.link.rank != self.delegate:
            self._post_send(self.values, self.delegate)

    def _use(self, out: Tensor) -> None:
        if self.link.rank == self.delegate:
            self._sum(self.values, out)


class _HostGather(_HostHop):
    lane, tag = _FROM_DELEGATE, 3

    def prepare(self, memory: Tensor) -> None:
        if self.link.rank != self.delegate and not self.messages:
            self._post_receive(memory, self.delegate)

    def _send(self) -> None:
        for _, peer in self._others if self.link.rank == self.delegate else ():
            self._post_send(self.values, peer)


class _CodedHop(_Hop):
    def __init__(
        self, exchange: GlooExchange, slice: Slice, ranks: Sequence[int], source: Handle | _Hop
    ) -> None:
        super().__init__(exchange, slice, ranks, source)
        assert exchange.codec is not None
        self._coded = CodedSlice(slice, exchange.codec, self.link.size)
        self.nbytes = sum(self._coded.sizes)


class _CodedReduce(_CodedHop):
    name = "push"

    def expect(self) -> None:
        self._expect_from_all(self._coded.sizes[self.me], torch.uint8)

    def _send(self) -> None:
        self._coded.owe(self.values, divided=not self.first)
        for party, peer in self._others:
            self._post_send(self._coded.encode(party), peer)

    def _use(self, out: Tensor) -> None:
        self.coded_sum = self._coded.encode_sum(self.me, self._theirs)
        self._coded.decode_mean(self.me, self.coded_sum, out)


class _CodedGather(_CodedHop):
    name, tag = "pull", 1

    def expect(self) -> None:
        self._sums = {party: empty_bytes(self._coded.sizes[party]) for party, _ in self._others}
        for party, peer in self._others:
            self._post_receive(self._sums[party], peer)

    def _send(self) -> None:
        assert isinstance(self.source, _CodedReduce), "Only a reduce codes a sum."
        for _, peer in self._others:
            self._post_send(self.source.coded_sum, peer)

    def _use(self, out: Tensor) -> None:
        while self._sums:
            self._coded.decode_mean(*self._sums.popitem(), out)
